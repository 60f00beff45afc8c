"""The `likwid` source."""

import asyncio
import os
import re
import time
from pathlib import Path
from typing import Any

import numpy as np

from racktel.api import (
    Absent,
    BlockingCalls,
    ConfigError,
    Context,
    Metric,
    RacktelError,
    Readings,
    Source,
    describe,
)

from .child import Child, LikwidFailed, summary
from .formula import Floats
from .groups import EventGroup, find_group, read_group
from .lock import foreign_owner
from .plan import LABELS, Evaluation, EventSet, configured_sets, group_set
from .settings import LikwidSettings
from .topology import Topology, memory_domains

LOCKED_OUT = Metric.gauge(
    "likwid.locked_out", "", "1 while another user owns the lock file", integer=True
)
ABANDONED = Metric.counter(
    "likwid.abandoned", "{measurement}", "Measurements given up since the lock file changed"
)
CONFIGURED = Metric.gauge(
    "flops_any", "", "Each published metric, under its own name and unit", labels=LABELS
)
OF_GROUP = Metric.gauge(
    "likwid_clock_mhz",
    "MHz",
    "Each metric of a group, named after its title like this",
    labels=f"{LABELS}, perf_group",
)

_SETUP_SECONDS = 15  # allowed on top of the measuring itself
_LOOK_AGAIN_SECONDS = 300
# Events that some CPU always counts, since at least the measurement itself runs.
_NEVER_ZERO = re.compile(
    r"(ACTUAL|MAX)_CPU_CLOCK|CPU_CLK_UNHALTED_(CORE|REF)|CPU_CLOCKS_UNHALTED|CPU_CYCLES"
    r"|INSTR?_RETIRED(_ANY)?|RETIRED_INSTRUCTIONS|PM_RUN_(CYC|INST_CMPL)|(PWR|RAPL)_PKG_ENERGY"
)
_NEEDS = {
    "direct": "direct access needs the msr module, and root or CAP_SYS_RAWIO for /dev/cpu/*/msr"
    "; under systemd, the drop-in likwid-direct.conf",
    "accessdaemon": "the daemon needs the msr module, and likwid-accessD to be setuid root"
    "; under systemd, the drop-in likwid-daemon.conf",
    "perf_event": "perf_event needs a LIKWID built for it, and CAP_PERFMON"
    "; under systemd, the drop-in hardware-counters.conf",
}


def _base_clock_hz() -> int:
    for file in "bios_limit", "base_frequency":
        try:
            return 1000 * int(Path("/sys/devices/system/cpu/cpu0/cpufreq", file).read_text())
        except (OSError, ValueError):
            continue
    return 0


def _is_path(group: str) -> bool:
    return "/" in group or group.endswith(".txt")


