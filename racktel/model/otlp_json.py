"""OTLP/JSON: protobuf's JSON mapping, but with hexadecimal ids and numeric enums."""

import base64
import json
from collections.abc import Callable
from typing import Any

from google.protobuf import json_format
from google.protobuf.message import Message

from racktel.errors import BadData

_ID_BYTES = {"traceId": 16, "spanId": 8, "parentSpanId": 8}
_ID_BYTES |= {"trace_id": 16, "span_id": 8, "parent_span_id": 8}


def parse_json(text: bytes, message_class: Any) -> Any:
    """A message of that class. Unknown keys are skipped. Raises BadData."""
    try:
        document = json.loads(text)
        if not isinstance(document, dict):
            raise BadData("invalid OTLP/JSON: the top level must be an object")
        _convert_ids(document, _hex_to_base64)
        return json_format.ParseDict(document, message_class(), ignore_unknown_fields=True)
    except RecursionError:
        raise BadData("invalid OTLP/JSON: nested too deeply") from None
    except (ValueError, TypeError, OverflowError, json_format.ParseError) as error:
        # The text quotes the sender's, and a lone surrogate cannot go into the reply.
        why = str(error)[-300:].encode(errors="backslashreplace").decode()
        raise BadData(f"invalid OTLP/JSON: {why}") from None
    except SystemError:  # protobuf, on a lone surrogate in a key or an enum's name
        raise BadData("invalid OTLP/JSON: a name is not valid Unicode") from None


def to_json(message: Message) -> bytes:
    document = json_format.MessageToDict(message, use_integers_for_enums=True)
    _convert_ids(document, lambda _, value: base64.b64decode(value).hex())
    return json.dumps(document, separators=(",", ":"), ensure_ascii=False).encode()


def _hex_to_base64(key: str, value: str) -> str:
    try:
        raw = bytes.fromhex(value)
    except ValueError:
        raw = None
    if raw is None or len(raw) not in (0, _ID_BYTES[key]):
        raise BadData(f"invalid OTLP/JSON: {key} must be {2 * _ID_BYTES[key]} hexadecimal digits")
    return base64.urlsafe_b64encode(raw).decode()


def _convert_ids(node: object, convert: Callable[[str, str], str]) -> None:
    if isinstance(node, list):
        for child in node:
            _convert_ids(child, convert)
    elif isinstance(node, dict):
        for key, child in node.items():
            if key in _ID_BYTES and isinstance(child, str):
                node[key] = convert(key, child)
            elif key != "attributes":
                _convert_ids(child, convert)
