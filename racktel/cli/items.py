"""A batch's points, records or spans as lines for people."""

from collections.abc import Iterator, Mapping
from typing import Any

from racktel.logs import records
from racktel.logs.severity import NAMES
from racktel.logs.showing import escaped
from racktel.model import schema
from racktel.model.attributes import Value, as_text, value_of
from racktel.model.batch import Batch
from racktel.model.signal import Signal


def item_lines(batch: Batch) -> Iterator[tuple[str, str]]:
    """For each item, its resource's line and its own."""
    describe = {Signal.METRICS: _points, Signal.LOGS: _records, Signal.TRACES: _spans}
    for part in batch.parts:
        heading = escaped(_labels(part[0].attributes))
        for line in describe[batch.signal](batch.with_parts([part])):
            yield heading, escaped(f"  {line}")


def under_headings(lines: Iterator[tuple[str, str]]) -> Iterator[str]:
    last = None
    for heading, line in lines:
        if heading != last:
            yield f"{heading}\n"
        last = heading
        yield f"{line}\n"


def _labels(attributes: Mapping[str, Value]) -> str:
    return " ".join(f"{key}={as_text(value)}" for key, value in attributes.items())


def _own_labels(item: Any) -> str:
    return _labels({pair.key: value_of(pair.value) for pair in item.attributes})


def _points(batch: Batch) -> Iterator[str]:
    from racktel.model.points import Distribution, points

    for point in points(batch):
        if point.value is None:  # its series has ended
            continue
        shown = str(point.value)
        if isinstance(point.value, float):  # byte counts come as doubles too: keep every digit
            whole = point.value.is_integer() and abs(point.value) <= 2**64
            shown = f"{point.value:.0f}" if whole else f"{point.value:.10g}"
        elif isinstance(point.value, Distribution):
            shown = f"{point.value.observations} samples"
        metric = point.metric
        yield f"{metric.name:<52} {shown:>18} {metric.unit:<4} {_labels(point.attributes)}"


def _scope(batch: Batch) -> Any:
    return schema.scope_class(batch.signal).FromString(bytes(batch.parts[0][1].encode()))


def _records(batch: Batch) -> Iterator[str]:
    for record in _scope(batch).log_records:
        severity = NAMES[records.severity_of(record)]
        yield f"{severity:<6} {records.text_of(record)}  {_own_labels(record)}".rstrip()


def _spans(batch: Batch) -> Iterator[str]:
    for span in _scope(batch).spans:
        seconds = (span.end_time_unix_nano - span.start_time_unix_nano) / 1e9
        yield f"{span.name}  {seconds:.6g}s  trace={span.trace_id.hex()} {_own_labels(span)}"
