"""The `docker` source."""

import asyncio
import json
import os
import re
from fnmatch import fnmatchcase
from typing import Any, Literal

import aiohttp

from racktel.api import (
    Absent,
    ClientTls,
    Context,
    RacktelError,
    Readings,
    Source,
    SourceSettings,
    TooLarge,
    describe,
    setting,
)
from racktel.net.tls import client_context

from .docker_stats import NETWORK, of_state, of_stats
from .fields import declared, report

MAX_CONTAINERS = 10_000
MAX_REPLY_BYTES = 64 * 2**20
MAX_LABELS, MAX_LABEL_LENGTH = 64, 1024

_AT_ONCE = 8
_USUAL_SOCKET = "unix:///var/run/docker.sock"
_IMAGE = re.compile(r"(.*?)(?::([^:/]+))?")
_INFO = {
    "n_cpus": "NCPU", "n_used_file_descriptors": "NFd", "n_containers": "Containers",
    "n_containers_running": "ContainersRunning", "n_containers_stopped": "ContainersStopped",
    "n_containers_paused": "ContainersPaused", "n_images": "Images", "memory_total": "MemTotal",
    "n_goroutines": "NGoroutines", "n_listener_events": "NEventsListener",
}  # fmt: skip
_ENGINE = "engine_host, server_version"
_OWN = f"{_ENGINE}, container_name, container_image, container_version, container_status"
_Device = Literal["cpu", "network", "blkio"]


class DockerSettings(SourceSettings):
    endpoint: str = setting("unix://, tcp://, or ENV for DOCKER_HOST.", default=_USUAL_SOCKET)
    tls: ClientTls = setting("For tcp://; on once a key of it is set.", default=ClientTls())
    container_name_include: list[str] = setting("Patterns; empty means all.", default=[])
    container_name_exclude: list[str] = setting("Patterns to leave out.", default=[])
    container_state_include: list[str] = setting("By default `running`.", default=[])
    container_state_exclude: list[str] = setting("States to leave out.", default=[])
    docker_label_include: list[str] = setting("Labels to copy; empty means all.", default=[])
    docker_label_exclude: list[str] = setting("Labels not to copy.", default=[])
    tag_env: list[str] = setting("Variables of a container to copy as labels.", default=[])
    source_tag: bool = setting("Add the short id as `source`.", default=False)
    perdevice_include: list[_Device] = setting("Report each of these.", default=["cpu"])
    total_include: list[_Device] = setting("And their sums.", default=["cpu", "blkio", "network"])

    def check(self) -> None:
        super().check()
        if not re.match("(unix|tcp|https?)://|ENV$", self.endpoint):
            raise ValueError(f"`endpoint` is a URL, such as {_USUAL_SOCKET}")


def _is_wanted(name: str, include: list[str], exclude: list[str]) -> bool:
    included, excluded = (any(fnmatchcase(name, one) for one in own) for own in (include, exclude))
    return (included or not include) and not excluded


