"""Telegraf's data formats `influx`, `value` and `json`."""

import json
import re
from collections.abc import Iterator
from fnmatch import fnmatchcase
from typing import Any, Literal

from racktel.api import BadData, Settings, TooLarge, setting
from racktel.formats.influx.parser import MAX_FIELDS, FieldValue, Line, parse_lines
from racktel.model.resource import local_host_name

MAX_JSON_DEPTH = 32

_BOOLEANS = {"1": True, "t": True, "true": True, "0": False, "f": False, "false": False}


class DataFormat(Settings):
    data_format: Literal["influx", "value", "json"] = setting("Telegraf's.", default="influx")
    name_override: str = setting("The measurement, which starts each name.", default="")
    name_prefix: str = setting("Put before the measurement.", default="")
    name_suffix: str = setting("Put after it.", default="")
    tags: dict[str, str] = setting("Labels to add.", default={})
    data_type: Literal[
        "integer", "int", "float", "long", "boolean", "bool", "string", "str", "auto_integer",
        "auto_float",
    ] = setting("Of a `value`.", default="integer")  # fmt: skip
    value_field_name: str = setting("A `value`'s field.", default="value")
    tag_keys: list[str] = setting("Patterns of JSON's keys that are labels.", default=[])
    json_name_key: str = setting("The key that names the measurement.", default="")
    json_query: str = setting("The part to read, as keys joined by dots.", default="")

    def check(self) -> None:
        if not re.fullmatch(r"[\w .-]*", self.json_query):
            raise ValueError("`json_query` can only be keys and indices joined by dots")

    @property
    def is_text(self) -> bool:
        return self.data_format == "value" and self.data_type in ("string", "str")

    def measurement(self, own: str) -> str:
        return f"{self.name_prefix}{self.name_override or own}{self.name_suffix}"

    def parse(
        self, data: bytes, name: str, now_ns: int, tags: dict[str, str]
    ) -> tuple[list[Line], list[str]]:
        """The good lines, and what was wrong with the others. `name` is the default measurement."""
        errors: list[Any] = []
        try:
            if self.data_format == "influx":
                lines, errors = parse_lines(data, "", now_ns)
            elif self.data_format == "json":
                lines = list(self._from_json(data, name, now_ns))
            else:
                words = data.decode("utf-8-sig").strip("\0").split()
                fields = [{self.value_field_name: self._value(word)} for word in words[-1:]]
                lines = [Line(1, name, (), own, now_ns) for own in fields]
        except (ValueError, OverflowError, BadData, RecursionError) as error:
            return [], [str(error)[:200]]
        shared = {"host": local_host_name(), **self.tags}
        return [
            line._replace(
                measurement=self.measurement(line.measurement),
                tags=tuple(sorted((shared | dict(line.tags) | tags).items())),
            )
            for line in lines
        ], list(map(str, errors))

    def _value(self, word: str) -> FieldValue:
        """The message does not quote the word: the file may be the wrong one, and secret."""
        kind = self.data_type.removeprefix("auto_")
        try:
            if kind.startswith("bool"):
                return _BOOLEANS[word.lower()]
            if kind.startswith("int") and abs(int(word)) < 2**63:
                return int(word)
            if kind in ("float", "long"):
                return float(word)
        except (ValueError, KeyError):
            pass
        if self.is_text or kind != self.data_type:
            return word
        raise ValueError(f"its last word is not of the `data_type` {kind}")

    def _from_json(self, data: bytes, name: str, now_ns: int) -> Iterator[Line]:
        document: Any = json.loads(data) if data.strip() else []
        try:
            for key in filter(None, self.json_query.split(".")):
                document = document[int(key)] if isinstance(document, list) else document[key]
        except (LookupError, TypeError):
            raise ValueError("it has nothing at `json_query`") from None
        count = 0
        for number, item in enumerate(document if isinstance(document, list) else [document], 1):
            if not isinstance(item, dict):
                raise ValueError("expected an object, or a list of them")
            leaves = dict(_leaves("", item, 0))
            if (count := count + len(leaves)) > MAX_FIELDS:
                raise TooLarge(f"it has more than {MAX_FIELDS:,} values")
            tags = {
                key: value if isinstance(value, str) else json.dumps(value)
                for key, value in leaves.items()
                if any(fnmatchcase(key, wanted) for wanted in self.tag_keys)
            }
            fields: dict[str, FieldValue] = {
                key: float(value)
                for key, value in leaves.items()
                if type(value) in (int, float) and key not in tags
            }
            own = leaves.get(self.json_name_key) if self.json_name_key else None
            line = Line(
                number, own if isinstance(own, str) else name, (*tags.items(),), fields, now_ns
            )
            "".join(
                (line.measurement, *leaves, *tags.values())
            ).encode()  # refuses a lone surrogate
            yield line


def _leaves(name: str, value: Any, depth: int) -> Iterator[tuple[str, Any]]:
    if depth > MAX_JSON_DEPTH or len(name) > 1024:
        raise ValueError(f"it is nested more than {MAX_JSON_DEPTH} deep, or a name is too long")
    if isinstance(value, dict | list):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _leaves(f"{name}_{key}" if name else str(key), item, depth + 1)
    elif value is not None:
        yield name, value
