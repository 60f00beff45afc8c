"""Parses the common part of the Collector's condition language, OTTL. The rest is refused."""

import json
import operator
import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from racktel.config.bind import suggest
from racktel.model.attributes import ValueMap, as_text
from racktel.model.patterns import pattern
from racktel.processors.conditions import AllOf, AnyOf, Check, Condition, Not, NumberCheck, Reads
from racktel.processors.ottl_paths import CONSTANTS, NUMBERS, PATHS, VISIBLE, Getter, Level

MAX_LENGTH = 10_000
MAX_DEPTH = 50

_TOKEN = re.compile(
    r'"(?:[^"\\]|\\.)*"|-?\d+(?:\.\d+)?(?:[eE][-+]?\d+)?|[A-Za-z_][\w.]*|[=!<>]=|\S', re.ASCII
)
_COMPARISONS: dict[str, Callable[[Any, Any], Any]] = {"==": operator.eq, "!=": operator.ne}
_COMPARISONS |= {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}
_SUPPORTED = "conditions may use comparisons, IsMatch, and, or, not and parentheses"


class _Operand(NamedTuple):
    get: Getter
    reads: Reads = Reads.NOTHING
    number: str = ""  # the path, if it is one of a point's numbers
    constant: Any = ...


def parse(text: str, level: Level, *, bare_paths: bool = True) -> tuple[Condition, set[str]]:
    """The condition, and the levels that its paths name. Raises ValueError."""
    try:
        if len(text) > MAX_LENGTH:
            raise ValueError(f"it is longer than {MAX_LENGTH:,} characters")
        parser = _Parser(text, level, bare_paths)
        return parser.whole(), parser.levels
    except ValueError as error:
        raise ValueError(f"in the condition `{text[:200]}`: {error}") from None


def compare(sign: str, left: Any, right: Any) -> bool:
    """Values of different types are unequal, and have no order."""
    types = {type(left), type(right)}
    if len(types) > 1 and types != {int, float}:
        return sign == "!="
    if not isinstance(left, str | int | float | bytes):
        return sign in (("==", "<=", ">=") if left == right else ("!=",))
    return bool(_COMPARISONS[sign](left, right))


