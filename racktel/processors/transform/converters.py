"""The functions that give a value."""

import base64
import contextlib
import hashlib
import ipaddress
import json
import math
import re
import time
import uuid
from collections.abc import Callable
from functools import lru_cache
from typing import Any, Literal

import msgspec
import numpy as np

from racktel.api import BadData
from racktel.config.settings import parse_duration
from racktel.logs.operators.times import time_reader
from racktel.processors.ottl import compare

from .functions import Regex, function
from .paths import from_hex
from .values import MAX_NESTING, Interval, Moment, StatementError, calculate, expect, int64, text

_BEFORE_1970_NS = 62_135_596_800 * 10**9  # Go counts from the year 1, which began on a Monday
_BOOLEANS = dict.fromkeys("1 t T true True TRUE".split(), True)
_BOOLEANS |= dict.fromkeys("0 f F false False FALSE".split(), False)
_WORD_START = re.compile(
    r"(?<=[a-z])(?=[A-Z])|(?<=[0-9])(?=[A-Za-z])|(?<=[A-Z])(?=[A-Z][a-z])|(?<=[A-Za-z])(?=[0-9])"
)
_VERB = re.compile(r"%([-+ 0#]*[0-9]{0,3}(?:\.[0-9]{1,3})?)(.)")
_VERBS = "%svqtdxXoef"
_time_reader = lru_cache(256)(time_reader)


def _of_one(name: str, kind: Any, call: Callable[[Any], Any]) -> None:
    def converter(target: Any) -> Any:
        return call(target if kind is Any else expect(target, kind))

    function(name)(converter)


def _fnv(target: str) -> int:
    digest = 0xCBF29CE484222325
    for byte in target.encode():
        digest = (digest ^ byte) * 0x100000001B3 % 2**64
    return int64(digest)


def _duration(value: str) -> Interval:
    ns = round(parse_duration(value.removeprefix("-")) * 1e9)
    return Interval(-ns if value.startswith("-") else ns)


def _whole_units(unit: int) -> Callable[[Interval], Any]:
    return lambda interval: calculate("/", interval.ns, unit)


def _family(kind: Any, make: Callable[[Any], Callable[[Any], Any]], **members: Any) -> None:
    for name, member in members.items():
        _of_one(name, kind, make(member))


_family(
    Any,
    lambda kind: lambda value: type(value) is kind,
    IsString=str, IsInt=int, IsDouble=float, IsBool=bool, IsMap=dict, IsList=list,
)  # fmt: skip
_family(
    str,
    lambda name: lambda value: hashlib.new(name, value.encode(), usedforsecurity=False).hexdigest(),
    SHA1="sha1", SHA256="sha256", SHA512="sha512", MD5="md5",
)  # fmt: skip
_family(
    Moment,
    lambda unit: lambda moment: moment.ns // unit,
    UnixNano=1, UnixMicro=10**3, UnixMilli=10**6, UnixSeconds=10**9,
)  # fmt: skip
_family(Interval, _whole_units, Nanoseconds=1, Microseconds=10**3, Milliseconds=10**6)
_family(Interval, lambda unit: lambda one: one.ns / 1e9 / unit, Seconds=1, Minutes=60, Hours=3600)
_of_one("FNV", str, _fnv)
_of_one("ToLowerCase", str, str.lower)
_of_one("ToUpperCase", str, str.upper)
_of_one("Keys", dict, list)
_of_one("Values", dict, lambda value: list(value.values()))
_of_one("String", Any, lambda value: None if value is None else text(value))
_of_one("Duration", str, _duration)
_of_one("TraceID", Any, lambda value: from_hex(value) if isinstance(value, str) else value)
_of_one("SpanID", Any, lambda value: from_hex(value) if isinstance(value, str) else value)
_of_one("Base64Encode", str, lambda value: base64.b64encode(value.encode()).decode())


