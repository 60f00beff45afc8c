"""Operators that read a field: regular expressions, JSON, pairs, times, severities and traces."""

import re
from collections.abc import Callable
from typing import Any, Literal, TypeAlias, TypeVar

import msgspec

from racktel.config.settings import Settings, setting
from racktel.errors import BadData
from racktel.logs import severity
from racktel.logs.operators.entry import MISSING, EntryField, LogEntry
from racktel.logs.operators.operator import Operator, OperatorSettings
from racktel.logs.operators.times import time_reader
from racktel.model.patterns import pattern

MAX_SEVERITY_RANGE = 100_000
MAX_VALUES = 20_000  # in one record; each costs time on the loop

Step: TypeAlias = Callable[[LogEntry], None]


class TimestampSettings(Settings):
    parse_from: str = setting("The field that holds the time.")
    layout: str = setting("Its form.")
    layout_type: Literal["strptime", "gotime", "epoch"] = setting("Of what.", default="strptime")
    location: str = setting("The zone of times that name none; else this machine's.", default="")
    time_zone_locations: dict[str, str] = setting("Zones, by abbreviation.", default={})

    def step(self) -> Step:
        get = EntryField(self.parse_from).get
        read = time_reader(self.layout_type, self.layout, self.location, self.time_zone_locations)

        def parse(entry: LogEntry) -> None:
            if not 0 <= (time_ns := read(get(entry))) < 2**63:
                raise BadData("the time is before 1970 or after 2262")
            entry.time_ns = time_ns

        return parse


class SeveritySettings(Settings):
    parse_from: str = setting("The field that holds the severity.")
    preset: Literal["default", "otel", "aliases", "none"] = setting(
        "The names that are known without `mapping`.", default="default"
    )
    mapping: dict[str, Any] = setting("For each severity, the values that mean it.", default={})
    overwrite_text: bool = setting("Use the standard name as the text.", default=False)

    def step(self) -> Step:
        get = EntryField(self.parse_from).get
        numbers = {} if self.preset == "none" else dict(severity.NUMBERS)
        numbers |= severity.ALIASES if self.preset == "default" else {}
        for name, given in self.mapping.items():
            if (number := severity.NUMBERS.get(name.lower())) is None and name != "default":
                raise ValueError(f"`{name}` is not one of {', '.join(severity.LEVELS)}")
            for value in given if isinstance(given, list) else [given]:
                numbers |= dict.fromkeys(_severity_texts(value), number or 0)

        def parse(entry: LogEntry) -> None:
            text = get(entry)
            if type(text) is int or (type(text) is float and text.is_integer()):
                text = str(int(text))
            elif type(text) is not str:
                raise BadData(f"`{self.parse_from}` is neither text nor a whole number")
            number = numbers.get(text.lower(), 0)
            is_renamed = number and (self.overwrite_text or not text)
            entry.severity = number, severity.NAMES[number] if is_renamed else text

        return parse


def _severity_texts(value: Any) -> list[str]:
    if value in ("2xx", "3xx", "4xx", "5xx"):
        value = {"min": int(value[0]) * 100, "max": int(value[0]) * 100 + 99}
    if type(value) in (str, int):
        return [str(value).lower()]
    if isinstance(value, dict) and type(value.get("min")) is type(value.get("max")) is int:
        low, high = sorted((value["min"], value["max"]))
        if high - low <= MAX_SEVERITY_RANGE:
            return [str(number) for number in range(low, high + 1)]
    raise ValueError(
        "a severity's values are words, whole numbers, or `min` and `max` at most "
        f"{MAX_SEVERITY_RANGE:,} apart"
    )


class FieldSource(Settings):
    parse_from: str = setting("The field that holds it.", default="")


class ScopeNameSettings(Settings):
    parse_from: str = setting("The field that holds the scope's name.")

    def step(self) -> Step:
        text_of = EntryField(self.parse_from).text_of
        return lambda entry: setattr(entry, "scope", text_of(entry))


