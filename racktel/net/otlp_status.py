"""OTLP's replies, translated to and from the engine's outcomes in this one place."""

from typing import Any

from google.protobuf.message import DecodeError
from google.rpc import code_pb2, error_details_pb2, status_pb2

from racktel.component import Rejected
from racktel.errors import BadData, RateLimited, TooLarge, TryAgain
from racktel.model.schema import response_class
from racktel.model.signal import Signal

STATUS_TRAILER = "grpc-status-details-bin"

_REJECTED_FIELD = {
    Signal.METRICS: "rejected_data_points",
    Signal.LOGS: "rejected_log_records",
    Signal.TRACES: "rejected_spans",
}
# Beyond the specification, a refused login is retried too: an expired token is an outage.
_RETRY_HTTP = {429, 502, 503, 504, 401, 403, 407}
_RETRY_GRPC = {
    code_pb2.CANCELLED,
    code_pb2.DEADLINE_EXCEEDED,
    code_pb2.ABORTED,
    code_pb2.OUT_OF_RANGE,
    code_pb2.UNAVAILABLE,
    code_pb2.DATA_LOSS,
    code_pb2.UNAUTHENTICATED,
    code_pb2.PERMISSION_DENIED,
}


def response_for(signal: Signal, rejected: Rejected | None) -> Any:
    response = response_class(signal)()
    if rejected:
        setattr(response.partial_success, _REJECTED_FIELD[signal], rejected.items)
        response.partial_success.error_message = rejected.message
    return response


def rejected_in(signal: Signal, response: Any) -> Rejected | None:
    partial = response.partial_success
    items = getattr(partial, _REJECTED_FIELD[signal])
    return Rejected(items, partial.error_message[:500]) if items or partial.error_message else None


def status_for(error: BadData | TryAgain) -> tuple[int, Any]:
    """The HTTP status and the google.rpc.Status that tell a sender about the error."""
    status = status_pb2.Status(message=str(error).encode(errors="replace").decode())
    if isinstance(error, TryAgain):
        status.code = code_pb2.UNAVAILABLE
        if error.retry_after:
            hint = error_details_pb2.RetryInfo()
            hint.retry_delay.FromMilliseconds(round(error.retry_after * 1000))
            status.details.add().Pack(hint)
        return 503, status
    if isinstance(error, TooLarge):
        status.code = code_pb2.RESOURCE_EXHAUSTED
        return 413, status
    status.code = code_pb2.INVALID_ARGUMENT
    violation = error_details_pb2.BadRequest.FieldViolation(description=status.message)
    status.details.add().Pack(error_details_pb2.BadRequest(field_violations=[violation]))
    return 400, status


def http_error(code: int, body: bytes, retry_after: float) -> BadData | TryAgain:
    if 300 <= code < 400:  # it says nothing of the data, and a login page may be only for now
        return TryAgain(f"HTTP {code}: redirects are not followed; correct `endpoint`")
    try:
        text = status_pb2.Status.FromString(body).message
    except DecodeError:
        text = ""
    message = f"HTTP {code}: {(text or body.decode(errors='replace'))[:300].strip()}"
    message = message.removesuffix(": ")
    if code in _RETRY_HTTP:
        return (RateLimited if code == 429 else TryAgain)(message, retry_after)
    return TooLarge(message) if code == 413 else BadData(message)


def grpc_error(code: int, details: str, trailer: bytes) -> BadData | TryAgain:
    message = f"gRPC {code_pb2.Code.Name(code)}: {details[:300]}"
    hint = error_details_pb2.RetryInfo()
    try:
        hinted = any(d.Unpack(hint) for d in status_pb2.Status.FromString(trailer).details)
    except DecodeError:
        hinted = False
    if code in _RETRY_GRPC or (code == code_pb2.RESOURCE_EXHAUSTED and hinted):
        return TryAgain(message, hint.retry_delay.seconds + hint.retry_delay.nanos / 1e9)
    return TooLarge(message) if code == code_pb2.RESOURCE_EXHAUSTED else BadData(message)
