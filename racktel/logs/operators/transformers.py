"""Operators that add, move and remove fields, drop records, or choose their way."""

import random
from functools import partial
from typing import Any, Literal

from racktel.config.settings import Settings, setting
from racktel.errors import BadData
from racktel.logs.operators.entry import MISSING, EntryField, LogEntry
from racktel.logs.operators.expression import Templates, condition, expression
from racktel.logs.operators.operator import Operator, OperatorSettings
from racktel.logs.operators.parsers import StepOperator
from racktel.model.patterns import filled_in, pattern, replaced

_ANSI_SEQUENCE = r"\x1B\[[0-?]*[ -/]*[@-~]"


class NoopSettings(OperatorSettings):
    type: Literal["noop"] = setting("Does nothing; routes can meet here.")

    def build(self) -> Operator[OperatorSettings]:
        return Operator(self)


class AddSettings(OperatorSettings):
    type: Literal["add"] = setting("Sets a field.")
    field: str = setting("Which.")
    value: Any = setting("To this, or to the value of `EXPR(...)`.")

    def build(self) -> StepOperator:
        set_, value = EntryField(self.field).set, self.value
        if isinstance(value, str) and value.startswith("EXPR(") and value.endswith(")"):
            evaluate = expression(value[5:-1])
            return StepOperator(self, lambda entry: set_(entry, evaluate(entry)))
        return StepOperator(self, lambda entry: set_(entry, value))


class MoveSettings(OperatorSettings):
    type: Literal["move", "copy"] = setting("Moves or copies a field.")
    from_: str = setting("Which.")
    to: str = setting("Where to.")

    def build(self) -> StepOperator:
        source, set_ = EntryField(self.from_), EntryField(self.to).set
        get = source.take if self.type == "move" else source.get
        return StepOperator(self, lambda entry: set_(entry, get(entry)))


class RemoveSettings(OperatorSettings):
    type: Literal["remove"] = setting("Removes a field.")
    field: str = setting("Which; `attributes` or `resource` removes all of them.")

    def build(self) -> StepOperator:
        return StepOperator(self, EntryField(self.field, may_be_root=True).take)


class RetainSettings(OperatorSettings):
    type: Literal["retain"] = setting("Of each part that `fields` name, keeps only those.")
    fields: list[str] = setting("Which.")

    def build(self) -> StepOperator:
        fields = [EntryField(text) for text in self.fields]
        if not fields:
            raise ValueError("`fields` is empty")

        def retain(entry: LogEntry) -> None:
            values = [field.find(entry) for field in fields]
            for field in fields:
                setattr(entry, field.root, None if field.root == "body" else {})
            for field, value in zip(fields, values, strict=True):
                if value is not MISSING:
                    field.set(entry, value)

        return StepOperator(self, retain)


class FlattenSettings(OperatorSettings):
    type: Literal["flatten"] = setting("Moves a map's keys one level up.")
    field: str = setting("The map.")

    def build(self) -> StepOperator:
        field, parent = EntryField(self.field), EntryField(self.field)
        if not field.keys:
            raise ValueError("`field` must be a key within the body, attributes or resource")
        parent.keys = field.keys[:-1]

        def flatten(entry: LogEntry) -> None:
            if type(field.get(entry)) is not dict:
                raise BadData(f"`{self.field}` is not a map")
            parent.set(entry, field.take(entry))

        return StepOperator(self, flatten)


class RegexReplaceSettings(OperatorSettings):
    type: Literal["regex_replace"] = setting("Replaces each match in a field.")
    field: str = setting("Which.")
    regex: str = setting("In RE2's syntax.", default="")
    regex_name: Literal["", "ansi_control_sequences"] = setting("Or this one.", default="")
    replace_with: str = setting("`$$1` and `$${name}` stand for groups.", default="")

    def build(self) -> StepOperator:
        if bool(self.regex) == bool(self.regex_name):
            raise ValueError("set one of `regex` and `regex_name`")
        field, compiled = EntryField(self.field), pattern(self.regex or _ANSI_SEQUENCE)
        replacement = partial(filled_in, self.replace_with)

        def replace(entry: LogEntry) -> None:
            if field.find(entry) is not MISSING:
                text = field.text_of(entry).encode(errors="replace").decode()
                field.set(entry, replaced(compiled, text, replacement))

        return StepOperator(self, replace)


class EntryFilterSettings(OperatorSettings):
    type: Literal["filter"] = setting("Drops records.")
    expr: str = setting("Those for which this is true.")
    drop_ratio: float = setting("The share of them to drop.", default=1.0)

    def build(self) -> "EntryFilter":
        if not 0 <= self.drop_ratio <= 1:
            raise ValueError("`drop_ratio` is from 0 to 1")
        return EntryFilter(self)


class EntryFilter(Operator[EntryFilterSettings]):
    def __init__(self, settings: EntryFilterSettings) -> None:
        super().__init__(settings)
        self._matches = condition(settings.expr)

    def process(self, entries: list[LogEntry]) -> list[LogEntry]:
        return list(filter(self._passes, entries))

    def _passes(self, entry: LogEntry) -> bool:
        try:
            matches = (not self.applies or self.applies(entry)) and self._matches(entry)
        except BadData as error:
            return self.survives(error)
        if matches and random.random() < self.settings.drop_ratio:
            self.count_filtered(1)
            return False
        return True


class EntryRouteSettings(Settings):
    expr: str = setting("Records for which this is true take the route.")
    output: list[str] = setting("The operators that they go to.")
    attributes: dict[str, str] = setting("Added to them.", default={})


class EntryRouterSettings(OperatorSettings):
    type: Literal["router"] = setting("Sends each record along the first route that fits.")
    routes: list[EntryRouteSettings] = setting("In order.", default=[])
    default: list[str] = setting("Where the rest go; else they are dropped.", default=[])

    def build(self) -> "EntryRouter":
        if self.if_ or self.output:
            raise ValueError("a router has `routes` and `default`, not `if` or `output`")
        return EntryRouter(self)


class EntryRouter(Operator[EntryRouterSettings]):
    def __init__(self, settings: EntryRouterSettings) -> None:
        super().__init__(settings)
        rest = [EntryRouteSettings(expr="true", output=settings.default)]
        routes = settings.routes + (rest if settings.default else [])
        self.outputs = [route.output for route in routes]
        self._routes = [(condition(route.expr), Templates(route.attributes)) for route in routes]

    def divide(self, entries: list[LogEntry]) -> list[list[LogEntry]]:
        """The entries of each route."""
        shares: list[list[LogEntry]] = [[] for _ in self._routes]
        for entry in entries:
            for (matches, attributes), share in zip(self._routes, shares, strict=True):
                try:
                    if matches(entry):
                        if added := attributes.values(entry):
                            entry.attributes = entry.attributes | added
                        share.append(entry)
                        break
                except BadData as error:
                    self.stats.error("operator", f"operator `{self.name}`: {error}")
        self.count_filtered(len(entries) - sum(map(len, shares)))
        return shares
