"""Asks a Prometheus which samples of a refused request it has already.

It refuses a repeat in the same words as a sample that is out of order, and names neither.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable, Collection, Iterator
from dataclasses import dataclass, field
from itertools import islice

from racktel.api import RacktelError, TryAgain, describe
from racktel.exporters.http_push import failure
from racktel.formats.prometheus.read_format import (
    EncodedPairs,
    TimeSeries,
    encode_query,
    name_and_value,
    read_reply,
)
from racktel.formats.prometheus.request import Row
from racktel.net.http_client import Reply
from racktel.system.turns import ShortSteps

_NAME = b"__name__"
_ROWS_AT_ONCE, _QUERIES_AT_ONCE = 10_000, 1000
_MOST_PROBES, _MOST_SHAPES = 100, 8
_TRIES = 3  # deliveries that may fail for want of an answer, before they go on without one
_REST_SECONDS = 60
_AHEAD_MS = 600_000


@dataclass
class StoredRows:
    """Rows in neither set are known not to be in the store."""

    stored: set[Row] = field(default_factory=set)
    unknown: set[Row] = field(default_factory=set)
    why_unknown: str = "the store cannot show whether it has these deltas or histograms"


@dataclass
class _Question:
    """About the rows of one sender."""

    rows: list[Row] = field(default_factory=list)
    series: dict[EncodedPairs, list[Row]] = field(default_factory=dict)
    span_ms: tuple[int, int] = (0, 0)

    async def query(self, pace: ShortSteps) -> bytes:
        known: dict[bytes, EncodedPairs] = {}
        for row in self.rows:
            await pace.turn()
            if row.series not in known:
                known[row.series] = TimeSeries.of(row.encoded).labels()
            self.series.setdefault(known[row.series], []).append(row)
        common = frozenset.intersection(*self.series)
        wanted = _exactly(common)
        names = (label for label in frozenset().union(*self.series) if _NAME in label)
        wanted[_NAME] = [value for name, value in map(name_and_value, names) if name == _NAME]
        times = [row.time_ms for row in self.rows]
        if self.rows[0].point is None:  # any later `target_info` does as well
            times.append(time.time_ns() // 10**6 + _AHEAD_MS)
        self.span_ms = min(times), max(times)
        return encode_query(wanted, *self.span_ms)

    async def probes(
        self, answer: Collection[EncodedPairs], pace: ShortSteps
    ) -> dict[bytes, bytes]:
        """For each label that a stored series has beyond one of ours, a query for ours without it.

        Only a name that all stored series have can be external, but some may have it themselves.
        """
        name_of = {}
        for label in frozenset().union(*answer, *self.series):
            await pace.turn()
            name_of[label] = name_and_value(label)[0]
        everywhere = frozenset.intersection(*(frozenset(map(name_of.get, one)) for one in answer))
        shapes = {everywhere.difference(map(name_of.get, own)) for own in self.series}
        probes = {}
        for lacking in islice(filter(None, shapes), _MOST_SHAPES):
            for labels in answer:
                await pace.turn()
                beyond = {label for label in labels if name_of[label] in lacking}
                if (own := labels - beyond) in self.series:
                    for label in beyond:
                        wanted = _exactly(own) | {name_of[label]: [b""]}
                        probes[label] = encode_query(wanted, *self.span_ms)
                    break
        return probes


class ReadBack:
    def __init__(self, post: Callable[[bytes], Awaitable[Reply]], seconds: float) -> None:
        self._post = post
        self._seconds = seconds
        self._unanswered = 0
        self._rest_until, self._why = 0.0, ""

    async def look_up(self, rows: list[Row], doubted: Collection[Row]) -> StoredRows:
        """If some are `doubted` to be new, it raises TryAgain for an answer worth waiting for."""
        found = StoredRows(unknown=set(rows))
        if not doubted and time.monotonic() < self._rest_until:
            found.why_unknown = self._why
            return found
        try:
            for questions in _questions(rows):
                async with asyncio.timeout(self._seconds):
                    await self._ask(questions, doubted, found)
        except (RacktelError, TimeoutError, ValueError, LookupError) as error:
            found.why_unknown = self._why = (
                f"remote read failed: {describe(error)[:80].strip(': ')}"
            )
            if isinstance(error, TryAgain | TimeoutError):
                self._unanswered += 1
                if self._unanswered <= _TRIES:
                    if doubted:
                        raise TryAgain(self._why) from None
                    return found
            self._rest_until = time.monotonic() + _REST_SECONDS
        else:
            self._unanswered, self._rest_until = 0, 0.0
        return found

    async def _ask(
        self, questions: list[_Question], doubted: Collection[Row], found: StoredRows
    ) -> None:
        pace = ShortSteps()
        answers: list[dict[EncodedPairs, TimeSeries]] = [{} for _ in questions]
        for number, series in await self._read([await one.query(pace) for one in questions]):
            await pace.turn()
            answers[number][series.labels()] = series
        external = await self._external_labels(questions, answers, pace)
        for question, answer in zip(questions, answers, strict=True):
            for labels, rows in question.series.items():
                if external:
                    own = {name_and_value(label)[0] for label in labels}
                    labels = labels.union(external[name] for name in external.keys() - own)
                values: dict[int, bytes] = {}
                for sample in answer[labels].samples() if labels in answer else ():
                    await pace.turn()
                    values[sample.time_ms] = sample.bits
                for row in rows:
                    await pace.turn()
                    _judge(row, values, row in doubted, found)

    async def _external_labels(
        self,
        questions: list[_Question],
        answers: list[dict[EncodedPairs, TimeSeries]],
        pace: ShortSteps,
    ) -> dict[bytes, bytes]:
        """Prometheus adds its own to each series, even to one that was chosen for lacking them."""
        probes: dict[bytes, bytes] = {}
        for question, answer in zip(questions, answers, strict=True):
            if len(probes) < _MOST_PROBES and not answer.keys() <= question.series.keys():
                probes = await question.probes(answer, pace) | probes
        names, external = [name_and_value(label)[0] for label in probes], {}
        for number, series in await self._read([*probes.values()]) if probes else ():
            for label in series.labels():
                if name_and_value(label)[0] == names[number]:
                    external[names[number]] = label
        return external

    async def _read(self, queries: list[bytes]) -> Iterator[tuple[int, TimeSeries]]:
        reply = await self._post(b"".join(queries))
        if reply.status in (401, 403):  # a login for writing only, which no retry will change
            raise ValueError(f"HTTP {reply.status}")
        if reply.status != 200:
            raise failure(reply)
        return read_reply(reply.body, len(queries))


def _exactly(labels: EncodedPairs) -> dict[bytes, list[bytes]]:
    return {name: [value] for name, value in map(name_and_value, labels)}


def _judge(row: Row, values: dict[int, bytes], is_doubted: bool, found: StoredRows) -> None:
    """A running total starts again after a crash, so only its time shows that it is a repeat."""
    own = next(TimeSeries.of(row.encoded).samples())
    if row.point is None:
        is_stored = max(values, default=-1) >= row.time_ms
    elif row.is_total and is_doubted:
        is_stored = row.time_ms in values
    else:
        is_stored = values.get(row.time_ms) == own.bits
    if is_stored:
        found.stored.add(row)
    # A late delta's total has no fixed time, and Prometheus 2.42 reads out no native histograms.
    if is_stored or not (row.is_total or (own.is_histogram and not values)):
        found.unknown.discard(row)


def _questions(rows: list[Row]) -> Iterator[list[_Question]]:
    """Those for each request."""
    questions: dict[tuple[int, bool], _Question] = {}
    for row in rows:
        if (key := (row.sender, row.point is None)) not in questions:
            questions[key] = _Question()
        questions[key].rows.append(row)
    some, count = [], 0
    for question in questions.values():
        some.append(question)
        count += len(question.rows)
        if count >= _ROWS_AT_ONCE or len(some) >= _QUERIES_AT_ONCE:
            yield some
            some, count = [], 0
    if some:
        yield some
