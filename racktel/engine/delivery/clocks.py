"""Judges the times of the metrics that senders push, while the sender can still be told."""

import time
from collections.abc import Sequence
from typing import NamedTuple

from racktel.caching import BoundedCache
from racktel.component import Rejected
from racktel.component.senders import sender_of
from racktel.component.stats import Stats
from racktel.engine.delivery.losses import Itemised, Loss
from racktel.model import schema
from racktel.model.batch import Batch, Chunk, Encoded, Part, frame_of
from racktel.model.signal import Signal

DEFAULT_MAX_AHEAD = 600.0  # Prometheus 3 and Mimir take no more either
_SET_CLOCK_NS = 1_735_689_600 * 10**9  # 2025. A board with no battery starts earlier than this
_FAR_BEHIND_NS = 3600 * 10**9
_WRONG_UNIT_NS = 10**17  # 1973. Today's microseconds, read as nanoseconds, are earlier
_WATCH_SECONDS = 10


class _Lag(NamedTuple):
    since: float  # monotonic
    time_ns: int  # of the sender's data then
    is_steady: bool = False


class Clocks:
    """No queue can explain a time ahead of ours, so such points are refused.

    Old points are always taken, since they may be a backlog. A backlog catches up, though, and a
    wrong clock does not: a sender that stays behind is warned.
    """

    def __init__(self, max_ahead: float = DEFAULT_MAX_AHEAD) -> None:
        self.max_ahead = max_ahead
        self._lags: BoundedCache[str, _Lag] = BoundedCache(20_000)

    def judge(self, batch: Batch, stats: Stats) -> tuple[Batch, Rejected | None]:
        """What may go on, and what to tell the sender. The caller counts the losses."""
        now = time.time_ns()
        if batch.signal is not Signal.METRICS or not self.max_ahead or now < _SET_CLOCK_NS:
            return batch, None
        limit = now + round(self.max_ahead * 1e9)
        kept: list[Part] = []
        losses: list[Loss] = []
        warning = ""
        for part in batch.parts:
            resource, chunk = part
            newest = _newest_time(chunk)
            if newest > limit:
                rest = _up_to(chunk, limit)
                lost = chunk.items - (rest.items if rest else 0)
                sender = sender_of(resource, batch.origin)
                message = (
                    f"the times of {sender} are up to {_span(newest - now)} ahead of the "
                    f"collector's clock, which allows {_span(limit - now)}; check both clocks"
                )
                losses.append(Loss(part, "clock_ahead", lost, message))
                kept += [(resource, rest)] if rest else []
                continue
            kept.append(part)
            if 0 < newest < now - _FAR_BEHIND_NS and not warning:
                sender = sender_of(resource, batch.origin)
                if self._stays_behind(sender, newest):
                    behind = f"the times of {sender} stay {_span(now - newest)} behind"
                    warning = f"{behind}; check its clock, and that they are in nanoseconds"
                    stats.error("clock_behind", warning)
        if losses:
            return batch.with_parts(kept), Itemised.of(losses)
        return batch, Rejected(0, warning) if warning else None

    def _stays_behind(self, sender: str, time_ns: int) -> bool:
        now, lag = time.monotonic(), self._lags.get(sender)
        if lag is None:
            lag = self._lags.put(sender, _Lag(now, time_ns))
        elif now - lag.since >= _WATCH_SECONDS:
            pace = (time_ns - lag.time_ns) / 1e9 / (now - lag.since)
            least = 0 if time_ns < _WRONG_UNIT_NS else 0.8
            lag = self._lags.put(sender, _Lag(now, time_ns, least < pace < 1.25))
        return lag.is_steady


def _newest_time(chunk: Chunk) -> int:
    """0 if no point has a time."""
    if isinstance(chunk, Encoded) and chunk.steady:
        chunk = chunk.steady
    if isinstance(chunk, Encoded):
        known = chunk.newest_time
        return schema.newest_of(schema.survey_points(chunk.data)[1]) if known is None else known
    times = chunk.times
    return int(times[times.argmax()])  # far quicker than `max` for a short array


def _up_to(chunk: Chunk, limit: int) -> "Chunk | None":
    if isinstance(chunk, Encoded) and sum(at > limit for at in _times_in(chunk)) == chunk.items:
        return None  # the usual case, which needs no layout
    from racktel.model.subsets import subset  # it loads NumPy

    frame = frame_of(chunk)
    keep = frame.times <= limit
    return subset(frame, keep) if keep.any() else None


def _span(nanoseconds: int) -> str:
    seconds = nanoseconds / 1e9
    for size, unit in (86400, "days"), (3600, "hours"), (60, "minutes"):
        if seconds >= 2 * size:
            return f"{seconds / size:,.0f} {unit}"
    return f"{seconds:.0f} seconds"


def _times_in(chunk: Encoded) -> Sequence[int]:
    return memoryview(schema.survey_points(chunk.data)[1]).cast("Q")
