"""What a job's report says beyond the job itself. It travels as JSON, by these field names."""

from dataclasses import dataclass


@dataclass(frozen=True)
class ResourceAdvice:
    """What to ask for of one resource."""

    resource: str  # cpus, memory, time or gpus
    given: int | float | None  # to this job: CPUs and GPUs in all, bytes on a node, seconds
    advised: int | float | None  # likewise; None if too little is known, or nothing should change
    options: tuple[str, ...]  # of sbatch, such as --mem=12G; empty unless `advised`
    reason: str


@dataclass(frozen=True)
class Advice:
    requests: tuple[ResourceAdvice, ...]
    runs: int  # of its owner's that it is drawn from, with this one
    lines: tuple[str, ...]  # to paste into the script; empty if there is nothing to advise


@dataclass(frozen=True)
class UsualFigure:
    """The quartiles of a figure among an application's users, rounded."""

    name: str  # of catalog.NUMBERS
    low: float
    median: float
    high: float
    own: int | float | None  # this job's


@dataclass(frozen=True)
class Usual:
    application: str
    users: int  # at least so many; 1 if the figures are from the owner's own runs
    figures: tuple[UsualFigure, ...]


@dataclass(frozen=True)
class Guidance:
    advice: Advice | None = None  # None for a job that has not ended, or never ran
    usual: Usual | None = None
