"""Polls one target: its timeout, its layouts, and its `up`, duration and error count."""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import Mapping
from typing import Protocol

from racktel.component.stats import Stats
from racktel.engine.polling.history import History
from racktel.engine.polling.readings import Arrangement, Poll, Readings
from racktel.errors import Absent, RacktelError, describe
from racktel.model.attributes import Value
from racktel.model.batch import Batch
from racktel.model.layout import Frame
from racktel.model.resource import HOST, INSTANCE, SERVICE, Resource, local_host_name
from racktel.model.series import Metric, Scope
from racktel.model.signal import Signal

_MOST_SERIES_ON_THE_LOOP = 50_000  # to match a changed layout's takes microseconds each
_LABELS = "receiver, target"
UP = Metric.gauge(
    "racktel.source.up", "", "1 if the last poll succeeded, else 0", labels=_LABELS, integer=True
)
DURATION = Metric.gauge("racktel.source.duration", "s", "Time the last poll took", labels=_LABELS)
INTERVAL = Metric.gauge("racktel.source.interval", "s", "How often it is polled", labels=_LABELS)
ERRORS = Metric.counter("racktel.source.errors", "{error}", "Polls that failed", labels=_LABELS)
PROBLEMS = Metric.counter(
    "racktel.source.problems",
    "{problem}",
    "Faults that cost only part of a poll",
    labels=f"{_LABELS}, reason",
)
HEALTH_METRICS = (UP, DURATION, INTERVAL, ERRORS, PROBLEMS)


class Target(Protocol):
    """One thing that a source polls. It fails, and times out, by itself."""

    @property
    def name(self) -> str:
        """Its `target` label, unique within the source. It must hold no secret."""

    @property
    def attributes(self) -> Mapping[str, Value]:
        """Resource attributes of its own, such as the host that a BMC belongs to."""

    async def collect(self, readings: Readings) -> None:
        """Raise Absent if it is not on this machine; any other error marks it as down."""


class Poller:
    def __init__(self, receiver: str, target: Target, stats: Stats, log: logging.Logger) -> None:
        self.target = target
        self.lock = asyncio.Lock()
        self.is_handing_on = False
        self.error = ""  # why the last poll failed
        self.keeps_failing = False  # twice in a row, or with no success before
        self._has_answered = False
        self.absent = ""  # or why there was nothing to poll
        self._receiver = receiver
        self._stats = stats
        self._log = log
        self._scope = Scope(f"racktel.{receiver.partition('/')[0]}")
        host = local_host_name()
        instance = "/".join(filter(None, (host, receiver, target.name)))
        self._resource = Resource.of({HOST: host, INSTANCE: instance, **target.attributes})
        if SERVICE in target.attributes:  # such as a scraped page, which is another party's
            self._resource = self._resource.standing_apart()
        self._history = History()
        self._arrangements: Mapping[tuple[Resource, int], Arrangement] = {}
        self._health_arrangements: Mapping[tuple[Resource, int], Arrangement] = {}
        self._failures = 0
        self._problems: Counter[str] = Counter()
        self._last_time_ns = 0
        self._began = 0.0  # its last poll, on the monotonic clock

    async def poll(self, time_ns: int, timeout: float, interval: float | None = None) -> Batch:
        async with self.lock:
            # Holding on to the old times would stamp all polls alike until the clock caught up.
            set_back = max(time_ns, time.time_ns()) < self._last_time_ns - 10**9
            time_ns = self._last_time_ns = time_ns if set_back else self._later(time_ns)
            self._began = time.monotonic()
            parts = await self._collect(time_ns, timeout)
            if not self.absent:
                parts += self._health(time_ns, time.monotonic() - self._began, interval)
            if sum(frame.items for _, frame in parts) > _MOST_SERIES_ON_THE_LOOP:
                ended = await asyncio.to_thread(self._history.advance, parts, time_ns, set_back)
            else:
                ended = self._history.advance(parts, time_ns, set_back)
            return Batch(Signal.METRICS, parts + ended)

    def was_missing_within(self, seconds: float) -> bool:
        """Whether it has never been there, and was looked for so lately."""
        if self._has_answered or not self.absent:
            return False
        return time.monotonic() - self._began < seconds

    def retire(self, time_ns: int) -> Batch:
        """Markers that end all its series, for a target that is no longer configured."""
        return Batch(Signal.METRICS, self._history.advance([], self._later(time_ns)))

    def _later(self, time_ns: int) -> int:
        """Stores keep milliseconds and want each series' times to rise."""
        return max(time_ns, self._last_time_ns + 10**6)

    async def _collect(self, time_ns: int, timeout: float) -> list[tuple[Resource, Frame]]:
        poll = Poll(self._scope, time_ns, self._problem, self._arrangements)
        error = absent = ""
        limit = asyncio.timeout(timeout)
        try:
            async with limit:
                await self.target.collect(poll.readings(self._resource))
        except Absent as reason:
            absent = str(reason) or "not on this machine"
        except asyncio.CancelledError:
            task = asyncio.current_task()
            if task is None or task.cancelling():
                raise
            error = "something that the poll waited for was cancelled"
        except Exception as failure:
            error = f"no answer within {timeout:g}s" if limit.expired() else describe(failure)
            if not isinstance(failure, RacktelError | OSError):
                self._log.debug("poll failed", exc_info=True)
        try:
            parts = poll.finish()  # what was read before a failure is still true, so it is kept
        except Exception as failure:
            parts, absent, error = [], "", error or f"unusable readings: {describe(failure)}"
            self._log.debug("poll failed", exc_info=True)
        if error:
            self._failures += 1
            self._stats.error("poll_failed", self._named(error))
        elif absent and absent != self.absent:
            self._log.info("skipped: %s", self._named(absent))
        elif self.error and not absent:
            self._log.info("%s", self._named("answers again"))
        self.keeps_failing = bool(error) and (bool(self.error) or not self._has_answered)
        self._has_answered |= not (error or absent)
        self.error, self.absent = error, absent
        self._arrangements = poll.arrangements
        return parts

    def _named(self, message: str) -> str:
        return f"{self.target.name}: {message}" if self.target.name else message

    def _problem(self, reason: str, detail: str) -> None:
        self._problems[reason] += 1
        self._stats.error(reason, self._named(detail))

    def _health(
        self, time_ns: int, seconds: float, interval: float | None
    ) -> list[tuple[Resource, Frame]]:
        poll = Poll(self._scope, time_ns, self._problem, self._health_arrangements)
        readings = poll.readings(self._resource)
        labels = {"receiver": self._receiver, "target": self.target.name}
        readings.add(UP, int(not self.error), **labels)
        readings.add(DURATION, seconds, **labels)
        readings.add(INTERVAL, interval, **labels)
        readings.add(ERRORS, self._failures, **labels)
        for reason, count in self._problems.items():
            readings.add(PROBLEMS, count, **labels, reason=reason)
        self._health_arrangements = poll.arrangements
        return poll.finish()
