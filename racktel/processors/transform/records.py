"""Runs statements on log records, spans and span events."""

from collections import Counter
from functools import cached_property
from typing import Any

from racktel.api import Resource, Signal
from racktel.model.attributes import ValueMap, as_text, encode_value, value_of
from racktel.model.batch import Chunk, Part
from racktel.processors.scopes import Records, read_pairs, write_pairs

from .groups import Program, ResourceDraft, ScopeDraft
from .paths import Focus
from .values import frozen, frozen_pairs, thawed, thawed_pairs


class _Record:
    """Attributes and body are taken out of the message only if a statement names them."""

    def __init__(self, message: Any) -> None:
        self.message = message

    @cached_property
    def attributes(self) -> dict[str, Any]:
        return thawed_pairs(read_pairs(self.message.attributes))

    @cached_property
    def body(self) -> Any:
        return thawed(value_of(self.message.body))

    def attribute(self, key: str) -> Any:
        """Most statements name one plain attribute, which needs no dict of them all."""
        if "attributes" not in vars(self):
            found = [value_of(pair.value) for pair in self.message.attributes if pair.key == key]
            if not found or not isinstance(found[-1], tuple | ValueMap):
                return found[-1] if found else None
        return self.attributes.get(key)

    def set_attribute(self, key: str, value: Any) -> None:
        if "attributes" in vars(self):
            self.attributes[key] = value
            return
        pairs, encoded = self.message.attributes, encode_value(frozen(value))
        for pair in [pair for pair in pairs if pair.key == key] or [pairs.add(key=key)]:
            pair.value.ParseFromString(encoded)

    def body_text(self) -> str:
        return as_text(frozen(self.body))

    def put_back(self) -> None:
        if "attributes" in vars(self):
            write_pairs(self.message.attributes, dict(frozen_pairs(self.attributes)))
        if "body" in vars(self):
            self.message.body.ParseFromString(encode_value(frozen(self.body)))


def transform_records(
    programs: list[tuple[Program, Counter[str]]], signal: Signal, resource: Resource, chunk: Chunk
) -> Part:
    """Each program comes with the counter of its failures."""
    scope = Records(signal, chunk)
    draft = ResourceDraft(resource)
    scope_draft = ScopeDraft(scope.scope._replace(schema_url=scope.message.schema_url))
    records = [_Record(message) for message in scope.items]
    for program, failures in programs:
        at = Focus(draft, scope_draft)
        if program.level in ("resource", "scope"):
            program.run(at, failures)
            continue
        for record in records:
            at.log = at.span = record
            if program.level != "spanevent":
                program.run(at, failures)
                continue
            for event in record.message.events:
                at.spanevent = _Record(event)
                program.run(at, failures)
                at.spanevent.put_back()
    for record in records:
        record.put_back()
    own, finished = scope.message.scope, scope_draft.finished()
    own.name, own.version, attributes, scope.message.schema_url = finished
    write_pairs(own.attributes, dict(attributes))
    return draft.finished(), scope.encode()
