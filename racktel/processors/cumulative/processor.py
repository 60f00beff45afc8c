"""Its settings, and the bounds on what it remembers."""

import time
from collections import Counter
from typing import ClassVar

from racktel.api import (
    Batch,
    Context,
    Duration,
    Frame,
    PerLayout,
    Processor,
    Resource,
    Scope,
    Settings,
    Signal,
    sender_of,
    setting,
)
from racktel.system.turns import Chore, Steps

from .totals import DeltaSeries, RunningTotals

_SWEEP_SECONDS = 60
_WHY = {
    "stream_limit": "`max_streams` or `max_streams_per_sender` is reached",
    "out_of_order": "a delta is older than its total; do two processes send the same series?",
}


class DeltaToCumulativeSettings(Settings):
    max_stale: Duration = setting("Forget a series unseen for this long.", default=Duration(300))
    max_streams: int = setting("New series beyond this many are dropped.", default=1_000_000)
    max_streams_per_sender: int = setting(
        "The same for one host's job or service.", default=250_000
    )

    def check(self) -> None:
        if self.max_stale <= 0 or min(self.max_streams, self.max_streams_per_sender) < 0:
            raise ValueError("`max_stale` must be above 0, and the limits cannot be negative")


class DeltaToCumulativeProcessor(Processor[DeltaToCumulativeSettings]):
    """Adds up sums and histograms that come as deltas. Totals are kept in memory."""

    signals: ClassVar[frozenset[Signal]] = frozenset({Signal.METRICS})

    def __init__(self, settings: DeltaToCumulativeSettings, context: Context) -> None:
        super().__init__(settings, context)
        self._deltas = PerLayout(DeltaSeries)
        self._totals: dict[tuple[frozenset[object], Scope], RunningTotals] = {}
        self._streams = 0
        self._by_author: Counter[object] = Counter()
        self._swept_at, self._chore = time.monotonic(), Chore()

    def process(self, batch: Batch) -> Batch:
        now = time.monotonic()
        if now - self._swept_at >= min(self.settings.max_stale, _SWEEP_SECONDS):
            self._swept_at = now
            self._chore.begin(self._sweeping(now))
        return batch.with_parts(
            (resource, self._add(resource, frame, batch, now)) for resource, frame in batch.frames()
        )

    def _add(self, resource: Resource, frame: Frame, batch: Batch, now: float) -> Frame:
        deltas = self._deltas(frame.layout)
        if deltas.cumulative is None:
            return frame
        key = frozenset[object](resource.attributes.items()), frame.layout.scope
        totals = self._totals.get(key) or RunningTotals(resource.author)
        room = min(
            self.settings.max_streams - self._streams,
            self.settings.max_streams_per_sender - self._by_author[totals.author],
        )
        before = len(totals)
        result, dropped = totals.add(frame, deltas, room, now)
        if len(totals) > before:
            self._totals[key] = totals
            self._streams += len(totals) - before
            self._by_author[totals.author] += len(totals) - before
        for reason, count in dropped.items():
            if count:
                sender = sender_of(resource, batch.origin)
                self.stats.drop(reason, Signal.METRICS, count, _WHY[reason], sender=sender)
        return result

    def _sweeping(self, now: float) -> Steps[None]:
        for key, totals in list(self._totals.items()):
            before = len(totals)
            totals.forget_before(now - self.settings.max_stale)
            self._streams -= before - len(totals)
            self._by_author[totals.author] -= before - len(totals)
            if not totals:
                del self._totals[key]
            if not self._by_author[totals.author]:
                del self._by_author[totals.author]
            yield