class _Parser:
    def __init__(self, text: str, level: Level, bare_paths: bool) -> None:
        self.levels: set[str] = set()
        self._tokens: list[str] = _TOKEN.findall(text)[::-1]
        self._level = level
        self._bare_paths = bare_paths

    def whole(self) -> Condition:
        condition = self._any(0)
        self._expect("")
        return condition

    def _peek(self) -> str:
        return self._tokens[-1] if self._tokens else ""

    def _next(self) -> str:
        return self._tokens.pop() if self._tokens else ""

    def _accept(self, token: str) -> bool:
        return self._peek() == token and bool(self._next())

    def _expect(self, token: str) -> None:
        if (found := self._next()) != token:
            raise _unexpected(found, f"`{token}`" if token else "the end")

    def _any(self, depth: int) -> Condition:
        parts = [self._all(depth)]
        while self._accept("or"):
            parts.append(self._all(depth))
        return parts[0] if len(parts) == 1 else AnyOf(parts)

    def _all(self, depth: int) -> Condition:
        parts = [self._one(depth)]
        while self._accept("and"):
            parts.append(self._one(depth))
        return parts[0] if len(parts) == 1 else AllOf(parts)

    def _one(self, depth: int) -> Condition:
        if depth > MAX_DEPTH:
            raise ValueError(f"it is nested more than {MAX_DEPTH} deep")
        if self._accept("not"):
            return Not(self._one(depth + 1))
        if self._accept("("):
            inner = self._any(depth + 1)
            self._expect(")")
            return inner
        left = self._operand(depth)
        if self._peek() in _COMPARISONS:
            return _comparison(self._next(), left, self._operand(depth))
        if left.constant is bool or isinstance(left.constant, bool):
            return Check(left.get, left.reads)
        raise _unexpected(self._peek(), "a comparison such as `==`")

    def _operand(self, depth: int) -> _Operand:
        token = self._next()
        if self._peek() == "(" and token.isidentifier():
            if token != "IsMatch" or depth > MAX_DEPTH:
                raise ValueError(f"the function `{token}` is not supported; {_SUPPORTED}")
            return self._is_match(depth)
        if token in CONSTANTS:
            return _constant(CONSTANTS[token])
        if re.match(r"-?\d", token, re.ASCII):
            return _constant(int(token) if token.lstrip("-").isdigit() else float(token))
        if len(token) > 1 and token.startswith('"'):
            return _constant(_string(token))
        if re.match(r"[A-Za-z_]", token):
            return self._path(token)
        raise _unexpected(token, "a path or a value")

    def _is_match(self, depth: int) -> _Operand:
        self._expect("(")
        target = self._operand(depth + 1)
        self._expect(",")
        text = self._operand(depth + 1).constant
        self._expect(")")
        if not isinstance(text, str) or target.number:
            raise ValueError("IsMatch takes a path to text, and a quoted regular expression")
        search = pattern(text).search

        def matches(item: Any) -> bool:
            value = target.get(item)
            return value is not None and search(as_text(value)) is not None

        return _Operand(matches, target.reads, constant=bool)

    def _path(self, token: str) -> _Operand:
        path = re.sub(r"^instrumentation_scope\.", "scope.", token)
        visible = [p for p in (*PATHS, *NUMBERS) if p.partition(".")[0] in VISIBLE[self._level]]
        if path not in visible and self._bare_paths:
            path = f"{self._level}.{path}"
        if path not in visible:
            raise ValueError(f"the path `{token}` is not supported here; {suggest(path, visible)}")
        level = path.partition(".")[0]
        self.levels.add(level)
        if path in NUMBERS:
            return _Operand(lambda item: None, Reads.ITEM, path)
        keys = []
        while self._accept("["):
            key = self._next()
            if not (key.isascii() and key.isdigit() or len(key) > 1 and key.startswith('"')):
                raise _unexpected(key, "a quoted key")
            keys.append(int(key) if key.isdigit() else _string(key))
            self._expect("]")
        if path.endswith(".attributes") and not keys:
            raise ValueError(f'`{token}` needs a key, as in {token}["name"]')
        get = PATHS[path]
        reads = Reads.RESOURCE if level == "resource" else Reads.ITEM
        return _Operand(lambda item: _indexed(get(item), keys), reads)


def _unexpected(found: str, wanted: str) -> ValueError:
    if found in ("+", "-", "*", "/") or re.match(r"-\d", found):
        return ValueError(f"arithmetic (`{found[0]}`) is not supported; {_SUPPORTED}")
    hint = "; text goes in double quotes" if found == "'" else ""
    return ValueError(f"expected {wanted}, found {f'`{found}`' if found else 'the end'}{hint}")


def _string(token: str) -> str:
    try:
        text: str = json.loads(token, strict=False)
        text.encode()
    except ValueError:
        raise ValueError(f"bad escape in {token[:60]}; write a backslash as \\\\") from None
    return text


def _constant(value: Any) -> _Operand:
    return _Operand(lambda item: value, constant=value)


def _indexed(value: Any, keys: list[str | int]) -> Any:
    for key in keys:
        value = dict(value.items) if isinstance(value, ValueMap) else value
        if isinstance(value, Mapping):
            value = value.get(key)
        elif isinstance(value, tuple) and isinstance(key, int) and key < len(value):
            value = value[key]
        else:
            return None
    return value


def _comparison(sign: str, left: _Operand, right: _Operand) -> Condition:
    if not left.number and not right.number:
        reads = left.reads | right.reads
        return Check(lambda item: compare(sign, left.get(item), right.get(item)), reads)
    path, limit = (left.number, right.constant) if left.number else (right.number, left.constant)
    if type(limit) not in (int, float) or abs(limit) > 1e308:
        raise ValueError(f"`{path}` can only be compared with a number")
    test = _COMPARISONS[sign]
    if left.number:
        return NumberCheck(*NUMBERS[path], lambda values: test(values, limit))
    return NumberCheck(*NUMBERS[path], lambda values: test(limit, values))
