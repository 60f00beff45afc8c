"""Writes metrics as InfluxDB line protocol."""

import math
from collections.abc import Iterator

from racktel.model.attributes import as_text
from racktel.model.batch import Batch
from racktel.model.points import Distribution, points
from racktel.prometheus.labels import IDENTITY_LABELS

_BREAKS = {"\n": "\\n", "\r": "\\r", "\t": "\\t", ",": "\\,", " ": "\\ "}
_MEASUREMENT_ESCAPES = str.maketrans(_BREAKS)
_TAG_ESCAPES = str.maketrans(_BREAKS | {"=": "\\="})


def _tag(text: str) -> str:
    return text.rstrip("\\").translate(_TAG_ESCAPES)  # a last backslash would eat the separator


def lines(batch: Batch) -> Iterator[str]:
    """A line a point: the metric is the measurement, with the field `value`."""
    for point in points(batch):
        fields = {"value": point.value}
        if isinstance(point.value, Distribution):
            fields = {"count": point.value.observations, "sum": point.value.total}
        written = ",".join(
            f"{name}={value}i" if isinstance(value, int) else f"{name}={value}"
            for name, value in fields.items()
            if isinstance(value, int | float) and math.isfinite(value)
        )
        tags = {label: point.resource.get(key) for key, label in IDENTITY_LABELS.items()}
        pairs = sorted((_tag(k), _tag(as_text(v))) for k, v in (tags | point.attributes).items())
        if written:
            name = point.metric.name.rstrip("\\").translate(_MEASUREMENT_ESCAPES)
            key = ",".join([name, *(f"{k}={v}" for k, v in pairs if k and v)])
            yield f"{key} {written} {point.time_ns}\n"
