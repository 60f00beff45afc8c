"""The `redaction` processor."""

import hashlib
import hmac
from typing import Any, Literal

from opentelemetry.proto.metrics.v1 import metrics_pb2

from racktel.api import (
    Batch,
    BoundedCache,
    Context,
    Frame,
    Layout,
    PerLayout,
    Processor,
    Resource,
    Secret,
    Series,
    Settings,
    Signal,
    frame_of,
    setting,
)
from racktel.model.attributes import Attributes, Value, ValueMap, as_text, encode_value, value_of
from racktel.model.batch import Chunk
from racktel.model.patterns import pattern
from racktel.model.series import Kind
from racktel.processors.scopes import Records, edit_pairs

MASK = "****"
_HASHES = {"md5": "md5", "sha1": "sha1", "sha3": "sha3_256"}
_POINTS: dict[Kind, Any] = {
    Kind.GAUGE: metrics_pb2.NumberDataPoint,
    Kind.SUM: metrics_pb2.NumberDataPoint,
    Kind.HISTOGRAM: metrics_pb2.HistogramDataPoint,
    Kind.EXPONENTIAL_HISTOGRAM: metrics_pb2.ExponentialHistogramDataPoint,
}


class RedactionSettings(Settings):
    allow_all_keys: bool = setting("Keep attributes that are not in `allowed_keys`.", default=False)
    allowed_keys: list[str] = setting("Attributes to keep; all others are removed.", default=[])
    ignored_keys: list[str] = setting("Attributes that always pass unchanged.", default=[])
    ignored_key_patterns: list[str] = setting("The same, as regular expressions.", default=[])
    blocked_key_patterns: list[str] = setting("Keys whose whole value is masked.", default=[])
    blocked_values: list[str] = setting("Text that matches is masked.", default=[])
    allowed_values: list[str] = setting("A value that matches is not masked.", default=[])
    redact_all_types: bool = setting("Also match numbers, as text.", default=False)
    hash_function: Literal["md5", "sha1", "sha3", "hmac-sha256", "hmac-sha512"] | None = setting(
        "Mask with this hash, so that values stay apart.", default=None
    )
    hmac_key: Secret = setting("The key of the `hmac-` functions.", default=Secret())
    summary: Literal["silent", "info", "debug"] = setting(
        "Add attributes that count what was changed; `debug` also names the keys.", default="silent"
    )

    def check(self) -> None:
        patterns = self.ignored_key_patterns + self.blocked_key_patterns
        for text in patterns + self.blocked_values + self.allowed_values:
            pattern(text)
        if (self.hash_function or "").startswith("hmac") != bool(self.hmac_key):
            raise ValueError("`hmac_key` and an `hmac-` hash function go together")


