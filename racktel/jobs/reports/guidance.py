"""A job's advice and its application's usual figures, in words."""

import textwrap
from collections.abc import Iterator

from racktel.jobs.advice.model import Advice, Usual
from racktel.jobs.catalog import NUMBERS
from racktel.jobs.units import with_unit

RESOURCE_TITLES = {"cpus": "CPUs", "memory": "Memory", "time": "Time", "gpus": "GPUs"}

_WIDTH = 96
# Slurm refuses a script that has both of a pair, or lets the old one win.
_RIVALS = {
    "--mem": ("--mem-per-cpu", "--mem-per-gpu"),
    "--ntasks": ("--ntasks-per-node",),
    "--gres": ("--gpus", "--gpus-per-node", "--gpus-per-task"),
    "--nodes": ("--ntasks",),
}


def how_to_paste(advice: Advice) -> str:
    if not advice.lines:
        return "Nothing speaks for another request."
    names = [one.partition("=")[0] for request in advice.requests for one in request.options]
    rivals = [rival for name in names for rival in _RIVALS.get(name, ())]
    listed = " or ".join(filter(None, (", ".join(rivals[:-1]), *rivals[-1:])))
    without = f", and take out any {listed}" * bool(rivals)
    return f"For the same work, put these after the script's other #SBATCH lines{without}:"


def advice_text(advice: Advice) -> Iterator[str]:
    """sbatch heeds its lines only at the margin, so those are not indented."""
    for request in advice.requests:
        title = f"  {RESOURCE_TITLES.get(request.resource, request.resource):8}"
        yield from textwrap.wrap(
            request.reason, _WIDTH, initial_indent=title, subsequent_indent=" " * len(title)
        )
    yield from textwrap.wrap(
        how_to_paste(advice),
        _WIDTH,
        initial_indent="  ",
        subsequent_indent="  ",
        break_on_hyphens=False,
    )
    yield from advice.lines


def usual_title(usual: Usual) -> str:
    whose = "its owner's other runs" if usual.users == 1 else f"{usual.users:,} or more other users"
    return f"Usual for {usual.application}, among {whose}"


def usual_rows(usual: Usual) -> list[tuple[str, str, str]]:
    """Each figure's title, the job's own value, and what is usual."""
    rows = []
    for one in usual.figures:
        if measure := NUMBERS.get(one.name):
            low, median, high = (
                with_unit(x, measure.unit) for x in (one.low, one.median, one.high)
            )
            own = "-" if one.own is None else with_unit(one.own, measure.unit)
            rows.append((measure.title, own, median + f" ({low} to {high})" * (low != high)))
    return rows