class DockerSource(Source[DockerSettings]):
    """Docker's engine and each container's CPU, memory, network and block I/O."""

    warm_up_seconds = 0.5
    metrics = (
        *declared("docker", " ".join(_INFO), _ENGINE),
        *declared("docker_container_status", "pid exitcode oomkilled restart_count", _OWN),
        *declared("docker_container_status", "started_at finished_at uptime_ns", _OWN),
        *declared("docker_container_health", "failing_streak", _OWN),
        *declared("docker_container_mem", "usage usage_percent limit STATISTIC", _OWN),
        *declared("docker_container_cpu", "usage_total usage_percent STATISTIC", f"{_OWN}, cpu"),
        *declared("docker_container_net", " ".join(NETWORK), f"{_OWN}, network"),
        *declared("docker_container_blkio", "STATISTIC", f"{_OWN}, device"),
    )

    def __init__(self, settings: DockerSettings, context: Context) -> None:
        super().__init__(settings, context)
        endpoint = settings.endpoint
        endpoint = os.environ.get("DOCKER_HOST") or _USUAL_SOCKET if endpoint == "ENV" else endpoint
        scheme, _, address = endpoint.partition("://")
        is_secure = scheme == "https" or (scheme == "tcp" and settings.tls != ClientTls())
        self._tls = client_context(settings.tls) if is_secure else None
        self._socket = address if scheme == "unix" else ""
        self._url = f"http{'s' * is_secure}://{'docker' if self._socket else address.rstrip('/')}"
        self._session: aiohttp.ClientSession | None = None
        self._cpu_before: dict[str, Any] = {}

    async def open(self) -> None:
        self._session = aiohttp.ClientSession(
            connector=aiohttp.UnixConnector(self._socket)
            if self._socket
            else aiohttp.TCPConnector(ssl=self._tls or True)
        )

    async def close(self) -> None:
        if self._session:
            await self._session.close()

    async def collect(self, readings: Readings) -> None:
        if self._socket and not os.path.lexists(self._socket):
            raise Absent(f"there is no {self._socket}")
        settings, info = self.settings, await self._get("info")
        tags = {"engine_host": info["Name"], "server_version": info["ServerVersion"]}
        report(readings, [("docker", {name: info.get(key) for name, key in _INFO.items()}, tags)])
        states = settings.container_state_include, settings.container_state_exclude
        listed = await self._get(f"containers/json?all={int(any(states))}")
        if len(listed) > MAX_CONTAINERS:
            raise TooLarge(f"there are more than {MAX_CONTAINERS:,} containers")
        states = states if any(states) else (["running"], [])
        waiting = [one for one in listed if _is_wanted(one["State"], *states)]
        self._cpu_before = {one["Id"]: self._cpu_before.get(one["Id"]) for one in waiting}

        async def work() -> None:
            while waiting:
                one = waiting.pop()
                try:
                    async with asyncio.timeout(self.poll_timeout / 2):
                        await self._container(one, tags, readings)
                except Exception as error:
                    readings.problem("container", f"{one['Id'][:12]}: {describe(error)}")

        await asyncio.gather(*(work() for _ in range(_AT_ONCE)))

    async def _container(self, listed: Any, engine: dict[str, str], readings: Readings) -> None:
        own, id_ = self.settings, listed["Id"]
        name = next((one[1:] for one in listed["Names"] if "/" not in one[1:]), "")
        if not (name and _is_wanted(name, own.container_name_include, own.container_name_exclude)):
            return
        if not (described := await self._get(f"containers/{id_}/json")):
            return
        image = _IMAGE.fullmatch(listed["Image"])
        assert image
        variables = (one.partition("=") for one in described["Config"].get("Env") or ())
        tags = {
            **self._labels(listed.get("Labels") or {}),
            **{key: value for key, _, value in variables if key in own.tag_env},
            **engine,
            "container_name": name,
            "container_image": image[1],
            "container_version": image[2] or "unknown",
            "container_status": described["State"]["Status"],
            **({"source": id_[:12]} if own.source_tag else {}),
        }
        report(readings, of_state(described, readings.time_ns, tags))
        # Without `one-shot`, Docker waits a second for each container's second sample.
        if stats := await self._get(f"containers/{id_}/stats?stream=false&one-shot=true"):
            before, self._cpu_before[id_] = self._cpu_before.get(id_), stats.get("cpu_stats")
            report(
                readings, of_stats(stats, before, own.perdevice_include, own.total_include, tags)
            )

    def _labels(self, labels: dict[str, str]) -> dict[str, str]:
        patterns = self.settings.docker_label_include, self.settings.docker_label_exclude
        chosen = sorted(key for key in labels if _is_wanted(key, *patterns))[:MAX_LABELS]
        return {key[:MAX_LABEL_LENGTH]: labels[key][:MAX_LABEL_LENGTH] for key in chosen}

    async def _get(self, path: str) -> Any:
        """None for a container that has just gone."""
        assert self._session
        try:
            async with self._session.get(f"{self._url}/{path}", allow_redirects=False) as reply:
                body = bytearray()
                async for piece in reply.content.iter_any():
                    body += piece
                    if len(body) > MAX_REPLY_BYTES:
                        raise TooLarge(f"Docker's reply is larger than {MAX_REPLY_BYTES:,} bytes")
        except aiohttp.ClientConnectorError as error:
            raise RacktelError(f"cannot connect to Docker: {describe(error.os_error)}") from None
        if reply.status == 404 and path.count("/") > 1:
            return None
        if reply.status != 200:
            raise RacktelError(f"Docker answers HTTP {reply.status}")
        return json.loads(body) if body.strip() else None
