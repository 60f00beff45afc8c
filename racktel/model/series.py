"""What a series is, apart from its numbers."""

from dataclasses import dataclass, field
from enum import IntEnum
from typing import NamedTuple

from racktel.model.attributes import Attributes

PROMETHEUS_NAME = "prometheus.name"  # metadata key: the exact name to export under
NO_RECORDED_VALUE = 1  # point flag: the series has ended

# Bits of Series.optional: which optional fields its points have.
HAS_START, HAS_SUM, HAS_MIN, HAS_MAX = 1, 2, 4, 8

# Where a distribution's values stand among its cells. From FIRST_BUCKET on come a histogram's
# bucket counts, a summary's quantile values, or an exponential histogram's zero count.
COUNT, SUM, MIN, MAX, FIRST_BUCKET = range(5)


class Kind(IntEnum):
    """The values are the field numbers in OTLP's Metric."""

    GAUGE = 5
    SUM = 7
    HISTOGRAM = 9
    EXPONENTIAL_HISTOGRAM = 10
    SUMMARY = 11


class Scope(NamedTuple):
    name: str = ""
    version: str = ""
    attributes: Attributes = ()
    schema_url: str = ""

    @property
    def is_own(self) -> bool:
        """The job store would have to join such a scope again, so we avoid cutting it."""
        return self.name.startswith("racktel.")


@dataclass(frozen=True, slots=True)
class Metric:
    """A metric's identity. Sources declare theirs with `gauge`, `counter` and `histogram`."""

    name: str
    kind: Kind = Kind.GAUGE
    unit: str = ""
    description: str = ""
    monotonic: bool = False
    delta: bool = False
    metadata: Attributes = ()
    # Only for sources: whether values are whole numbers, and the labels named in the reference.
    integer: bool = field(default=False, compare=False)
    labels: str = field(default="", compare=False)

    def __hash__(self) -> int:
        return hash(self.name)

    @staticmethod
    def gauge(
        name: str, unit: str = "", description: str = "", *, labels: str = "", integer: bool = False
    ) -> "Metric":
        return Metric(name, Kind.GAUGE, unit, description, integer=integer, labels=labels)

    @staticmethod
    def counter(
        name: str, unit: str = "", description: str = "", *, labels: str = "", integer: bool = True
    ) -> "Metric":
        """A total that only rises, until whatever counts it restarts."""
        return Metric(name, Kind.SUM, unit, description, True, integer=integer, labels=labels)

    @staticmethod
    def histogram(
        name: str, unit: str = "", description: str = "", *, labels: str = ""
    ) -> "Metric":
        return Metric(name, Kind.HISTOGRAM, unit, description, labels=labels)


class Series(NamedTuple):
    """All of a data point that is not a fixed-width time or value."""

    metric: Metric
    attributes: Attributes = ()
    is_float: bool = False  # gauges and sums: as_double rather than as_int
    optional: int = 0
    bounds: tuple[float, ...] = ()  # a histogram's upper bounds, or a summary's quantiles
    buckets: int = 0  # cells from FIRST_BUCKET on
    flags: int = 0
    # Encoded fields of variable width: exemplars, and an exponential histogram's scale and buckets.
    rest: bytes = b""

    @staticmethod
    def number(metric: Metric, attributes: Attributes = (), is_float: bool = False) -> "Series":
        return Series(metric, attributes, is_float, HAS_START if metric.kind is Kind.SUM else 0)

    @staticmethod
    def histogram(
        metric: Metric, attributes: Attributes, bounds: tuple[float, ...], has_sum: bool = True
    ) -> "Series":
        optional = HAS_START | (HAS_SUM if has_sum else 0)
        return Series(metric, attributes, False, optional, bounds, len(bounds) + 1)

    @property
    def cells(self) -> int:
        """How many values it has in a frame."""
        return 1 if self.metric.kind <= Kind.SUM else FIRST_BUCKET + self.buckets

    @property
    def ended(self) -> bool:
        return bool(self.flags & NO_RECORDED_VALUE)
