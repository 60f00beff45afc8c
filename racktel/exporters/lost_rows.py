"""Works out which samples of a remote-write request the store did not take, and why."""

import asyncio
import contextlib
import math
import re
import time
from collections.abc import Awaitable, Callable, Container
from typing import TypeAlias

from racktel.api import BoundedCache, RacktelError
from racktel.component.stats import Stats
from racktel.exporters.fault_search import Allowance, FaultSearch
from racktel.exporters.read_back import ReadBack
from racktel.formats.prometheus.history import Written
from racktel.formats.prometheus.refusals import Refusal, retention_in
from racktel.formats.prometheus.request import Request, Row
from racktel.net.http_client import Reply
from racktel.system.turns import take_turn

Why: TypeAlias = tuple[str, str]  # a reason and a message

UNCONFIRMED = "unconfirmed"
_MAY_BE_REPEATS = (
    "they were sent again after a restart or a failure, so the store may have them or lack them"
)
_DAY = 86400


class RefusedRows:
    """For a store that refuses. It delivers the rest of a request, and blames no repeat."""

    def __init__(
        self,
        post: Callable[[bytes], Awaitable[Refusal | None]],
        read_back: ReadBack | None,
        stats: Stats,
        seconds: float,
    ) -> None:
        self.allowance = Allowance()
        self.was_taken: BoundedCache[int, bool] = BoundedCache(100_000)  # each sender's last data
        self._post, self._read_back, self._stats, self._seconds = post, read_back, stats, seconds
        # What the store may or may not have. A sender that retries brings it as if it were new.
        self._in_doubt: BoundedCache[int, bool] = BoundedCache(100_000, patience=math.inf)

    def note_unanswered(self, request: Request) -> None:
        for run in filter(None, (*request.runs, *request.others)):
            first_ms = int(run.times_ns[0]) // 10**6 if len(run.times_ns) else 0
            self._in_doubt.put(_mark(run.sender, run.written, first_ms), True)

    async def find(
        self, request: Request, refusal: Refusal, repeated_frames: Container[int]
    ) -> dict[Row, Why]:
        rows = request.rows()
        await take_turn()
        doubted = {
            row
            for row in rows
            if row.frame in repeated_frames
            or self._in_doubt.get(_mark(row.sender, row.written, row.time_ms))
        }
        unknown, why_unknown = doubted, "the store is not asked what it has"
        # A second time, for a request that timed out and was stored only after the first.
        for _ in range(2):
            if not self._read_back or refusal.keeps_rest:
                break
            held = await self._read_back.look_up(rows, doubted)
            unknown, why_unknown = doubted & held.unknown, held.why_unknown
            if not held.stored:
                break
            rows = [row for row in rows if row not in held.stored]
            if not (rows and (new := await self._post(b"".join(row.encoded for row in rows)))):
                return {}
            refusal = new
        search = FaultSearch(
            self._post,
            lambda sender: bool(self.was_taken.get(sender)),
            self.allowance,
            self._seconds,
            unknown if refusal.is_mistimed else (),
        )
        await search.run(rows, refusal, had_more=bool(request.families))
        lost: dict[Row, Why] = {}
        for row, why in search.lost.items():
            if why.is_mistimed and row in unknown:
                lost[row] = UNCONFIRMED, f"{_MAY_BE_REPEATS} ({why_unknown}): {why.message}"
                self._in_doubt.put(_mark(row.sender, row.written, row.time_ms), True)
            else:
                lost[row] = "rejected", why.message
        if refusal.is_mistimed and any(reason == "rejected" for reason, _ in lost.values()):
            hint = "unless a sender's clock is wrong, widen the store's out-of-order window"
            self._stats.error("out_of_order", f"{refusal.message}; {hint}")
        if search.unchecked:
            what = f"some of {search.unchecked:,} more samples may have been refused"
            self._stats.error("uncounted", f"{what}: {refusal.message}")
        return lost


def _mark(sender: int, written: Written | None, time_ms: int) -> int:
    """Equal for the same samples of a frame, whichever request they come in."""
    return hash((sender, written.oldest, written.checksum) if written else (sender, time_ms))


class SilentlyDroppedRows:
    """VictoriaMetrics answers 204 to what it drops: all past its retention, which is a day at
    least, and all that is over two days ahead.
    """

    def __init__(
        self, endpoint: str, get: Callable[[str], Awaitable[Reply]], stats: Stats, seconds: float
    ) -> None:
        self._url = re.sub(r"(/prometheus)?/api/v1/write.*", "", endpoint) + "/metrics"
        self._get, self._stats, self._seconds = get, stats, seconds
        self._retention: float | None = None
        self._retention_due = 0.0

    async def find(self, request: Request, newest_ns: int) -> dict[Row, Why]:
        """All of a request is of one period, so any frame's `newest_ns` tells whether to look."""
        now = time.time()
        if -_DAY < newest_ns / 1e9 - now < 600:
            return {}
        if time.monotonic() >= self._retention_due:
            self._retention_due = time.monotonic() + 600
            self._retention = await self._ask_retention()
        earliest = (now - self._retention) * 1000 if self._retention else 0
        why = "VictoriaMetrics drops what is past its retention, or over two days ahead"
        latest = (now + 2 * _DAY) * 1000
        outside = (row for row in request.rows() if not earliest <= row.time_ms <= latest)
        return dict.fromkeys(outside, ("rejected", why))

    async def _ask_retention(self) -> float | None:
        with contextlib.suppress(RacktelError, TimeoutError):
            async with asyncio.timeout(self._seconds):
                if retention := retention_in((await self._get(self._url)).body):
                    return retention
        what = "data over a day old was written, and the store's retention is not known"
        self._stats.error("uncounted", f"{what}; set `sample_age_limit` to it")
        return None
