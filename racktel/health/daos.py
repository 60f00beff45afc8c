"""Asks DAOS's commands about versions, the agent, the servers, pools and containers."""

import asyncio
import os
import re
import shutil
from dataclasses import replace
from typing import Any

from racktel.health.commands import HUNG, UNREADABLE, UNSUPPORTED, Answer, Commands, status_in
from racktel.health.diagnosis import SILENT, diagnose, socket_fault
from racktel.health.members import members_finding
from racktel.health.pools import container_finding, pool_finding
from racktel.health.results import CheckResult, HealthLevel, Report, mapping, mappings, number, text
from racktel.health.settings import CheckSettings
from racktel.health.versions import release, versions_finding
from racktel.shm.format import agent_socket

MAX_POOLS, MAX_CONTAINERS = 256, 1000
_FIRST_SHARE = 0.5  # of the time; the rest is for the pools and containers that these name
_NO_BUILD_INFO = -1015  # servers of 2.6.0 do not tell their version
_NAME = re.compile(r"[\w.:][\w.:-]{0,126}", re.ASCII)
_COMPLAINT = re.compile(r"DER_|error|fail", re.IGNORECASE)
_LIBRARY_LOG = re.compile(r"([0-9]{4}/)?[0-9]{2}/[0-9]{2}[ -][0-9]{2}:|# |libfabric:")
_FAILED_POOL = re.compile(rf'failed to (?:connect to|query) pool "?({_NAME.pattern})"?: ', re.ASCII)
_AGENT_UP = CheckResult("daos.agent", "", HealthLevel.OK, "Running", "daos_agent answers")


def is_installed() -> bool:
    return bool(shutil.which("daos")) or os.path.exists(os.path.dirname(agent_socket()))


