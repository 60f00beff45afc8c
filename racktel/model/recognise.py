"""Recognises ScopeMetrics messages that differ from an earlier one only in times and values."""

from __future__ import annotations

import sys
import threading
import time
import zlib
from importlib import import_module
from typing import TYPE_CHECKING

from racktel.caching import BoundedCache
from racktel.model import rests, schema
from racktel.model.signal import Signal
from racktel.model.wire import Irregular
from racktel.system.turns import Steps, finish

if TYPE_CHECKING:  # these load NumPy, so they wait for the first layout
    from racktel.model.layout import Frame, Layout
    from racktel.model.shapes import Known, Shape
    from racktel.model.template import Indices

_SHAPES_PER_LENGTH = 16
_BYTES_PER_SERIES = 500  # a series' objects, and what exporters compile from it
_LEARNING_SHARE = 0.05  # of one core, for layouts that no component has asked for
_LEARNING_BURST_SECONDS = 0.1
MOST_POINTS_UNASKED = 100_000  # the share of a core is enforced only afterwards
_MOST_POINTS_AT_ONCE = 10_000  # where learning cannot pause
# Validating fewer points takes under 0.1% of a core, which is not worth NumPy's 12 MB.
_BUSY_POINTS, _BUSY_SECONDS = 25_000, 10


class _Lesson:
    """Learning that anyone may advance. Its outcome is for the one who began it."""

    def __init__(self, steps: Steps[Frame]) -> None:
        self._steps = steps
        self._outcome: Frame | Exception | None = None

    def advance(self) -> bool:
        """Returns whether more is left."""
        if self._outcome is None:
            try:
                next(self._steps)
            except StopIteration as end:
                self._outcome = end.value
            except Exception as error:
                self._outcome = error
        return self._outcome is None

    def result(self) -> Frame:
        assert self._outcome is not None
        if isinstance(self._outcome, Exception):
            raise self._outcome
        return self._outcome


class Recogniser:
    """A bounded memory of layouts, by their encoded form. Use it from one thread."""

    def __init__(self, capacity_bytes: int = 384 * 2**20) -> None:
        self.cache: BoundedCache[Known, Known] = BoundedCache(capacity_bytes, self._forget)
        self._shapes: dict[int, list[Shape]] = {}
        self._sightings: BoundedCache[tuple[int, int], int] = BoundedCache(16384)
        self._lessons: dict[tuple[int, int], _Lesson] = {}  # those in progress
        self._budget = _LEARNING_BURST_SECONDS
        self._budget_at = time.monotonic()
        self._recent_points, self._recent_since = 0, self._budget_at

    def recognise(self, encoded: bytes) -> Frame | None:
        """The frame of a known message. Such a message is valid, as only its holes are new."""
        shapes = self._shapes.get(len(encoded), [])
        for place, shape in enumerate(shapes):
            if found := shape.find(encoded):
                if place:
                    shapes.insert(0, shapes.pop(place))
                known, frame = found
                # A message that comes back from a queue is no sign that its layout recurs.
                if known.first_checksum is None or known.first_checksum != zlib.crc32(encoded):
                    known.first_checksum = None
                    self.cache.get(known)
                return frame
        return None

    def notice(self, encoded: bytes, items: int) -> Frame | None:
        """Note a valid message that was not recognised, and learn it if it seems to repeat."""
        if items <= _MOST_POINTS_AT_ONCE and self.seems_to_repeat(encoded, items):
            return finish(self.learning_unasked(encoded))
        return None

    def seems_to_repeat(self, encoded: bytes, items: int) -> bool:
        """Note a valid message that was not recognised. Is it time to learn it?"""
        if "numpy" not in sys.modules and not self._is_busy(items):
            return False
        key = len(encoded), items
        misses = self._sightings.put(key, (self._sightings.get(key) or 0) + 1)
        # At the 2nd, 4th, 8th... miss, so series that never repeat cost next to nothing.
        if misses < 2 or misses & (misses - 1) or items > MOST_POINTS_UNASKED:
            return False
        if rests.can_take_out(encoded):
            return False  # the next will differ all the same
        now = time.monotonic()
        earned = (now - self._budget_at) * _LEARNING_SHARE
        self._budget = min(self._budget + earned, _LEARNING_BURST_SECONDS)
        self._budget_at = now
        if self._budget <= 0:
            self._sightings.put(key, misses - 1)
        return self._budget > 0

    def learning_unasked(self, encoded: bytes) -> Steps[Frame]:
        import_module("racktel.model.learn")  # loading NumPy is not part of the price
        began = time.monotonic()
        frame = yield from self._learning(encoded)
        self._budget -= time.monotonic() - began
        return frame

    def decode(self, encoded: bytes) -> Frame:
        """The frame of any valid message."""
        return self.recognise(encoded) or finish(self._learning(encoded))

    def decoding(self, encoded: bytes) -> Steps[Frame]:
        return self.recognise(encoded) or (yield from self._learning(encoded))

    def _is_busy(self, items: int) -> bool:
        if (now := time.monotonic()) - self._recent_since > _BUSY_SECONDS:
            self._recent_points, self._recent_since = 0, now
        self._recent_points += items
        return self._recent_points > _BUSY_POINTS

    def _learning(self, encoded: bytes) -> Steps[Frame]:
        """After a start, many hosts bring the same layout at once. They take one's steps for it."""
        key = len(encoded), threading.get_ident()  # a generator cannot run in two threads
        if (begun := self._lessons.get(key)) is not None:
            while begun.advance():
                yield
            if known := self.recognise(encoded):
                return known
        lesson = _Lesson(self._learning_alone(encoded))
        self._lessons.setdefault(key, lesson)
        try:
            while lesson.advance():
                yield
        finally:
            if self._lessons.get(key) is lesson:
                del self._lessons[key]
        return lesson.result()

    def _learning_alone(self, encoded: bytes) -> Steps[Frame]:
        from racktel.model.layout import Frame
        from racktel.model.learn import learning
        from racktel.model.template import take_apart

        try:
            layout, offsets = yield from learning(encoded)
        except Irregular:
            message = schema.scope_class(Signal.METRICS).FromString(encoded)
            message.DiscardUnknownFields()
            regular = message.SerializeToString()
            return self.recognise(regular) or (yield from self._learning_alone(regular))
        if known := self.recognise(encoded):  # another request learnt it during a pause
            return known
        blank, row = take_apart(encoded, offsets)
        if layout.can_recur:
            self._remember(bytes(blank), encoded, offsets, layout)
        return Frame(layout, row, encoded)

    def _remember(self, blank: bytes, encoded: bytes, offsets: Indices, layout: Layout) -> None:
        from racktel.model.shapes import Shape

        shapes = self._shapes.setdefault(len(encoded), [])
        wanted = offsets.tobytes()
        shape = next((s for s in shapes if s.offsets.tobytes() == wanted), None)
        if shape is None:
            shape = Shape(len(encoded), offsets)
            shapes.insert(0, shape)
            del shapes[_SHAPES_PER_LENGTH:]
        known = shape.add(blank, layout, encoded)
        self.cache.put(known, known, 2000 + 2 * len(blank) + _BYTES_PER_SERIES * layout.count)

    def _forget(self, known: Known) -> None:
        shape = known.shape
        if shape.members.get(known.checksum) is known:
            del shape.members[known.checksum]
        shapes = self._shapes.get(shape.length, [])
        if not shape.members and shape in shapes:
            shapes.remove(shape)
            if not shapes:
                del self._shapes[shape.length]


# One for the process: a layout learnt by a receiver also serves what comes back from a queue.
RECOGNISER = Recogniser()
