"""Metrics with exemplars or exponential buckets, held so that their layout lasts."""

from collections.abc import Sequence
from functools import cached_property

from racktel.model import rests as rest_fields
from racktel.model.batch import Chunk, Encoded
from racktel.model.layout import Frame, PerLayout, Selection
from racktel.model.recognise import RECOGNISER
from racktel.system.turns import Steps, finish

_LENGTH_GROWTH = 6  # two bytes each for the lengths of a point, its metric's body and its metric
_joints = PerLayout(
    lambda layout: rest_fields.Joints(layout.template.blank[: layout.template.size])
)


class Varying(Encoded):
    """A steady frame and each of its points' rest. To other code it is an encoded scope."""

    steady: Frame

    def __init__(self, steady: Frame, rests: Sequence[bytes], data: bytes | None = None) -> None:
        self.steady = steady
        self.rests = rests
        self.items = steady.items
        self._frame = None
        if data is None:  # `size` may be a little too high, which spares encoding
            self.size = steady.size + sum(map(len, rests)) + _LENGTH_GROWTH * self.items
        else:
            self.data, self.size = data, len(data)

    @cached_property
    def data(self) -> bytes:  # type: ignore[override]
        layout = self.steady.layout
        return _joints(layout).put_back(bytes(layout.template.fill(self.steady.row)), self.rests)


def steadying(chunk: Chunk) -> Steps[Frame | Varying]:
    """Some metrics in the form whose layout is likeliest to be known already."""
    if isinstance(chunk, Frame | Varying):
        return chunk
    if chunk.is_framed or not rest_fields.can_take_out(chunk.data):
        return (yield from chunk.framing())
    if chunk.steadied is None:
        steady, rests = rest_fields.take_out(chunk.data)
        chunk.steadied = Varying((yield from RECOGNISER.decoding(steady)), rests, chunk.data)
    return chunk.steadied


def steadied(chunk: Chunk) -> Frame | Varying:
    return chunk if isinstance(chunk, Frame) else finish(steadying(chunk))


def steady_frame(chunk: Chunk) -> Frame:
    """For reading numbers, times and names. Passed on, it would lack exemplars and buckets."""
    found = steadied(chunk)
    return found if isinstance(found, Frame) else found.steady


def rests_of(chunk: Frame | Varying) -> Sequence[bytes]:
    """Each point's, or nothing if none has any."""
    return chunk.layout.rests if isinstance(chunk, Frame) else chunk.rests


def selected(chunk: Frame | Varying, selection: Selection) -> Frame | Varying:
    """`selection` is of the steady frame's layout."""
    if isinstance(chunk, Frame):
        return selection.apply(chunk)
    rests = chunk.rests
    return Varying(selection.apply(chunk.steady), [rests[i] for i in selection.chosen.tolist()])