class RedactionProcessor(Processor[RedactionSettings]):
    """Removes attributes that are not allowed, and masks secrets in the rest and in log bodies."""

    def __init__(self, settings: RedactionSettings, context: Context) -> None:
        super().__init__(settings, context)
        self._resources: BoundedCache[Resource, Resource] = BoundedCache(64 * 2**20)
        self._verdicts: BoundedCache[str, str] = BoundedCache(2**20)
        self._layouts = PerLayout(self._layout)

    def process(self, batch: Batch) -> Batch:
        return batch.with_parts(
            (self._resource(resource), self._chunk(batch.signal, chunk))
            for resource, chunk in batch.parts
        )

    def _resource(self, resource: Resource) -> Resource:
        if known := self._resources.get(resource):
            return known
        clean = resource.with_attributes(dict(self._pairs(tuple(resource.attributes.items()))))
        return self._resources.put(resource, clean, 1000 + 8 * len(resource.fields))

    def _chunk(self, signal: Signal, chunk: Chunk) -> Chunk:
        if signal is Signal.METRICS:
            # Always encoded afresh: the bytes that came may hold what the layout does not show.
            frame = frame_of(chunk)
            return Frame(self._layouts(frame.layout) or frame.layout, frame.row)
        records = Records(signal, chunk)
        edit_pairs(records.message.scope.attributes, self._redact)
        for one in records.items:
            edit_pairs(one.attributes, self._redact)
            if signal is Signal.TRACES:
                self._span(one)
            elif one.HasField("body"):
                one.body.ParseFromString(encode_value(self._value(value_of(one.body))))
        return records.encode()

    def _span(self, span: Any) -> None:
        span.name = self._text(span.name)
        if span.status.message:
            span.status.message = self._text(span.status.message)
        for event in span.events:
            event.name = self._text(event.name)
        for inner in (*span.events, *span.links):
            edit_pairs(inner.attributes, self._redact)

    def _layout(self, layout: Layout) -> Layout | None:
        scope = layout.scope._replace(attributes=self._pairs(layout.scope.attributes))
        series = tuple(map(self._series, layout.series))
        return None if (scope, series) == (layout.scope, layout.series) else Layout(scope, series)

    def _series(self, series: Series) -> Series:
        rest = series.rest
        if rest and series.metric.kind in _POINTS:
            point = _POINTS[series.metric.kind].FromString(rest)
            for exemplar in point.exemplars:
                edit_pairs(exemplar.filtered_attributes, self._redact)
            rest = point.SerializeToString()
        return series._replace(attributes=self._pairs(series.attributes), rest=rest)

    def _pairs(self, pairs: Attributes) -> Attributes:
        attributes = dict(pairs)
        self._redact(attributes)
        return tuple(attributes.items())

    def _redact(self, attributes: dict[str, Value]) -> None:
        changed: dict[str, list[str]] = {"redacted": [], "masked": []}
        for key, value in list(attributes.items()):
            verdict = self._verdict(key)
            if verdict == "ignore":
                continue
            if not self.settings.allow_all_keys and key not in self.settings.allowed_keys:
                del attributes[key]
                changed["redacted"].append(key)
            elif (clean := self._under(key, value)) is not value and clean != value:
                attributes[key] = clean
                changed["masked"].append(key)
        for what, keys in changed.items():
            if keys and self.settings.summary != "silent":
                attributes[f"redaction.{what}.count"] = len(keys)
                if self.settings.summary == "debug":
                    attributes[f"redaction.{what}.keys"] = ",".join(sorted(keys))

    def _verdict(self, key: str) -> str:
        if verdict := self._verdicts.get(key):
            return verdict
        settings, verdict = self.settings, "search"
        if key in settings.ignored_keys or _any_matches(settings.ignored_key_patterns, key):
            verdict = "ignore"
        elif _any_matches(settings.blocked_key_patterns, key):
            verdict = "mask"
        return self._verdicts.put(key, verdict, 200 + len(key))

    def _under(self, key: str, value: Value) -> Value:
        verdict = self._verdict(key)
        if verdict == "search":
            return self._value(value)
        text = as_text(value)
        is_kept = verdict == "ignore" or _any_matches(self.settings.allowed_values, text)
        return value if is_kept else self._mask(text)

    def _value(self, value: Value) -> Value:
        if isinstance(value, str):
            return self._text(value)
        if isinstance(value, tuple):
            return tuple(map(self._value, value))
        if isinstance(value, ValueMap):
            return ValueMap(tuple((key, self._under(key, inner)) for key, inner in value.items))
        if isinstance(value, bytes):
            text = value.decode("latin-1")
            return self._text(text).encode("latin-1", "replace")
        if self.settings.redact_all_types and (text := as_text(value)) != self._text(text):
            return self._text(text)
        return value

    def _text(self, text: str) -> str:
        if _any_matches(self.settings.allowed_values, text):
            return text
        for blocked in self.settings.blocked_values:
            if pattern(blocked).search(text):  # several times quicker than a `sub` in vain
                text = pattern(blocked).sub(lambda hit: hit[0] and self._mask(hit[0]), text)
        return text

    def _mask(self, text: str) -> str:
        name = self.settings.hash_function
        if name is None:
            return MASK
        if name in _HASHES:
            return hashlib.new(_HASHES[name], text.encode(), usedforsecurity=False).hexdigest()
        key = self.settings.hmac_key.reveal().encode()
        return hmac.new(key, text.encode(), name.removeprefix("hmac-")).hexdigest()


def _any_matches(patterns: list[str], text: str) -> bool:
    return any(pattern(one).search(text) for one in patterns)