class TraceSettings(Settings):
    trace_id: FieldSource = setting("By default `body.trace_id`.", default=FieldSource())
    span_id: FieldSource = setting("By default `body.span_id`.", default=FieldSource())
    trace_flags: FieldSource = setting("By default `body.trace_flags`.", default=FieldSource())

    def step(self) -> Step:
        names = "trace_id", "span_id", "trace_flags"
        fields = [EntryField(getattr(self, name).parse_from or f"body.{name}") for name in names]

        def parse(entry: LogEntry) -> None:
            texts = ["" if (v := field.find(entry)) is MISSING else str(v) for field in fields]
            wrong = [text for text in texts if not re.fullmatch("(?:[0-9a-fA-F]{2})*", text)]
            trace, span, flags = (b"" if t in wrong else bytes.fromhex(t) for t in texts)
            entry.trace = trace, span, flags
            if wrong:
                raise BadData("a trace's id or flags are not hexadecimal")

        return parse


class StepOperator(Operator[OperatorSettings]):
    def __init__(self, settings: OperatorSettings, step: Step) -> None:
        super().__init__(settings)
        self.apply = step  # type: ignore[method-assign, assignment]


class TimeParserSettings(OperatorSettings, TimestampSettings):
    type: Literal["time_parser"] = setting("Sets the record's time.")

    def build(self) -> StepOperator:
        return StepOperator(self, self.step())


class SeverityParserSettings(OperatorSettings, SeveritySettings):
    type: Literal["severity_parser"] = setting("Sets the record's severity.")

    def build(self) -> StepOperator:
        return StepOperator(self, self.step())


class TraceParserSettings(OperatorSettings, TraceSettings):
    type: Literal["trace_parser"] = setting("Sets the record's trace and span.")

    def build(self) -> StepOperator:
        return StepOperator(self, self.step())


class ScopeNameParserSettings(OperatorSettings, ScopeNameSettings):
    type: Literal["scope_name_parser"] = setting("Sets the record's scope.")

    def build(self) -> StepOperator:
        return StepOperator(self, self.step())


class TextParserSettings(OperatorSettings):
    parse_from: str = setting("The field to read.", default="body")
    parse_to: str = setting("Where what was found goes.", default="attributes")
    body: str = setting("A field that then becomes the body.", default="")
    timestamp: TimestampSettings | None = setting("Then reads the time.", default=None)
    severity: SeveritySettings | None = setting("Then reads the severity.", default=None)
    trace: TraceSettings | None = setting("Then reads the trace.", default=None)
    scope_name: ScopeNameSettings | None = setting("Then reads the scope.", default=None)


P = TypeVar("P", bound=TextParserSettings, covariant=True)


class TextParser(Operator[P]):
    """Turns one field's text into a map."""

    def __init__(self, settings: P, parse: Callable[[str], dict[str, Any]]) -> None:
        super().__init__(settings)
        self._parse = parse
        self._from = EntryField(settings.parse_from)
        self._to = EntryField(settings.parse_to, may_be_root=True)
        self._is_usual = (settings.parse_from, settings.parse_to) == ("body", "attributes")
        self._body = EntryField(settings.body) if settings.body else None
        if settings.body and settings.parse_to == "body":
            raise ValueError("`body` cannot be used with `parse_to: body`")
        blocks = settings.timestamp, settings.severity, settings.trace, settings.scope_name
        self._steps = [block.step() for block in blocks if block]

    def apply(self, entry: LogEntry) -> None:
        if self._is_usual and type(entry.body) is str:
            entry.attributes = entry.attributes | self._parse(entry.body)
        else:
            self._to.set(entry, self._parse(self._from.text_of(entry)))
        if self._body and (body := self._body.find(entry)) is not MISSING:
            entry.body = body
        failure = None
        for step in self._steps:
            try:
                step(entry)
            except BadData as error:  # a bad time does not cost the severity
                failure = failure or error
        if failure:
            raise failure


class RegexCacheSettings(Settings):
    size: int = setting("Changes no result.", default=0)