class DaosCheck:
    def __init__(self, settings: CheckSettings, commands: Commands, report: Report) -> None:
        self.components: dict[str, dict[str, Any]] = {}
        self.system: dict[str, Any] = {}  # its name and ranks, as the agent knows them
        self.servers_answer = False
        self._settings = settings
        self._commands = commands
        self._report = report

    @property
    def client_release(self) -> tuple[int, ...]:
        return release(self.components.get("client", {}))

    async def run(self) -> None:
        has_client, asks = bool(shutil.which("daos")), self._settings.ask_servers
        has_dmg = asks and shutil.which("dmg")
        if not has_client:
            self._report(_no_client(self._settings))
        if not (has_client and asks) and is_installed():
            self._report(socket_fault() or _AGENT_UP)
        async with asyncio.TaskGroup() as tasks:
            if has_dmg:
                members = tasks.create_task(self._commands.json("dmg", "system", "query"))
            if has_client:
                await asyncio.gather(self._own_versions(), *([self._ask_servers()] if asks else []))
        if has_dmg:
            self._report(members_finding(members.result(), self.servers_answer))
        if any(one.get("version") for one in self.components.values()):
            self._report(versions_finding(self.components))

    async def _own_versions(self) -> None:
        client = await self._commands.json("daos", "version", share=_FIRST_SHARE)
        if client.status:
            self._report(replace(diagnose(client), check="daos.client"))
        self._learn("client", client.response)
        if shutil.which("daos_agent"):
            self._learn("agent", (await self._commands.json("daos_agent", "version")).response)

    async def _ask_servers(self) -> None:
        def ask(*arguments: str) -> "asyncio.Task[Answer]":
            return asyncio.create_task(self._commands.json("daos", *arguments, share=_FIRST_SHARE))

        # Without --no-query, the list waits for a pool that is down, and then leaves it out.
        server, health, system, listed = await asyncio.gather(
            ask("server-version"),
            ask("health", "check"),
            ask("system", "query"),
            ask("pool", "list", "--no-query"),
        )
        overview = mapping(health.response)
        self.system = mapping(overview.get("system_info")) or mapping(system.response)
        for name, component in mapping(overview.get("component_build_info")).items():
            self._learn(name, component)
        self._learn("server", server.response)
        # Only a list of pools comes from the engines; the agent has the rest in its cache.
        engines_answer = bool(overview.get("pools")) or "pools" in mapping(listed.response)
        complaints = _complaints(health, engines_answer)
        pools = self._pool_names(overview, listed, complaints)
        probes = [a for a in (server, health) if a.status not in (UNSUPPORTED, _NO_BUILD_INFO)]
        if not probes and system.status not in (UNSUPPORTED, UNREADABLE):  # 2.6.0 has neither
            probes = [system]
        if listed.status in SILENT and not engines_answer:
            probes.insert(0, listed)
        failed = [_failure(one, one is health and engines_answer) for one in probes if one.status]
        faults = {(fault.check, fault.state): fault for fault in failed}
        if complaints:
            fault = _complaint(health, complaints, engines_answer)
            faults.setdefault((fault.check, fault.state), fault)
        for fault in faults.values():
            self._report(fault)
        self.servers_answer = any(not one.status for one in probes) and not any(
            fault.severity is HealthLevel.CRITICAL for fault in faults.values()
        )
        if any(check == "daos.agent" for check, _ in faults):
            return  # every pool would only say the same
        if any(not one.status for one in probes):
            self._report(_AGENT_UP)
        elif not probes:
            self._report(socket_fault() or _AGENT_UP)
        if self.servers_answer and not faults:
            self._report(self._servers_up())
        await self._check_pools(pools, mapping(overview.get("pool_containers")))

    def _learn(self, name: str, component: object) -> None:
        given = {key: value for key, value in mapping(component).items() if value}
        self.components[name] = self.components.get(name, {}) | given

    def _servers_up(self) -> CheckResult:
        name = text(self.system.get("system_name")) or "the system"
        seen = f"{name} answers"
        if provider := text(self.system.get("fabric_provider")):
            seen += f" over {provider}, with {len(self.ranks())} ranks"
        return CheckResult("daos.servers", "", HealthLevel.OK, "Reachable", seen)

    def ranks(self) -> dict[int, str]:
        uris = mappings(self.system.get("rank_uris"))
        return {int(number(one.get("rank"))): text(one.get("uri")) for one in uris}

    def _pool_names(
        self, overview: dict[str, Any], listed: Answer, complaints: list[str]
    ) -> dict[str, str]:
        """From UUID to the name to ask by. 2.6 names a pool that it cannot reach only on stderr."""
        pools = [
            {"uuid": key} | mapping(one) for key, one in mapping(overview.get("pools")).items()
        ]
        pools += mappings(mapping(listed.response).get("pools"))
        names: dict[str, str] = {}
        for pool in pools:
            if name := _name(pool.get("label"), pool.get("uuid")):
                names.setdefault(text(pool.get("uuid")) or name, name)
        extra = [name for line in complaints for name in _FAILED_POOL.findall(line)]
        extra += self._settings.pools + [one.split("/")[0] for one in self._settings.containers]
        for name in extra:
            if name not in names and name not in names.values():
                names[name] = name
        return names

    async def _check_pools(self, pools: dict[str, str], containers: dict[str, Any]) -> None:
        if not pools and self.servers_answer:
            cause = "there are none that this user may open, or DAOS is 2.6.0, which lists none"
            seen, command = "DAOS lists no pool", "racktel health --pool NAME"
            self._report(
                CheckResult("daos.pool", "", HealthLevel.NOTE, "None", seen, (cause,), command)
            )
        unknown = dict.fromkeys(tuple(one.split("/", 1)) for one in self._settings.containers)
        for uuid, pool in pools.items():
            for container in mappings(containers.get(uuid)):
                name = _name(container.get("container_label"), container.get("container_uuid"))
                health = text(container.get("health"))
                if name and health in ("HEALTHY", "UNCLEAN"):
                    unknown.pop((pool, name), None)
                    self._report(container_finding(pool, name, health))
                elif name:
                    unknown[pool, name] = None
        if len(pools) > MAX_POOLS or len(unknown) > MAX_CONTAINERS:
            seen = f"only {MAX_POOLS} pools and {MAX_CONTAINERS:,} containers are asked one by one"
            cause, command = "there are more than that", "dmg pool list"
            self._report(
                CheckResult(
                    "daos.pool", "", HealthLevel.WARNING, "Not Checked", seen, (cause,), command
                )
            )
        await asyncio.gather(
            *map(self._check_pool, list(pools.values())[:MAX_POOLS]),
            *(self._check_container(*names) for names in list(unknown)[:MAX_CONTAINERS]),
        )

    async def _check_pool(self, name: str) -> None:
        """Always by itself: in 2.8 `health check` shows every pool as ready."""
        answer = await self._commands.json("daos", "pool", "query", name)
        finding = pool_finding(name, answer, self._settings.low_space_percent)
        self._report(self._as_asked(finding, self._settings.pools))

    async def _check_container(self, pool: str, name: str) -> None:
        answer = await self._commands.json("daos", "container", "get-prop", pool, name, "status")
        self._report(
            self._as_asked(container_finding(pool, name, answer), self._settings.containers)
        )

    def _as_asked(self, finding: CheckResult, asked: list[str]) -> CheckResult:
        """Other people's pools and containers are closed to us, and that is no fault."""
        is_foreign = finding.state == "No Permission" and finding.subject not in asked
        return replace(finding, severity=HealthLevel.NOTE) if is_foreign else finding


