"""Jaeger's gRPC service, on the server that OTLP has."""

from collections.abc import Iterable

from racktel.api import Batch, Signal
from racktel.component.budget import Claim
from racktel.formats.spans.jaeger import from_post_spans

from ..otlp.grpc import OtlpGrpcServer
from .http import translated


class JaegerGrpcServer(OtlpGrpcServer):
    def _methods(self) -> Iterable[tuple[str, str, Signal]]:
        return [("jaeger.api_v2.CollectorService", "PostSpans", Signal.TRACES)]

    async def _decoded(
        self, signal: Signal, request: bytes, origin: dict[str, str], claim: Claim
    ) -> Batch:
        return await translated(from_post_spans, request, origin, claim)
