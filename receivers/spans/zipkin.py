"""The `zipkin` receiver."""

from functools import partial
from typing import ClassVar

from racktel.api import Context, IntakeSettings, Receiver, Signal, setting
from racktel.formats.spans.zipkin_v1 import v1_from_json, v1_from_thrift
from racktel.formats.spans.zipkin_v2 import v2_from_json, v2_from_protobuf

from .http import SpanListener

_V2 = {"": v2_from_json, "application/x-protobuf": v2_from_protobuf}
_V1 = {"": v1_from_json, "application/x-thrift": v1_from_thrift}


class ZipkinReceiverSettings(IntakeSettings):
    endpoint: str = setting("Address to listen on.", default="localhost:9411")
    parse_string_tags: bool = setting("Make numbers and booleans of such tags.", default=False)


class ZipkinReceiver(Receiver[ZipkinReceiverSettings]):
    """Takes Zipkin's spans: version 2 in JSON or protobuf, and version 1 in JSON or Thrift."""

    signals: ClassVar[frozenset[Signal]] = frozenset({Signal.TRACES})

    def __init__(self, settings: ZipkinReceiverSettings, context: Context) -> None:
        super().__init__(settings, context)
        parse_tags = settings.parse_string_tags
        formats = {
            path: {kind: partial(read, parse_tags=parse_tags) for kind, read in by_type.items()}
            for path, by_type in {"/api/v2/spans": _V2, "/api/v1/spans": _V1, "/": _V2}.items()
        }
        self.listener = SpanListener(settings, formats, self)

    async def start(self) -> None:
        await self.listener.start()

    async def stop(self) -> None:
        await self.listener.stop()
