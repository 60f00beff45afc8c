"""The interval of the timer behind a series' samples, where outages and hooks disturb them."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from racktel.jobs.intervals import ALIKE, CONVINCING, MISSED
from racktel.jobs.stretches import Floats, rows_of
from racktel.jobs.thinning import HANDOVER, SHORTEST_INTERVAL

LEAST_IN_A_ROW = 3
USUAL_SHARE = 0.25  # of its pauses, which a sender's interval must be
_MICROSECONDS_PER_TICK = 100_000
_LOCAL_TICKS = 6
_MANY = CONVINCING / USUAL_SHARE
USUALLY = 0.85  # of uneven pauses, the share that is no longer than their interval
_NEARLY_ALL, _BOUNDED = 0.98, 1.35  # so many are within that factor of it, unless some are losses
_NO_CHANCE = 1e4  # to one, against times in whole seconds all being multiples of one step
_INNER = slice(1, -2)  # the others may be a run's ends, and no samples


def clock_step(times: Floats) -> float:
    """Racktel's sources are polled on multiples of their interval, and hooks at any moment.

    So the samples that thinning has kept still show it. 0 for any other sender.
    """
    ticks = _ticks(times)
    step = float(np.gcd.reduce(np.diff(ticks))) / 1e6 if len(ticks) > CONVINCING else 0.0
    # Many senders round to seconds, and some of those that round to less hit ticks by chance.
    return step if step > 1 or (step == 1 and len(ticks) < len(times[_INNER])) else 0.0


def step_among_hooks(times: Floats, least_polls: int = 2) -> float:
    """Beside a hook's odd moment, a few whole seconds are polls, and the interval divides them.

    0 for any other sender.
    """
    seconds = _whole_seconds(times)
    step = float(np.gcd.reduce(seconds)) if least_polls <= len(seconds) < len(times) else 0.0
    if len(seconds) > CONVINCING:
        apart = float(np.gcd.reduce(np.diff(seconds)))
        if apart != step and not is_like_a_bucket(apart):  # a timer that began at any second
            return 0.0
    return step * (step > 1)


def has_too_few_polls(times: Floats) -> bool:
    """For `step_among_hooks`, as when a run is brief, or its node was away for most of it."""
    polls, pauses = len(_whole_seconds(times)), int((np.diff(times) > HANDOVER).sum())
    return polls < min(2, len(times)) and pauses <= LEAST_IN_A_ROW


def is_on_multiples(times: Floats, step: float) -> bool:
    """Whether their ticks are, as a poll's are. Others may only be that far apart."""
    return not (_ticks(times) % round(step * 1e6)).any()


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


def _whole_seconds(times: Floats) -> NDArray[np.int64]:
    return np.extract(np.round(times * 1e6) % 1e6 == 0, times).astype(np.int64)


def lower_quartile(lengths: Floats) -> float:
    """Of sorted pauses. Outages only lengthen them, so they change it little."""
    return float(lengths[int(len(lengths) * USUAL_SHARE)])


def proven_interval(lengths: Floats) -> float:
    """The timer that sorted pauses leave no doubt of, or 0."""
    regular = lengths[lengths > HANDOVER]
    if len(regular) >= _MANY:
        return _unless_in_bursts(shortest_common(regular, USUAL_SHARE * len(regular)), lengths)
    timer = shortest_common(regular, max(LEAST_IN_A_ROW - 1, len(regular) / 2))
    # A few may be equal by chance, as the same number of a faster timer's turns were lost.
    is_a_multiple = np.isclose(timer / (1 + ALIKE), regular[:, None] * (2, 3), ALIKE / 2).any()
    return 0.0 if is_a_multiple else _unless_in_bursts(timer, lengths)


def interval_of(lengths: Floats, times: Floats, is_thinned: bool, assumed: float) -> float:
    """Of the samples at those `times`, whose pauses have those sorted `lengths`.

    Where they leave doubt it is rather too short, which understates coverage. If they are too few
    to show any, it is the `assumed` one.
    """
    if len(lengths) >= CONVINCING and (timer := _timer_of(lengths, times, is_thinned)):
        return timer
    # Further samples come whenever a job begins or ends, so most may be closer than the interval.
    regular, brief = lengths[lengths > HANDOVER], lengths[lengths > SHORTEST_INTERVAL]
    if len(brief) >= max(2 * len(regular), 2 * CONVINCING):  # too many for hooks alone
        regular = brief
    elif len(regular) < CONVINCING and len(lengths) > 3 * CONVINCING:
        regular = lengths
    if len(regular) >= CONVINCING:
        return _usual_longest(regular)
    return _shown_by_few(regular, times) or assumed


def _timer_of(lengths: Floats, times: Floats, is_thinned: bool) -> float:
    step = clock_step(times)
    if step and not (is_thinned and is_like_a_bucket(step)):
        # A slow target, or a tier on the way, may skip turns.
        timed = lengths if is_thinned else np.diff(_ticks(times)) / 1e6
        return max(step, float(np.quantile(timed, USUAL_SHARE, method="lower")))
    regular = lengths[lengths > SHORTEST_INTERVAL]
    timer = shortest_common(regular, max(USUAL_SHARE * len(regular), LEAST_IN_A_ROW))
    return _unless_in_bursts(timer, lengths)


def _unless_in_bursts(timer: float, lengths: Floats) -> float:
    """0 if many pauses are far shorter: then those may be the timer's, and these equal outages."""
    regular = lengths[lengths > SHORTEST_INTERVAL]
    is_fitful = len(regular) >= CONVINCING and MISSED * lower_quartile(regular) < timer
    return 0.0 if is_fitful else timer


def shortest_common(lengths: Floats, more_than: float) -> float:
    """Of sorted pauses, with its jitter. 0 if none comes that often."""
    alike = lengths.searchsorted(lengths * (1 + ALIKE), "right") - np.arange(len(lengths))
    return float(common[0]) * (1 + ALIKE) if len(common := lengths[alike > more_than]) else 0.0


def _usual_longest(lengths: Floats) -> float:
    """Of uneven pauses. It rises from the short ones, or frequent outages would set it."""
    usual = quartile = lower_quartile(lengths)
    while True:
        ordinary = int(lengths.searchsorted(MISSED * usual, "right"))
        if (longer := float(lengths[int(ordinary * USUALLY)])) <= usual:
            break
        usual = longer
    # Jitter has a bound. Losses make ever fewer, ever longer pauses.
    has_a_tail = lengths[int(ordinary * _NEARLY_ALL)] > _BOUNDED * usual
    return quartile if has_a_tail else usual


def _shown_by_few(lengths: Floats, times: Floats) -> float:
    """0 if they show none."""
    seconds = _whole_seconds(times)
    if len(seconds) > 1 and float(np.gcd.reduce(seconds)) ** len(seconds) >= _NO_CHANCE:
        return float(np.diff(seconds).min())
    if len(lengths) >= LEAST_IN_A_ROW and lengths[-1] <= MISSED * lengths[0]:
        return float(lengths[-1])
    return shortest_common(lengths[lengths > 2 * HANDOVER], 1)


def in_a_row(lengths: Floats) -> list[tuple[float, int]]:
    """Equal pauses that follow each other, as when a timer was changed for a part of the run."""
    are_alike = (abs(np.diff(lengths)) <= ALIKE * lengths[1:]) & (lengths[1:] > HANDOVER)
    rows = ((float(lengths[first]), int(end - first) + 1) for first, end in rows_of(are_alike))
    return [(pause, repeats) for pause, repeats in rows if repeats >= LEAST_IN_A_ROW]