@function("Int")
def as_int(target: Any) -> Any:
    if isinstance(target, np.ndarray):
        return target.astype(np.int64)
    if isinstance(target, str):
        if not re.fullmatch("[-+]?[0-9]{1,19}", target) or int64(int(target)) != int(target):
            raise StatementError("the text is not an integer")
        return int(target)
    if isinstance(target, float) and not abs(target) < 2**63:
        return -(2**63)
    return (
        target
        if target is None
        else int(target if isinstance(target, float | bool) else expect(target, int))
    )


@function("Double")
def as_double(target: Any) -> Any:
    if isinstance(target, np.ndarray):
        return target.astype(np.float64)
    if isinstance(target, str | int):
        return float(target)
    return target if target is None else expect(target, float)


@function("Bool")
def as_bool(target: Any) -> bool | None:
    if isinstance(target, str):
        return bool(expect(_BOOLEANS.get(target), bool))
    return target if target is None else bool(target)


@function("ParseInt")
def parse_int(target: str, base: int) -> int:
    if not base and re.fullmatch("[-+]?0[0-7]+", target):
        base = 8
    if len(target) > 100 or int64(number := int(target, base)) != number:
        raise StatementError("the number is too large for an integer")
    return number


@function("Log")
def logarithm(target: Any) -> float:
    return math.log(expect(as_double(target), float))


@function("Len")
def length(target: Any) -> int:
    return len(target if isinstance(target, dict | list | bytes) else expect(target, str).encode())


@function("IsMatch")
def is_match(target: Any, pattern: Regex) -> bool:
    return target is not None and bool(
        pattern.search(target if type(target) is str else text(target))
    )


@function("IsRootSpan", level="span")
def is_root_span(span: Any) -> bool:
    return not any(span.message.parent_span_id)


@function("IsInCIDR")
def is_in_cidr(target: str, networks: list[str]) -> bool:
    with contextlib.suppress(ValueError):
        address = ipaddress.ip_address(target)
        return any(address in ipaddress.ip_network(one, strict=False) for one in networks)
    return False


@function("HasPrefix")
def has_prefix(target: str, prefix: str) -> bool:
    return target.startswith(prefix)


@function("HasSuffix")
def has_suffix(target: str, suffix: str) -> bool:
    return target.endswith(suffix)


@function("ContainsValue")
def contains_value(target: list[Any], item: Any) -> bool:
    return any(compare("==", one, item) for one in target)


@function("Coalesce")
def coalesce(values: list[Any]) -> Any:
    return next((value for value in values if value is not None), None)


@function("Concat")
def concat(vals: list[Any], delimiter: str) -> str:
    return delimiter.join("<nil>" if value is None else text(value) for value in vals)


def _check_verbs(format: str = "", **_: Any) -> None:
    for _flags, verb in _VERB.findall(format):
        if verb not in _VERBS:
            raise ValueError(f"the verb %{verb} is not supported")


@function("Format", check=_check_verbs)
def formatted(format: str, vals: list[Any]) -> str:
    rest = iter(vals)

    def verb(found: re.Match[str]) -> str:
        if found[2] == "%":
            return "%"
        value = next(rest, None)
        if found[2] == "q":
            return json.dumps(expect(value, str), ensure_ascii=False)
        if found[2] in "xX" and isinstance(value, str | bytes):
            digits = (value.encode() if isinstance(value, str) else value).hex()
            return digits if found[2] == "x" else digits.upper()
        if found[2] in "svt":
            return f"%{found[1]}s" % ("<nil>" if value is None else text(value))
        if found[2] not in _VERBS:
            raise StatementError(f"the verb %{found[2]} is not supported")
        return str(found[0] % expect(value, float if found[2] in "ef" else int))

    return _VERB.sub(verb, format)


@function("Split")
def split(target: str, delimiter: str) -> list[str]:
    return target.split(delimiter) if delimiter else list(target)


