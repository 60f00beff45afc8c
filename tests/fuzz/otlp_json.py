"""OTLP/JSON is refused as bad data, or becomes a sound request. The first byte picks the signal."""

import json

from racktel.errors import BadData
from racktel.model.otlp_json import parse_json, to_json
from racktel.model.schema import request_class
from tests.fuzz.otlp_protobuf import SIGNALS, check_request, messages

_ODD = [None, True, -1, 2**64, 1e308, 1.5, "", "NaN", "1e999", "\ud800", "é", [], [[]], [None], {}]


def seeds():
    return [bytes([SIGNALS.index(signal)]) + to_json(message) for signal, message in messages()]


def mutate(data, rng):
    try:
        document = json.loads(data[1:])
    except (ValueError, RecursionError):
        return data
    return data[:1] + json.dumps(_mutated(document, rng)).encode()


def _mutated(node, rng):
    """Put a value of a wrong type, or an odd key, at some depth."""
    if isinstance(node, dict | list) and node and rng.random() < 0.92:
        key = rng.choice(list(node) if isinstance(node, dict) else range(len(node)))
        node[key] = _mutated(node[key], rng)
        return node
    if isinstance(node, dict) and rng.random() < 0.3:
        return node | {rng.choice(["\ud800", "[a.b]", "", "traceId"]): rng.choice(_ODD)}
    return rng.choice(_ODD)


def check(data):
    signal = SIGNALS[data[0] % 3 if data else 0]
    try:
        message = parse_json(data[1:], request_class(signal))
    except BadData as error:
        str(error).encode()  # it goes back to the sender
        return
    check_request(signal, message.SerializeToString())
