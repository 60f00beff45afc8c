"""The keys and the work that `filelog` and `journald` share: from entries to a batch."""

import time
from typing import Any

from racktel.component.stats import Stats
from racktel.config.settings import setting
from racktel.errors import BadData
from racktel.logs.follower import FollowerSettings
from racktel.logs.operators.chain import AnyOperatorSettings, OperatorChain
from racktel.logs.operators.encoding import log_parts
from racktel.logs.operators.entry import LogEntry
from racktel.logs.operators.expression import Templates
from racktel.model.batch import Batch
from racktel.model.signal import Signal

# The Collector's, so that a backend's rules by scope go on working.
_SCOPE = "github.com/open-telemetry/opentelemetry-collector-contrib/receiver/{}receiver"


class ParsingSettings(FollowerSettings):
    attributes: dict[str, str] = setting("Added to each record.", default={})
    resource: dict[str, str] = setting("Added to each resource.", default={})
    operators: list[AnyOperatorSettings] = setting(
        "What is done to each record; see [Logs](logs.md#operators).", default=[]
    )

    def check(self) -> None:
        OperatorChain(self.operators)
        Templates(self.attributes), Templates(self.resource)


class Parsing:
    """New entries start with `attributes` and `resource`."""

    def __init__(self, receiver: str, settings: ParsingSettings, stats: Stats) -> None:
        self.chain = OperatorChain(settings.operators, stats)
        self._scope, self._stats = _SCOPE.format(receiver), stats
        self._attributes = Templates(settings.attributes)
        self._resource = Templates(settings.resource)
        self.attributes: dict[str, Any] = self._attributes.fixed
        self.resource: dict[str, Any] = self._resource.fixed

    def batches(self, entries: list[LogEntry]) -> list[Batch]:
        """One, or none if the operators let nothing through."""
        if self._attributes.computed or self._resource.computed:
            for entry in entries:
                try:
                    entry.attributes = self._attributes.values(entry) | entry.attributes
                    entry.resource = self._resource.values(entry) | entry.resource
                except BadData as error:
                    self._stats.error("operator", str(error))
        return self._encoded(self.chain.process(entries))

    def released(self, everything: bool) -> list[Batch]:
        return self._encoded(self.chain.release(everything))

    def _encoded(self, entries: list[LogEntry]) -> list[Batch]:
        parts = log_parts(entries, self._scope, time.time_ns()) if entries else []
        return [Batch(Signal.LOGS, parts)] if parts else []
