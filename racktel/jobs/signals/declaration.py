"""The parts from which a signal is declared."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum, IntEnum, auto
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

if TYPE_CHECKING:
    from racktel.jobs.analysis.curves import Curve
    from racktel.jobs.analysis.host import HostCurves
    from racktel.jobs.analysis.usage import Usage

SeriesLabels: TypeAlias = Mapping[str, str]
Reduction: TypeAlias = Callable[["Usage"], float | None]

# Stands for a curve in `Figure.covered_by`: whenever the node reported on the job at all.
REPORTS = "reports"

# How many of the base unit (bytes, seconds, joules, a share of 1) make one of each shown unit.
UNIT_SIZES = {
    **dict.fromkeys(("MiB", "MiB/s"), 2**20),
    **dict.fromkeys(("GiB", "GiB/s"), 2**30),
    **dict.fromkeys(("GHz", "GFLOP/s"), 1e9),
    "kWh": 3.6e6,
    "us": 1e-6,
    "%": 0.01,
}


class Sampling(IntEnum):
    """How a quantity's samples add up over devices and time."""

    COUNTER = 0
    OWN_COUNTER = 1  # counts for the job or its processes alone, and so begins at zero
    LEVEL = 2  # members add up; thinning keeps the integral
    PEAK = 3  # the largest member counts; thinning keeps maxima
    FACT = 4  # the channel's member is the content
    MARK = 5  # only the time matters


class Whose(Enum):
    """What a job gets of a quantity while its node has other jobs too."""

    OWN = auto()  # all: it is of the job's cgroup, processes or GPUs
    APPORTIONED = auto()  # a part, by its CPUs
    NODE = auto()  # nothing
    CONDITION = auto()  # all, as of the weather: it describes the node and is nobody's doing


class Feed(NamedTuple):
    """The series of one metric that go into a quantity."""

    metric: str
    scale: float = 1.0  # to the base unit
    where: Callable[[SeriesLabels], bool] = lambda labels: True
    by: str = ""  # a label whose values stay apart
    offset: float = 0.0  # added to each series; with a scale of 0 it counts them
    mean: bool = False  # of the series, instead of their sum
    # Like `by`, for counters: it names what a series is about, such as a file system.
    part: Callable[[SeriesLabels], str] | None = None


def label_is(label: str, *values: str) -> Callable[[SeriesLabels], bool]:
    return lambda labels: labels.get(label) in values


@dataclass(frozen=True)
class Quantity:
    """What is stored for a job on each host. Its name is in stored data, so it never changes."""

    name: str
    sampling: Sampling
    feeds: Sequence[Feed] = ()
    # A type in TACC Stats' raw files, and those of its counters that add up to this.
    tacc: Mapping[str, str] = field(default_factory=dict)
    rivals: bool = False  # its series may contain each other, so the largest counts
    whose: Whose = Whose.NODE
    is_final: bool = False  # only its last value matters, however late that is read
    is_kept_when_shared: bool = False  # also while the node has several jobs, for all of them


def counter(name: str, *feeds: Feed, **tacc: str) -> Quantity:
    return Quantity(name, Sampling.COUNTER, feeds, tacc)


def own_counter(name: str, *feeds: Feed) -> Quantity:
    return Quantity(name, Sampling.OWN_COUNTER, feeds, whose=Whose.OWN)


def level(name: str, *feeds: Feed, rivals: bool = False) -> Quantity:
    return Quantity(name, Sampling.LEVEL, feeds, rivals=rivals)


def high_water(name: str, *feeds: Feed, rivals: bool = False) -> Quantity:
    return Quantity(name, Sampling.PEAK, feeds, rivals=rivals)


def own(quantity: Quantity) -> Quantity:
    return replace(quantity, whose=Whose.OWN)


def apportioned(quantity: Quantity) -> Quantity:
    return replace(quantity, whose=Whose.APPORTIONED)


def condition(quantity: Quantity) -> Quantity:
    return replace(quantity, whose=Whose.CONDITION)


def last_word(name: str, *feeds: Feed) -> Quantity:
    """Such as a limit, or a peak that the node keeps itself. It has no curve."""
    return Quantity(name, Sampling.PEAK, feeds, whose=Whose.CONDITION, is_final=True)


class Figure(NamedTuple):
    """One number for a whole run, by which jobs can be listed, filtered and sorted."""

    name: str
    title: str
    unit: str
    reduce: Reduction | None = None  # gives the base unit; None if only accounting has the figure
    covered_by: str = ""  # a curve; by default the one that it is reduced from, or the signal's


@dataclass(frozen=True)
class OfCurve:
    """A reduction that knows which curve it reads, and so how much of a run it covers."""

    curve: str
    reduce: Reduction
    scope: str = ""  # how it is taken over the hosts, in words, unless it is of them all

    def __call__(self, usage: Usage) -> float | None:
        return self.reduce(usage)


def average(curve: str) -> Reduction:
    """Over time and hosts, so it is that of one node."""

    def reduce(usage: Usage) -> float | None:
        means = usage.means.get(curve)
        return sum(means.values()) / len(means) if means else None

    return OfCurve(curve, reduce, "mean per node")


def peak(curve: str) -> Reduction:
    """On any one host."""

    def reduce(usage: Usage) -> float | None:
        return max(usage.peaks.get(curve, {}).values(), default=None)

    return OfCurve(curve, reduce, "on one node")


def total(curve: str) -> Reduction:
    """Over time and hosts."""
    return OfCurve(curve, lambda usage: usage.totals.get(curve))


def ratio(above: str, below: str) -> Reduction:
    """Of two totals."""

    def reduce(usage: Usage) -> float | None:
        totals = usage.totals
        return totals[above] / totals[below] if above in totals and totals.get(below) else None

    return OfCurve(below, reduce)


@dataclass(frozen=True)
class JobSignal:
    """Each quantity gives a curve of its own name on every host, and so does the signal."""

    name: str
    title: str
    unit: str
    quantities: Sequence[Quantity]
    figures: Sequence[Figure] = ()
    # The signal on one host; by default the quantity that has its name.
    curve: Callable[[HostCurves], Curve | None] | None = None
    # Further curves for its figures.
    more_curves: Mapping[str, Callable[[HostCurves], Curve | None]] = field(default_factory=dict)
    plotted: bool = True  # whether a timeline is kept
