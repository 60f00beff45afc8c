"""Settings of the `likwid` source. Most keys are cc-metric-collector's."""

import dataclasses
from typing import Literal, TypeAlias

from racktel.api import BadData, ConfigError, Duration, Settings, SourceSettings, setting
from racktel.config.bind import bind, mapping
from racktel.config.document import parse_document
from racktel.system.textfile import read_text

from .groups import COUNTER, EVENT, MAX_EVENTS, MAX_FILE_BYTES

ScopeName: TypeAlias = Literal["hwthread", "core", "socket", "memoryDomain", "node"]


class MetricSettings(Settings):
    name: str = setting("The metric's name.")
    calc: str = setting("Its formula.")
    type: ScopeName = setting("What each value is about.", default="hwthread")
    unit: str = setting("Its unit.", default="")
    publish: bool = setting("If false, it is only an input of global metrics.", default=False)
    send_core_total_values: bool = setting("Also report a sum for each core.", default=False)
    send_socket_total_values: bool = setting("Also a sum for each socket.", default=False)
    send_node_total_values: bool = setting("Also a sum for the node.", default=False)

    def check(self) -> None:
        if not 0 < len(self.name) <= 255 or not (self.name + self.unit).isprintable():
            raise ValueError(
                "`name` needs 1 to 255 characters, and it and `unit` must be plain text"
            )


class EventSetSettings(Settings):
    events: dict[str, str] = setting("The event for each counter, as in `PMC0: RETIRED_UOPS`.")
    metrics: list[MetricSettings] = setting(
        "Formulas over the counters, `time` and `inverseClock`.", default=[]
    )

    def check(self) -> None:
        if not 0 < len(self.events) <= MAX_EVENTS:
            raise ValueError(f"`events` needs from 1 to {MAX_EVENTS:,} entries")
        for counter, event in self.events.items():
            if not (COUNTER.fullmatch(counter) and EVENT.fullmatch(event)):
                raise ValueError(f"`{counter}: {event}` is not a counter and an event")


class CollectorSettings(Settings):
    eventsets: list[EventSetSettings] = setting("Measured one after another.", default=[])
    globalmetrics: list[MetricSettings] = setting(
        "Formulas over the metrics of all event sets.", default=[]
    )
    force_overwrite: bool = setting("Take over counters that are in use.", default=False)
    invalid_to_zero: bool = setting(
        "Report 0 for a division by zero, rather than nothing.", default=False
    )
    access_mode: Literal["direct", "accessdaemon", "perf_event"] = setting(
        "How LIKWID reaches the counters; perf_event needs a LIKWID built for it.", default="direct"
    )
    accessdaemon_path: str = setting("The folder of likwid-accessD.", default="")
    liblikwid_path: str = setting("The library, if the loader does not find it.", default="")
    lockfile_path: str = setting(
        "Its owner may use the counters. It must be the path that LIKWID was built with.",
        default="/var/run/likwid.lock",
    )


class LikwidSettings(SourceSettings, CollectorSettings):
    duration: Duration = setting("How long each set or group is measured.", default=Duration(1))
    groups: list[str] = setting(
        "Performance groups to measure: names such as FLOPS_DP, or paths of files.", default=[]
    )
    groups_path: str = setting("A further folder of `<architecture>/<GROUP>.txt`.", default="")
    collectors_file: str = setting(
        "cc-metric-collector's collectors.json. Its `likwid` part fills in what is not set here.",
        default="",
    )

    def check(self) -> None:
        super().check()
        if self.duration < 0.01:
            raise ValueError("`duration` must be at least 10ms")

    def with_collectors_file(self) -> "LikwidSettings":
        if not (path := self.collectors_file):
            return self
        try:  # JSON is YAML, but for tabs
            document = parse_document(read_text(path, MAX_FILE_BYTES).replace("\t", " "), path)
        except BadData as error:
            raise ConfigError(str(error)) from None
        collectors = mapping(document, "collectors")
        if "likwid" not in collectors:
            raise ConfigError(f"{path} has no `likwid` collector")
        theirs = bind(collectors["likwid"], CollectorSettings, "likwid")
        unset = (k for k, value in vars(CollectorSettings()).items() if getattr(self, k) == value)
        return dataclasses.replace(self, **{key: getattr(theirs, key) for key in unset})
