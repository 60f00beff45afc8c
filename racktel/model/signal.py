"""The three kinds of telemetry."""

from enum import StrEnum


class Signal(StrEnum):
    METRICS = "metrics"
    LOGS = "logs"
    TRACES = "traces"

    @property
    def item_name(self) -> str:
        """What one item is called in counters and messages."""
        return {"metrics": "metric_points", "logs": "log_records", "traces": "spans"}[self.value]


ALL_SIGNALS = frozenset(Signal)
