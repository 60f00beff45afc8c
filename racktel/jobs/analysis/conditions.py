"""A site's conditions on a job's figures, such as `nodes >= 4`."""

import contextlib
import math
import operator
import re
from collections.abc import Callable
from typing import NamedTuple

from racktel.config.bind import suggest
from racktel.config.settings import parse_byte_size, parse_duration
from racktel.jobs.analysis.hours import hours_of
from racktel.jobs.catalog import NUMBERS
from racktel.jobs.model import Job, Measure
from racktel.jobs.signals.declaration import UNIT_SIZES
from racktel.jobs.units import with_unit

_OF_THE_REQUEST = (
    Measure("cpus", "CPUs", ""),
    Measure("gpus", "GPUs", ""),
    Measure("memory", "Memory given", "B"),
    Measure("time_limit", "Time limit", "s"),
)
FIGURES = NUMBERS | {one.name: one for one in _OF_THE_REQUEST}
_OF_THE_JOB = {"runtime", "nodes", "wait", "node_hours", *(one.name for one in _OF_THE_REQUEST)}
_SIGNS: dict[str, Callable[[float, float], bool]] = {
    "<=": operator.le,
    ">=": operator.ge,
    "==": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    ">": operator.gt,
    "=": operator.eq,
}
_COMPARISON = re.compile(rf"(\w+) ?({'|'.join(_SIGNS)}) ?(.+)")
_LONGEST = 500


def figure_of(job: Job, name: str) -> float | None:
    """None unless it is known for nearly all of the run."""
    if name == "gpus" and job.cpus:
        return job.gpus or 0
    if name == "wasted_core_hours":
        return None if figure_of(job, "cpu_efficiency") is None else hours_of(job)[name]
    if name in _OF_THE_JOB:
        value: float | None = getattr(job, name)
        return value
    coverage = job.coverage.get(name)
    return job.metrics.get(name) if coverage and not coverage.is_thin else None


class FigureCondition(NamedTuple):
    figure: Measure
    sign: str
    value: float

    def holds(self, job: Job) -> bool:
        found = figure_of(job, self.figure.name)
        return found is not None and _SIGNS[self.sign](found, self.value)

    def evidence(self, job: Job) -> str:
        found = figure_of(job, self.figure.name) or 0
        return f"{self.figure.title}: {with_unit(found, self.figure.unit)}"


def parse_conditions(text: str) -> list[FigureCondition]:
    """One, or several joined by `and`. Raises ValueError."""
    if len(text) > _LONGEST:
        raise ValueError(f"a condition has at most {_LONGEST} characters")
    conditions = []
    for part in re.split("(?i) and ", " ".join(text.split())):
        found = _COMPARISON.fullmatch(part)
        if not found or " or " in part.lower():
            raise ValueError(f"`{part[:60]}` is not a condition such as `nodes >= 4`")
        if (name := found[1].lower()) not in FIGURES:
            raise ValueError(f"there is no figure `{name[:60]}`; {suggest(name, FIGURES)}")
        conditions.append(FigureCondition(FIGURES[name], found[2], _value(FIGURES[name], found[3])))
    return conditions


def _value(figure: Measure, text: str) -> float:
    unit = figure.unit
    if unit == "%" and re.fullmatch(r"0?\.0*[1-9]\d{0,20}", text):  # thresholds are shares
        raise ValueError(f"{figure.name} is in %: write {100 * float(text):g}%, or {text}%")
    with contextlib.suppress(ValueError):
        if math.isfinite(value := float(text.removesuffix(unit))):
            return value
    with contextlib.suppress(ValueError):
        if unit in ("s", "h"):
            return parse_duration(text) / (3600 if unit == "h" else 1)
        if unit in ("B", "MiB", "GiB"):
            is_as_in_slurm = text[-1] in "kmgtKMGT"  # where 32G is 32 GiB
            return parse_byte_size(text + "iB" * is_as_in_slurm) / UNIT_SIZES.get(unit, 1)
    raise ValueError(
        f"`{text[:60]}` is not a number; {figure.name} is in {unit or 'plain numbers'}"
    )
