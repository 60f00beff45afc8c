"""OTLP requests made with plain protobuf, independently of racktel's encoder."""

from google.protobuf import json_format

from racktel.model.batch import Batch
from racktel.model.schema import request_class
from racktel.model.signal import Signal


def attributes(pairs):
    kinds = {str: "stringValue", bool: "boolValue", int: "intValue", float: "doubleValue"}
    return [{"key": k, "value": {kinds[type(v)]: v}} for k, v in (pairs or {}).items()]


def point(value, time=1, start=0, **labels):
    return {
        "asInt" if isinstance(value, int) else "asDouble": value,
        "timeUnixNano": time,
        "startTimeUnixNano": start,
        "attributes": attributes(labels),
    }


def gauge(name, *points, **fields):
    return {"name": name, "gauge": {"dataPoints": list(points)}, **fields}


def counter(name, *points, delta=False, **fields):
    body = {"dataPoints": list(points), "isMonotonic": True}
    return {"name": name, "sum": body | {"aggregationTemporality": 1 if delta else 2}, **fields}


def request(signal, items, resource=None, scope=None):
    word, field = {
        Signal.METRICS: ("Metrics", "metrics"),
        Signal.LOGS: ("Logs", "logRecords"),
        Signal.TRACES: ("Spans", "spans"),
    }[signal]
    entry = {
        "resource": {"attributes": attributes(resource)},
        f"scope{word}": [{"scope": scope or {}, field: list(items)}],
    }
    return json_format.ParseDict({f"resource{word}": [entry]}, request_class(signal)())


def metrics(*items, resource=None, scope=None):
    encoded = request(Signal.METRICS, items, resource, scope).SerializeToString()
    return Batch.decode(Signal.METRICS, encoded)


def logs(*texts, resource=None):
    records = [{"body": {"stringValue": text}} for text in texts]
    return Batch.decode(Signal.LOGS, request(Signal.LOGS, records, resource).SerializeToString())


def log_texts(batch):
    scopes = [scope for entry in batch.message().resource_logs for scope in entry.scope_logs]
    return [record.body.string_value for scope in scopes for record in scope.log_records]