class RegexParserSettings(TextParserSettings):
    type: Literal["regex_parser"] = setting("Takes the named groups of a regular expression.")
    regex: str = setting("In RE2's syntax.")
    cache: RegexCacheSettings = setting("Changes no result.", default=RegexCacheSettings())

    def build(self) -> TextParser[TextParserSettings]:
        compiled = pattern(self.regex)
        search, groups = compiled.search, list(compiled.groupindex.items())
        if not groups:
            raise ValueError("`regex` needs a named group, such as (?P<level>\\w+)")

        def parse(text: str) -> dict[str, Any]:
            # On bytes, RE2 need not count characters.
            if not (found := search(data := text.encode("utf-8", "replace"))):
                raise BadData("the regular expression does not match")
            fields, span = {}, found.span
            for name, number in groups:
                start, end = span(number)
                fields[name] = data[start:end].decode("utf-8", "replace")
            return fields

        return TextParser(self, parse)


def _check_count(text: str, *separators: str) -> None:
    if sum(map(text.count, separators)) > MAX_VALUES:
        raise BadData(f"the text has more than {MAX_VALUES:,} separators")


def with_floats(values: Any, only_huge: bool = False) -> Any:
    """A map or list from JSON with its numbers as Go has them. It is changed in place."""
    for key, value in values.items() if type(values) is dict else enumerate(values):
        if (kind := type(value)) is int:
            if not (only_huge and -(2**63) <= value < 2**63):
                values[key] = float(value)
        elif kind is dict or kind is list:
            with_floats(value, only_huge)
    return values


def json_reader(whole_numbers: bool = False) -> Callable[[str], dict[str, Any]]:
    decode = msgspec.json.Decoder(dict[str, Any]).decode

    def parse(text: str) -> dict[str, Any]:
        if len(text) > MAX_VALUES:
            _check_count(text, ",", "[", "{")
        try:
            fields: dict[str, Any] = with_floats(decode(text), whole_numbers)
        except (ValueError, OverflowError, RecursionError):
            raise BadData("the text is not a JSON object") from None
        return fields

    return parse


class JsonParserSettings(TextParserSettings):
    type: Literal["json_parser"] = setting("Reads a JSON object.")
    parse_ints: bool = setting("Keep whole numbers whole.", default=False)

    def build(self) -> TextParser[TextParserSettings]:
        return TextParser(self, json_reader(self.parse_ints))


class KeyValueParserSettings(TextParserSettings):
    type: Literal["key_value_parser"] = setting('Reads pairs, as in `a=1 b="x y"`.')
    delimiter: str = setting("Between a key and its value.", default="=")
    pair_delimiter: str = setting("Between pairs; by default a space.", default="")

    def build(self) -> TextParser[TextParserSettings]:
        between = self.pair_delimiter or " "
        if self.delimiter in ("", between):
            raise ValueError("`delimiter` must be set, and differ from `pair_delimiter`")
        pieces = re.compile(
            rf"""({re.escape(between)})|"((?:[^"\\]|\\.)*+)"|'((?:[^'\\]|\\.)*+)'"""
            rf"""|((?:(?!{re.escape(between)})(?:\\["'\\]|[^"']))++)|.""",
            re.S,
        )

        def parse(text: str) -> dict[str, Any]:
            _check_count(text, between, '"', "'")
            pairs: list[list[str]] = [[]]
            for piece in pieces.finditer(text):
                if not piece.lastindex:
                    raise BadData("a quoted value has no end")
                if piece.lastindex == 1:
                    pairs.append([])
                else:
                    pairs[-1].append(piece[piece.lastindex])
            halves = [pair.partition(self.delimiter) for pair in map("".join, pairs) if pair]
            if not (text and all(delimiter for _, delimiter, _ in halves)):
                raise BadData(f"the text is not pairs of key{self.delimiter}value")
            return {key.strip(): value.strip() for key, _, value in halves}

        return TextParser(self, parse)
