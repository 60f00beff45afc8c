"""Every number, time, state and label as the portal writes it. Templates format nothing else."""

import math
import re
import signal
from datetime import UTC, datetime
from urllib.parse import quote

from racktel.jobs import units
from racktel.jobs.catalog import FIGURES, NUMBERS
from racktel.jobs.model import FAILURES, OUT_OF_MEMORY_SIGNAL, RUNNING, Job
from racktel.jobs.signals.declaration import UNIT_SIZES, OfCurve

UNKNOWN_VALUE = "–"
VERDICT_TONES = {"faulty": "critical", "slow": "warning", "unknown": "note", "ok": "well"}  # nodes
_BYTES = {"B": 1, "MiB": UNIT_SIZES["MiB"], "GiB": UNIT_SIZES["GiB"]}
_UNIT_WORDS = {"1/s": "a second", "1": ""}
_STATE_WORDS = {
    "TIMEOUT": "out of time",
    "NODE_FAIL": "node failed",
    "BOOT_FAIL": "node did not boot",
    "DEADLINE": "missed its deadline",
}
_SIZE_CLASS = re.compile(r"(GT)?(\d+)([KM]?)B")


def amount(value: float | None, unit: str = "") -> str:
    """static/plots.js writes the value under the cursor in the same way, and a test holds that."""
    if value is None or not math.isfinite(value):
        return UNKNOWN_VALUE
    if value < 0:
        return "−" + amount(-value, unit)
    if unit == "%":
        return f"{value:,.0f}%" if value >= 1 or not value else "under 1%"
    if unit in ("s", "us"):
        return duration(value * UNIT_SIZES.get(unit, 1))
    if (of_size := unit.removesuffix("/s")) in _BYTES:
        return units.size(round(value * _BYTES[of_size])) + unit.removeprefix(of_size)
    digits = "under 0.001" if 0 < value < 0.001 else units.number(value)
    return f"{digits} {unit_words(unit)}".strip()


def round_amount(value: float, unit: str = "") -> str:
    """For a bound: `2 h`, not `2 h 00 min`."""
    return re.sub(r"(?<=[a-z]) 0+ [a-z]+$", "", amount(value, unit))


def unit_words(unit: str) -> str:
    return _UNIT_WORDS.get(unit, unit)


def duration(seconds: float | None) -> str:
    if seconds is None or not math.isfinite(seconds):
        return UNKNOWN_VALUE
    if 0 < seconds < 1e-3:
        return f"{units.number(seconds * 1e6)} µs"
    return f"{units.number(seconds * 1e3)} ms" if 0 < seconds < 1 else units.duration(seconds)


def ago(moment: float, now: float) -> str:
    """A node's clock may be ahead of ours."""
    return f"{duration(round(now - moment))} ago" if now - moment >= 1 else "just now"


def moment(seconds: float | None, form: str = "%Y-%m-%d %H:%M") -> str:
    if seconds is None:
        return UNKNOWN_VALUE
    try:
        return datetime.fromtimestamp(seconds, UTC).strftime(form)
    except (ValueError, OverflowError, OSError):  # one job's wild time must not cost the list
        return UNKNOWN_VALUE


def exact_moment(seconds: float | None) -> str:
    return moment(seconds, "%Y-%m-%d %H:%M:%S")


def label(name: str) -> str:
    """Of one of catalog.NUMBERS. It says so if the figure is that of one node."""
    title, reduce = NUMBERS[name].title, FIGURES[name].reduce if name in FIGURES else None
    scope = reduce.scope if isinstance(reduce, OfCurve) else ""
    return f"{title}, {scope}" if scope and "node" not in title else title


def state_words(state: str) -> str:
    return _STATE_WORDS.get(state, state.lower().replace("_", " "))


def state_named(text: str) -> str:
    """From the scheduler's name or from `state_words`, in any letter case."""
    words = " ".join(text.lower().replace("-", " ").split())
    named = (state for state, own in _STATE_WORDS.items() if own == words)
    return next(named, words.upper().replace(" ", "_"))


def state_tone(state: str) -> str:
    """A class of the style sheet. None is green, which only a verdict can earn."""
    return "critical" if state in FAILURES else "active" if state == RUNNING else "note"


def exit_words(exit_code: str) -> str:
    """From Slurm's `status:signal`."""
    if not (found := re.fullmatch(r"([0-9]{1,9})(?::([0-9]{1,9}))?", exit_code)):
        return exit_code
    status, number = int(found[1]), int(found[2] or 0)
    if number == OUT_OF_MEMORY_SIGNAL:
        return "Killed for lack of memory"
    if number:
        name = next((f" ({one.name})" for one in signal.Signals if one == number), "")
        return f"Killed by signal {number}{name}"
    return f"With error code {status}" if status else "With no error code"


def transfer_size(size_class: str) -> str:
    """From DAOS's name for it."""
    if not (found := _SIZE_CLASS.fullmatch(size_class)):
        return size_class
    bound = units.size(int(found[2]) * 1024 ** ("", "K", "M").index(found[3]))
    return f"Over {bound}" if found[1] else f"Up to {bound}"


def segment(text: str) -> str:
    return quote(text, safe="")


def job_link(job: Job) -> str:
    """Links are written from the front page: a template puts `root` before them."""
    return f"job/{segment(job.id)}?run={job.key}"


def host_link(name: str) -> str:
    return f"host/{segment(name)}"


def user_link(name: str) -> str:
    return f"user/{segment(name)}"