@function("Substring")
def substring(target: str, start: int, length: int) -> str:
    encoded = target.encode()
    if start < 0 or not 0 < length <= len(encoded) - start:
        raise StatementError("the range is outside the text")
    return encoded[start : start + length].decode(errors="replace")


@function("Trim")
def trim(target: str, replacement: str = " ") -> str:
    return target.strip(replacement)


@function("TrimPrefix")
def trim_prefix(target: str, prefix: str) -> str:
    return target.removeprefix(prefix)


@function("TrimSuffix")
def trim_suffix(target: str, suffix: str) -> str:
    return target.removesuffix(suffix)


@function("ConvertCase")
def convert_case(target: str, to_case: Literal["lower", "upper", "snake", "camel"]) -> str:
    if to_case in ("lower", "upper"):
        return target.lower() if to_case == "lower" else target.upper()
    words = re.split(r"[ _.-]", _WORD_START.sub("_", target.strip()))
    return "_".join(words).lower() if to_case == "snake" else "".join(map(str.capitalize, words))


_of_one("ToSnakeCase", str, lambda value: convert_case(value, "snake"))
_of_one("ToCamelCase", str, lambda value: convert_case(value, "camel"))


@function("ExtractPatterns")
def extract_patterns(target: str, pattern: Regex) -> dict[str, str]:
    found = pattern.search(target)
    return {name: value or "" for name, value in found.groupdict().items()} if found else {}


@function("ParseJSON")
def parse_json(target: str) -> Any:
    def with_doubles(value: Any, depth: int) -> Any:
        if depth > MAX_NESTING:
            raise StatementError(f"the JSON is nested more than {MAX_NESTING} deep")
        if isinstance(value, dict):
            return {key: with_doubles(item, depth + 1) for key, item in value.items()}
        if isinstance(value, list):
            return [with_doubles(item, depth + 1) for item in value]
        return float(value) if type(value) is int else value

    parsed = msgspec.json.decode(target)
    return with_doubles(parsed if isinstance(parsed, list) else expect(parsed, dict), 0)


@function("ParseKeyValue")
def parse_key_value(target: str, delimiter: str = "=", pair_delimiter: str = " ") -> dict[str, str]:
    pairs: list[list[str]] = [[]]
    for quoted, plain in re.findall(
        r"""("(?:[^"\\]|\\.)*+"|'[^']*+')|([^"']++|.+)""", target, re.S
    ):
        if plain.startswith(("'", '"')):
            raise StatementError("a quote is never closed")
        first, *others = [quoted[1:-1]] if quoted else plain.split(pair_delimiter)
        pairs[-1].append(first)
        pairs += [[other] for other in others]
    parts = [pair.partition(delimiter) for pair in map("".join, pairs) if pair]
    if not parts or not all(found for _, found, _ in parts):
        raise StatementError(f"a pair lacks `{delimiter}`")
    return {key.strip(): value.strip() for key, _, value in parts}


@function("UUID", varies=True)
def random_id() -> str:
    return str(uuid.uuid4())


@function("Now", varies=True)
def now() -> Moment:
    return Moment(time.time_ns())


@function("Unix")
def unix(seconds: int, nanoseconds: int = 0) -> Moment:
    return Moment(seconds * 10**9 + nanoseconds)


@function("TruncateTime")
def truncate_time(time: Moment, duration: Interval) -> Moment:
    if duration.ns <= 0:
        return time
    return Moment(time.ns - (time.ns + _BEFORE_1970_NS) % duration.ns)


def _check_layout(format: str = "%Y", location: str = "", **_: Any) -> None:
    _time_reader("strptime", format, location)


@function("Time", check=_check_layout)
def parse_time(time: str, format: str, location: str = "") -> Moment:
    try:
        return Moment(_time_reader("strptime", format, location)(time))
    except BadData:
        raise StatementError("the text is not a time in that layout") from None
