"""Looking into one scope of a batch."""

from opentelemetry.proto.common.v1.common_pb2 import InstrumentationScope

from racktel.model import wire
from racktel.model.batch import Chunk
from racktel.model.layout import Frame


def frame_of(chunk: Chunk) -> Frame:
    return chunk if isinstance(chunk, Frame) else chunk.frame()


def scope_name(chunk: Chunk) -> str:
    """The name of a scope of metrics, without decoding its points."""
    if isinstance(chunk, Frame):
        return chunk.layout.scope.name
    try:
        for key, start, end in wire.fields(chunk.data):
            if key == wire.tag(1):
                return InstrumentationScope.FromString(chunk.data[start:end]).name
    except wire.Irregular:
        return chunk.frame().layout.scope.name
    return ""
