"""The interval of the timer behind a series' samples, where outages and hooks disturb them."""

from itertools import compress

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from racktel.jobs.intervals import ALIKE, CONVINCING, MISSED
from racktel.jobs.stretches import Floats, Stretches, rows_of
from racktel.jobs.thinning import HANDOVER, SHORTEST_INTERVAL

LEAST_IN_A_ROW = 3
USUAL_SHARE = 0.25  # of its pauses, which a sender's interval must be
_MICROSECONDS_PER_TICK = 100_000
_LOCAL_TICKS = 6
_INNER = slice(1, -2)  # the others may be a run's ends, and no samples


def clock_step(times: Floats) -> float:
    """Racktel's sources are polled on multiples of their interval, and hooks at any moment.

    So the samples that thinning has kept still show it. 0 for any other sender.
    """
    ticks = _ticks(times)
    step = float(np.gcd.reduce(np.diff(ticks))) / 1e6 if len(ticks) > CONVINCING else 0.0
    # Many senders round to seconds, and some of those that round to less hit ticks by chance.
    return step if step > 1 or (step == 1 and len(ticks) < len(times[_INNER])) else 0.0


def local_steps(times: Floats) -> Floats:
    """For each pause, the step that the samples just before or after it keep to, or 0.

    It is longer than `clock_step` where the interval was changed for a part of the run.
    """
    if len(ticks := _ticks(times)) < _LOCAL_TICKS:
        return np.zeros(len(times) - 1)
    steps = np.gcd.reduce(sliding_window_view(ticks, _LOCAL_TICKS), axis=1) / 1e6
    steps[is_like_a_bucket(steps)] = 0
    following = ticks.searchsorted(np.round(times[1:] * 1e6))
    sides = (np.take(steps, at, mode="clip") for at in (following - _LOCAL_TICKS, following))
    found: Floats = np.maximum(*sides)
    return found


def is_like_a_bucket(steps: Floats | float) -> NDArray[np.bool_]:
    """Thinning keeps samples a power of two apart, if the interval divides that."""
    found: NDArray[np.bool_] = np.frexp(steps)[0] == 1 / 2
    return found


def without_slower_turns(gaps: Stretches, times: Floats) -> Stretches:
    """Less those that are only pauses of the timer at that time."""
    if not gaps:
        return gaps
    since, until = np.array(gaps).T
    return [*compress(gaps, ~are_turns(until - since, until, times))]


def are_turns(pauses: Floats, ends: Floats, times: Floats) -> NDArray[np.bool_]:
    """Which of those the timer at that time explains. Only a hook can cut one short."""
    steps = np.take(local_steps(times), times.searchsorted(ends) - 1, mode="clip")
    has_hooks = len(_ticks(times)) < len(times[_INNER])
    found: NDArray[np.bool_] = (has_hooks & (pauses < steps)) | np.isclose(pauses, steps, ALIKE)
    return found


def _ticks(times: Floats) -> NDArray[np.int64]:
    """Those that are whole tenths of a second, in microseconds."""
    microseconds = np.round(times[_INNER] * 1e6).astype(np.int64)
    return np.extract(microseconds % _MICROSECONDS_PER_TICK == 0, microseconds)


def timer_of(times: Floats) -> float:
    """Of samples that were not thinned. 0 if they do not show it."""
    lengths = np.diff(times)
    if len(lengths) < CONVINCING or lengths.max() <= MISSED * lengths.min():
        return 0.0
    if interval := clock_step(times):  # a slow target, or a tier on the way, may skip turns
        interval = max(interval, float(np.quantile(np.diff(_ticks(times)), USUAL_SHARE)) / 1e6)
    else:
        regular = np.sort(lengths[lengths > SHORTEST_INTERVAL])
        alike = regular.searchsorted(regular * (1 + ALIKE), "right") - np.arange(len(regular))
        # Short pauses may be those between the two samples of a hook.
        least = np.where(regular > 2 * HANDOVER, USUAL_SHARE, 1 / 2) * len(regular)
        if not len(common := regular[alike > np.maximum(least, LEAST_IN_A_ROW)]):
            return 0.0
        interval = float(common[0]) * (1 + ALIKE)
    return max([interval, *(pause for pause, _ in in_a_row(lengths))])


def in_a_row(lengths: Floats) -> list[tuple[float, int]]:
    """Equal pauses that follow each other, as when a timer was changed for a part of the run."""
    are_alike = (abs(np.diff(lengths)) <= ALIKE * lengths[1:]) & (lengths[1:] > HANDOVER)
    rows = ((float(lengths[first]), int(end - first) + 1) for first, end in rows_of(are_alike))
    return [(pause, repeats) for pause, repeats in rows if repeats >= LEAST_IN_A_ROW]
