"""The interval of the timer behind a series' samples, where outages and hooks disturb them."""

import numpy as np
from numpy.typing import NDArray

from racktel.jobs.intervals import ALIKE, CONVINCING, MISSED
from racktel.jobs.stretches import Floats, rows_of
from racktel.jobs.thinning import HANDOVER

LEAST_IN_A_ROW = 3
USUAL_SHARE = 0.25  # of its pauses, which a sender's interval must be
_MICROSECONDS_PER_TICK = 100_000
_INNER = slice(1, -2)  # the others may be a run's ends, and no samples


def clock_step(times: Floats) -> float:
    """Racktel's sources are polled on multiples of their interval, and hooks at any moment.

    So the samples that thinning has kept still show it. 0 for any other sender.
    """
    ticks = _ticks(times)
    step = float(np.gcd.reduce(np.diff(ticks))) / 1e6 if len(ticks) > CONVINCING else 0.0
    return step if step > 1 else 0.0  # many senders round to seconds


def has_samples_of_hooks(times: Floats) -> bool:
    """A sender with a timer of its own has no samples on the clock's ticks, or only such."""
    return 0 < len(_ticks(times)) < len(times[_INNER])


def _ticks(times: Floats) -> NDArray[np.int64]:
    """Those that are whole tenths of a second, in microseconds."""
    microseconds = np.round(times[_INNER] * 1e6).astype(np.int64)
    return np.extract(microseconds % _MICROSECONDS_PER_TICK == 0, microseconds)


def timer_of(times: Floats) -> float:
    """Of samples that were not thinned. 0 if they do not show it."""
    lengths = np.diff(times)
    if len(lengths) < CONVINCING or lengths.max() <= MISSED * lengths.min():
        return 0.0
    if not len(regular := np.sort(lengths[lengths > 2 * HANDOVER])):
        return 0.0
    if interval := clock_step(times):  # a slow target, or a tier on the way, may skip turns
        interval = max(interval, float(regular[int(USUAL_SHARE * len(regular))]))
    else:
        alike = regular.searchsorted(regular * (1 + ALIKE), "right") - np.arange(len(regular))
        if not len(common := regular[alike > max(USUAL_SHARE * len(regular), LEAST_IN_A_ROW)]):
            return 0.0
        interval = float(common[0]) * (1 + ALIKE)
    return max([interval, *(pause for pause, _ in in_a_row(lengths))])


def in_a_row(lengths: Floats) -> list[tuple[float, int]]:
    """Equal pauses that follow each other, as when a timer was changed for a part of the run."""
    are_alike = (abs(np.diff(lengths)) <= ALIKE * lengths[1:]) & (lengths[1:] > HANDOVER)
    rows = ((float(lengths[first]), int(end - first) + 1) for first, end in rows_of(are_alike))
    return [(pause, repeats) for pause, repeats in rows if repeats >= LEAST_IN_A_ROW]