class LikwidSource(Source[LikwidSettings]):
    """Hardware counters through liblikwid, configured as in cc-metric-collector or by group."""

    metrics = (CONFIGURED, OF_GROUP, LOCKED_OUT, ABANDONED)

    def __init__(self, settings: LikwidSettings, context: Context) -> None:
        borrowed = [key for key in ("eventsets", "globalmetrics") if not getattr(settings, key)]
        super().__init__(settings := settings.with_collectors_file(), context)
        left_out: list[str] = []
        self._sets, self._global = configured_sets(settings, borrowed, left_out.append)
        metrics = [*self._global, *(metric for one in self._sets for metric in one.metrics)]
        if not settings.groups and not any(metric.metric for metric in metrics):
            needed = "give `groups`, or `eventsets` with a metric that has `publish: true`"
            raise ConfigError(left_out[0] if left_out else needed)
        for reason in left_out:
            self.log.warning("leaving out a metric: %s: %s", settings.collectors_file, reason)
        self._seconds = (len(self._sets) + len(settings.groups)) * settings.duration
        if self._seconds >= settings.collection_interval:
            raise ConfigError(
                f"measuring each set for `duration` takes {self._seconds:g}s, "
                "which must be less than `collection_interval`"
            )
        self._files = {name: read_group(name) for name in settings.groups if _is_path(name)}
        self._child = Child(settings)
        self._calls = BlockingCalls(self.id)  # a user's name can come from LDAP
        self._machine: dict[str, Any] = {}
        self._groups: list[EventSet] = []
        self._holder = self._absent = ""
        self._look_again = 0.0
        self._abandoned = 0

    @property
    def poll_timeout(self) -> float:
        return self.settings.timeout or self._seconds + _SETUP_SECONDS

    async def open(self) -> None:
        """A group's name means a file only once LIKWID has named the CPU."""
        try:
            async with asyncio.timeout(_SETUP_SECONDS):
                await self._prepare()
        except ConfigError as error:
            raise ConfigError(f"receivers.{self.id}: {error}") from None
        except (RacktelError, OSError) as error:
            self.log.debug("the first poll will try again: %s", describe(error))

    async def close(self) -> None:
        self._calls.close()
        await self._child.close()

    async def _prepare(self) -> None:
        if time.monotonic() < self._look_again:
            raise Absent(self._absent)
        try:
            machine = await self._child.machine()
        except Absent as reason:
            self._absent, self._look_again = str(reason), time.monotonic() + _LOOK_AGAIN_SECONDS
            raise
        if machine["threads"] != self._machine.get("threads"):
            self._topology = Topology(machine["threads"], memory_domains())
            self._clock_hz = _base_clock_hz() or machine["clock_hz"]
            self._groups = [group_set(self._group(n, machine)) for n in self.settings.groups]
            self._machine = machine

    def _group(self, name: str, machine: dict[str, Any]) -> EventGroup:
        prefixes = [*Path(machine["library"]).parents[1:3], Path("/usr"), Path("/usr/local")]
        folders = [Path(self.settings.groups_path)] if self.settings.groups_path else []
        folders += dict.fromkeys(prefix / "share/likwid/perfgroups" for prefix in prefixes)
        folders.append(Path(os.path.expanduser("~/.likwid/groups")))
        group = self._files.get(name) or read_group(
            find_group(name, machine["architecture"], folders)
        )
        for reason in group.left_out:
            self.log.warning("leaving out a metric: %s", reason)
        if group.needs_smt_off and self._topology.count("core") < self._topology.size:
            raise ConfigError(f"the group `{name}` is right only with SMT switched off")
        return group

    async def collect(self, readings: Readings) -> None:
        await self._prepare()
        evaluation = Evaluation(self._topology, self.settings.invalid_to_zero)
        sets, failures = self._sets + self._groups, []
        for events in sets:
            if not await self._own_lock():
                break
            try:
                await self._measure(events, evaluation, readings)
            except LikwidFailed as error:
                no_access = re.match(r"perfmon_init|HPM", str(error))
                needs = f" ({_NEEDS[self.settings.access_mode]})" if no_access else ""
                failures.append(f"{events.name}: {error}{needs}")
                if no_access:  # the other sets would fare no better
                    raise RacktelError(failures[-1]) from None
        evaluation.add_global(self._global)
        for metric, value, labels in evaluation.published():
            readings.add(metric, value, **labels)
        readings.add(LOCKED_OUT, int(bool(self._holder)))
        readings.add(ABANDONED, self._abandoned)
        if len(failures) == len(sets):
            raise RacktelError(failures[0])
        for failure in failures:
            readings.problem("measurement_failed", failure)

    async def _own_lock(self) -> bool:
        path = self.settings.lockfile_path
        holder = await self._calls.run(foreign_owner, path)
        if holder and holder != self._holder:
            self.log.warning("not measuring while %s owns %s", holder, path)
        elif self._holder and not holder:
            self.log.warning("measuring again: %s is ours", path)
        self._holder = holder
        return not holder

    async def _measure(self, events: EventSet, evaluation: Evaluation, readings: Readings) -> None:
        if (await self._child.machine())["threads"] != self._machine["threads"]:
            raise LikwidFailed("the set of CPUs has changed")
        seconds = self.settings.duration
        reply = await self._child.measure(events.request, len(events.events), seconds)
        if reply.get("abandoned"):
            self._abandoned += 1
            await self._own_lock()
            return
        counts, dead = _usable_counts(events, reply)
        if dead:
            said = summary(reply["printed"])
            detail = f"{events.name}: counted nothing on any CPU: {', '.join(dead)}"
            readings.problem("counters_zero", detail + (said and f"; LIKWID says: {said}"))
        if counts:
            evaluation.add_set(events, counts, reply["seconds"], self._clock_hz)


def _usable_counts(events: EventSet, reply: dict[str, Any]) -> tuple[dict[int, Floats], list[str]]:
    """Counts by the event's place, and the events whose zeros are a fault and no measurement."""
    # LIKWID leaves out an event that it cannot place, so go by the counter's name, less options.
    registers = [counter.partition(":")[0] for counter in reply["counters"]]
    by_counter = dict(zip(registers, map(np.array, reply["counts"]), strict=True))
    events.has_counted |= any(values.any() for values in by_counter.values())
    complaints = set(re.findall(r"[\w.]+", reply["printed"]))
    counts, dead = {}, []
    for index, (counter, event) in enumerate(events.events.items()):
        register, name = counter.partition(":")[0], event.partition(":")[0]
        values = by_counter.get(register)
        suspect = _NEVER_ZERO.fullmatch(name) or {register, name} & complaints
        if values is None or (not values.any() and (suspect or not events.has_counted)):
            dead.append(f"{event}:{counter}")
        else:  # a register that was set back reads as nearly 2^64
            counts[index] = np.where(values < 2.0**63, values, np.nan)
    return counts, dead
