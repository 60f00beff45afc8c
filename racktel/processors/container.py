"""The `container` processor."""

import asyncio
import contextlib
import os
import re
from fnmatch import fnmatchcase
from importlib import import_module
from typing import Any, Literal

from racktel.api import (
    Batch,
    BlockingCalls,
    BoundedCache,
    Context,
    Duration,
    Processor,
    Resource,
    Settings,
    describe,
    setting,
)
from racktel.model.attributes import Value
from racktel.model.resource import HOST, PID, local_host_name
from racktel.system import kernel_files

MAX_CONTAINERS = 10_000
MAX_LABELS, MAX_LABEL_LENGTH = 64, 1024

_ID = "container.id"
_SHORT_ID = 12
_LEAST_SECONDS_BETWEEN_LISTINGS = 1.0

Described = dict[str, Value]


class ContainerSettings(Settings):
    endpoint: str = setting(
        "The Docker API. If empty, DOCKER_HOST or unix:///var/run/docker.sock.", default=""
    )
    match_by: list[Literal["container.id", "host.name", "process.pid", "client.address"]] = setting(
        "What tells the container, in order. `host.name` matches Docker's default, the short id.",
        default=["container.id", "host.name"],
    )
    labels: list[str] = setting(
        "Labels to copy; `*` matches any text. Labels can hold secrets.",
        default=["com.docker.compose.project", "com.docker.compose.service"],
    )
    refresh_interval: Duration = setting("How often to list containers.", default=Duration(10))
    timeout: Duration = setting("For one call to Docker.", default=Duration(5))
    proc_path: str = setting("The host's /proc, for `process.pid`.", default="/proc")

    def check(self) -> None:
        if self.endpoint and not re.match(r"(unix|tcp|https?)://", self.endpoint):
            raise ValueError("`endpoint` is a URL, such as unix:///var/run/docker.sock")
        if min(self.refresh_interval, self.timeout) <= 0:
            raise ValueError("`refresh_interval` and `timeout` must be above 0")


class ContainerProcessor(Processor[ContainerSettings]):
    """Adds a container's name, image and labels, from Docker.

    Data never waits for Docker: what comes from a container not yet listed passes as it is.
    """

    def __init__(self, settings: ContainerSettings, context: Context) -> None:
        super().__init__(settings, context)
        self._docker = import_module("docker")
        self._client: Any = None
        self._calls = BlockingCalls(self.id)
        self._by_id: dict[str, Described] = {}  # by short id
        self._by_address: dict[str, Described] = {}
        self._changed: BoundedCache[tuple[Resource, str], Resource] = BoundedCache(16 * 2**20)
        self._missed = asyncio.Event()
        self._refresher: asyncio.Task[None] | None = None

    async def start(self) -> None:
        await self._refresh()
        self._refresher = asyncio.create_task(self._keep_fresh())

    async def stop(self) -> None:
        if self._refresher:
            self._refresher.cancel()
        self._calls.close()
        if self._client:
            self._client.close()

    def process(self, batch: Batch) -> Batch:
        by_address = "client.address" in self.settings.match_by
        address = batch.origin.get("client.address", "") if by_address else ""
        return batch.with_parts((self._change(one, address), chunk) for one, chunk in batch.parts)

    def _change(self, resource: Resource, address: str) -> Resource:
        if changed := self._changed.get((resource, address)):
            return changed
        changed = resource
        if found := self._find(resource, address):
            changed = resource.with_attributes({**found, **resource.attributes})
        return self._changed.put((resource, address), changed, 1000 + 8 * len(changed.fields))

    def _find(self, resource: Resource, address: str) -> Described | None:
        given = resource.attributes
        for way in self.settings.match_by:
            if way == "client.address":
                if address in self._by_address:
                    return self._by_address[address]
                if address:
                    self._missed.set()
                continue
            claimed = self._id_of_process(resource) if way == PID else given.get(way)
            if isinstance(claimed, str) and re.fullmatch("[0-9a-f]{12,64}", claimed):
                found = self._by_id.get(claimed[:_SHORT_ID])
                if found and str(found[_ID]).startswith(claimed):
                    return found
                self._missed.set()
                return None  # a weaker clue could only name another container
        return None

    def _id_of_process(self, resource: Resource) -> str | None:
        pid, host = resource.attributes.get(PID), resource.attributes.get(HOST)
        if not isinstance(pid, int) or host not in (None, local_host_name()):
            return None
        cgroups = kernel_files.text(f"{self.settings.proc_path}/{pid}/cgroup")
        ids: list[str] = re.findall("[0-9a-f]{64}", cgroups)
        return ids[-1] if ids else None

    async def _keep_fresh(self) -> None:
        least = min(_LEAST_SECONDS_BETWEEN_LISTINGS, self.settings.refresh_interval)
        while True:
            await asyncio.sleep(least)
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(self.settings.refresh_interval - least):
                    await self._missed.wait()
            self._missed.clear()
            await self._refresh()

    async def _refresh(self) -> None:
        try:
            async with asyncio.timeout(2 * self.settings.timeout):
                listed = await self._calls.run(self._list)
        except Exception as error:  # what is known stays in use
            self.stats.error("docker", f"cannot list containers: {_explained(error)}")
            return
        if listed != (self._by_id, self._by_address):
            self._by_id, self._by_address = listed
            self._changed.shrink(0)

    def _list(self) -> tuple[dict[str, Described], dict[str, Described]]:
        if self._client is None:
            endpoint = self.settings.endpoint
            self._client = self._docker.from_env(
                environment={"DOCKER_HOST": endpoint} if endpoint else dict(os.environ),
                timeout=self.settings.timeout,
            )
        by_id, by_address = {}, {}
        # Also those that have exited, since their last data may still be on its way.
        for entry in self._client.api.containers(all=True, limit=MAX_CONTAINERS):
            by_id[entry["Id"][:_SHORT_ID]] = described = self._describe(entry)
            networks = (entry.get("NetworkSettings") or {}).get("Networks") or {}
            for network in networks.values() if entry.get("State") == "running" else ():
                for key in ("IPAddress", "GlobalIPv6Address"):
                    if address := network.get(key):
                        by_address[address] = described
        return by_id, by_address

    def _describe(self, entry: dict[str, Any]) -> Described:
        image = (entry.get("Image") or "").partition("@")[0]
        name, tag = image.rsplit(":", 1) if ":" in image.rpartition("/")[2] else (image, "")
        if name == "sha256":  # its tag has moved to another image
            name = tag = ""
        found: Described = {
            _ID: entry["Id"],
            # Links add names of the form /other/alias.
            "container.name": min(entry.get("Names") or [""], key=lambda n: n.count("/"))[1:],
            "container.image.name": name,
            "container.image.tags": (tag,) if tag else (),
            "container.image.id": entry.get("ImageID"),
        }
        labels = sorted((entry.get("Labels") or {}).items())
        wanted = [p for p in labels if any(fnmatchcase(p[0], one) for one in self.settings.labels)]
        found |= {f"container.label.{k}": v[:MAX_LABEL_LENGTH] for k, v in wanted[:MAX_LABELS]}
        return {key: value for key, value in found.items() if value}


def _explained(error: Exception) -> str:
    text = describe(error)
    if "PermissionError" in text:
        return "may not open Docker's socket; join the group `docker`, or mount the socket"
    if "FileNotFoundError" in text or "ConnectionRefusedError" in text:
        return "Docker is not running at the endpoint"
    return text