def _name(label: object, uuid: object) -> str:
    """It goes on a command line, so it must not read as an option."""
    return next((name for name in (text(label), text(uuid)) if _NAME.fullmatch(name)), "")


def _failure(answer: Answer, may_be_slow: bool) -> CheckResult:
    """`daos health check` opens every pool and container in turn, so one of them can hold it up."""
    if answer.status != HUNG or not may_be_slow:
        return diagnose(answer)
    seen = (
        f"the servers answer, but containers were not listed (`{answer.command}`: {answer.error})"
    )
    causes = "a pool or container does not answer", "there are too many to open in the time"
    command = "racktel health --deadline 2m"
    return CheckResult("daos.servers", "", HealthLevel.WARNING, "Incomplete", seen, causes, command)


def _complaints(health: Answer, engines_answer: bool) -> list[str]:
    """Its libraries log to stderr as well, and also about what they recover from."""
    lines = [] if health.status else health.stderr[:100_000].splitlines()
    lines = [one for one in lines if _COMPLAINT.search(one) and status_in(one) != _NO_BUILD_INFO]
    own = [line for line in lines if not _LIBRARY_LOG.match(line)]
    return own if own or engines_answer else list(filter(status_in, lines))


def _complaint(health: Answer, complaints: list[str], engines_answer: bool) -> CheckResult:
    """`daos health check` reports success whatever fails inside it."""
    serious = [line for line in complaints if "DER_NO_PERM" not in line]
    line = (serious or complaints)[0].strip()[:500]
    if serious and not engines_answer and status_in(line):
        return diagnose(health._replace(status=status_in(line), error=line))
    seen = f"`{health.command}` reported success, but also: {line}"
    causes = "a pool or container cannot be reached", "this user may not open it"
    severity = HealthLevel.WARNING if serious else HealthLevel.NOTE
    return CheckResult(
        "daos.servers", "", severity, "Incomplete", seen, causes, "daos health check"
    )


def _no_client(settings: CheckSettings) -> CheckResult:
    is_needed = settings.pools or settings.containers
    causes = "this node does not use DAOS", "its environment module is not loaded"
    severity = HealthLevel.WARNING if is_needed else HealthLevel.NOTE
    seen = "there is no `daos` command on the PATH"
    return CheckResult(
        "daos.client", "", severity, "Not Installed", seen, causes, "module avail daos"
    )
