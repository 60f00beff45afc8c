"""The part of the expr language that operators' conditions and `EXPR(...)` values use."""

import ast
import operator
import os
import re
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

from racktel.errors import BadData
from racktel.logs.operators.entry import LogEntry
from racktel.model.patterns import pattern

MAX_TOKENS = 400

Evaluate: TypeAlias = Callable[[LogEntry], Any]

_TOKEN = re.compile(
    r"""\s*("(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*'|`[^`]*`|\d+(?:\.\d+)?|not\s+(?:in|matches|contains"""
    r"""|startsWith|endsWith)\b|[A-Za-z_$][\w$]*|[=!<>]=|&&|\|\||\?[?.]|\S)"""
)
_CONSTANTS = {"true": True, "false": False, "nil": None}
_ROOTS = {"body": "body", "$": "body", "attributes": "attributes", "resource": "resource"}
_TYPE_NAMES = {str: "string", int: "int", float: "float", bool: "bool", dict: "map", list: "array"}
_FAULTS = (TypeError, ValueError, LookupError, ArithmeticError)


def _equal(left: Any, right: Any) -> bool:
    return bool(left == right) and (type(left) is bool) == (type(right) is bool)


def _truth(value: Any) -> bool:
    if type(value) is not bool:
        raise TypeError("expected true or false")
    return value


def _multiply(left: Any, right: Any) -> Any:
    if not {type(left), type(right)} <= {int, float}:  # Python would repeat a text
        raise TypeError("only numbers can be multiplied")
    return left * right


def _as_string(value: Any) -> str:
    if isinstance(value, float) and value.is_integer() and abs(value) < 1e21:
        return str(int(value))
    return "<nil>" if value is None else str(value).lower() if type(value) is bool else str(value)


def _on_text(test: Callable[[str, str], bool]) -> Callable[[Any, Any], bool]:
    return lambda left, right: left is not None and right is not None and test(left, right)


# How tightly each binds, and what it does. Those with None decide whether to evaluate their right.
_BINARY: dict[str, tuple[int, Callable[[Any, Any], Any] | None]] = {
    "or": (1, None), "||": (1, None), "and": (2, None), "&&": (2, None),
    "==": (3, _equal), "!=": (3, lambda left, right: not _equal(left, right)),
    "<": (3, operator.lt), ">": (3, operator.gt), "<=": (3, operator.le), ">=": (3, operator.ge),
    "in": (3, lambda left, right: right is not None and left in right),
    "matches": (3, None), "contains": (3, _on_text(str.__contains__)),
    "startsWith": (3, _on_text(str.startswith)), "endsWith": (3, _on_text(str.endswith)),
    "+": (4, operator.add), "-": (4, operator.sub),
    "*": (6, _multiply), "/": (6, operator.truediv), "%": (6, lambda a, b: int.__mod__(a, b)),
    "??": (8, None),
}  # fmt: skip
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "env": lambda name: os.environ.get(name, ""), "len": len, "int": int, "float": float,
    "string": _as_string, "type": lambda value: _TYPE_NAMES.get(type(value), "nil"),
    "lower": str.lower, "upper": str.upper, "trim": str.strip, "split": str.split,
    "replace": str.replace, "hasPrefix": str.startswith, "hasSuffix": str.endswith,
    "trimPrefix": str.removeprefix, "trimSuffix": str.removesuffix,
}  # fmt: skip


def expression(text: str) -> Evaluate:
    """Raises ValueError. What it returns raises BadData."""
    try:
        evaluate = _Compiler(text).whole()
    except (ValueError, SyntaxError, RecursionError) as error:
        raise ValueError(f"cannot read the expression `{text[:100]}`: {error}") from None

    def guarded(entry: LogEntry) -> Any:
        try:
            return evaluate(entry)
        except _FAULTS as error:
            raise BadData(f"`{text[:100]}` failed: {type(error).__name__}") from None

    return guarded


def condition(text: str) -> Callable[[LogEntry], bool]:
    evaluate = expression(text)

    def holds(entry: LogEntry) -> bool:
        if type(value := evaluate(entry)) is not bool:
            raise BadData(f"`{text[:100]}` is neither true nor false")
        return value

    return holds


def template(text: str) -> Evaluate:
    """Text in which each `EXPR(...)` stands for its value."""
    first, *rest = text.split("EXPR(")
    pieces = [piece.rpartition(")") for piece in rest]
    parts = [(expression(inner), after) for inner, _, after in pieces]
    return lambda entry: first + "".join(_as_string(f(entry)) + after for f, after in parts)


class Templates:
    """A map of attributes whose values may hold `EXPR(...)`."""

    def __init__(self, texts: Mapping[str, str]) -> None:
        self.fixed = {key: text for key, text in texts.items() if "EXPR(" not in text}
        self.computed = {key: template(text) for key, text in texts.items() if "EXPR(" in text}

    def values(self, entry: LogEntry) -> dict[str, Any]:
        return self.fixed | {key: render(entry) for key, render in self.computed.items()}


class _Compiler:
    def __init__(self, text: str) -> None:
        self._tokens: list[str] = ["", *reversed(_TOKEN.findall(text))]
        if len(self._tokens) > MAX_TOKENS:
            raise ValueError(f"it has more than {MAX_TOKENS} words and signs")

    def whole(self) -> Evaluate:
        result = self._choice()
        self._expect("")
        return result

    def _next(self) -> str:
        return self._tokens.pop() if len(self._tokens) > 1 else ""

    def _accept(self, token: str) -> bool:
        return self._tokens[-1] == token and self._next() == token

    def _expect(self, token: str) -> None:
        if not self._accept(token):
            found = f"`{self._tokens[-1]}`" if self._tokens[-1] else "the end"
            raise ValueError(f"expected {f'`{token}`' if token else 'the end'}, found {found}")

    def _choice(self) -> Evaluate:
        test = self._binary(0)
        if not self._accept("?"):
            return test
        yes = self._choice()
        self._expect(":")
        no = self._choice()
        return lambda entry: yes(entry) if _truth(test(entry)) else no(entry)

    def _binary(self, above: int) -> Evaluate:
        left = self._unary()
        while True:
            *negation, sign = self._tokens[-1].split() or [""]
            if sign not in _BINARY or _BINARY[sign][0] <= above:
                return left
            self._next()
            if sign == "matches":
                left = self._matches(left)
            else:
                left = _combine(sign, left, self._binary(_BINARY[sign][0]))
            left = _negate(left) if negation else left

    def _matches(self, left: Evaluate) -> Evaluate:
        token = self._next()
        if not token.startswith(("'", '"', "`")):
            raise ValueError("`matches` needs a quoted pattern")
        search = pattern(_unquote(token)).search
        return lambda e: (text := left(e)) is not None and bool(search(str.encode(text)))

    def _unary(self) -> Evaluate:
        if self._accept("not") or self._accept("!"):
            return _negate(self._binary(5))
        if self._accept("-"):
            inner = self._binary(7)
            return lambda entry: -inner(entry)
        value = self._primary()
        while self._tokens[-1] in (".", "?.", "["):
            sign = self._next()
            if sign == "[" or self._accept("["):
                key = self._choice()
                self._expect("]")
            elif (name := self._next()).isidentifier():
                key = _constant(name)
            else:
                raise ValueError(f"expected a name after `{sign}`")
            value = _member(value, key, optional=sign == "?.")
        return value

    def _primary(self) -> Evaluate:
        token = self._next()
        if token == "(":
            inner = self._choice()
            self._expect(")")
            return inner
        if token == "[":
            items = self._list("]")
            return lambda entry: [item(entry) for item in items]
        if len(token) > 1 and token[0] in "'\"`":
            return _constant(_unquote(token))
        if token[:1].isdecimal():
            return _constant(float(token) if "." in token else int(token))
        if token in _CONSTANTS:
            return _constant(_CONSTANTS[token])
        if token in _ROOTS:
            return operator.attrgetter(_ROOTS[token])
        if token in _FUNCTIONS and self._accept("("):
            function, arguments = _FUNCTIONS[token], self._list(")")
            return lambda entry: function(*[argument(entry) for argument in arguments])
        if not token:
            raise ValueError("it ends too soon")
        raise ValueError(
            f"`{token}` is not supported; use body, attributes, resource or {', '.join(_FUNCTIONS)}"
        )

    def _list(self, closing: str) -> list[Evaluate]:
        items = []
        while not self._accept(closing):
            items.append(self._choice())
            if self._tokens[-1] != closing:
                self._expect(",")
        return items


def _unquote(token: str) -> str:
    if token[0] == "`":
        return token[1:-1]
    if odd := re.search(r"\\[^abfnrtvxuU0-7'\"]", token.replace("\\\\", "")):
        raise ValueError(f"`{odd[0]}` is no escape; double the backslash")
    return str(ast.literal_eval(token))


def _constant(value: Any) -> Evaluate:
    return lambda entry: value


def _negate(inner: Evaluate) -> Evaluate:
    return lambda entry: not _truth(inner(entry))


def _member(owner: Evaluate, key: Evaluate, optional: bool) -> Evaluate:
    def member(entry: LogEntry) -> Any:
        value = owner(entry)
        if type(value) is dict:
            return value.get(key(entry))
        return None if optional and value is None else list.__getitem__(value, key(entry))

    return member


def _combine(sign: str, left: Evaluate, right: Evaluate) -> Evaluate:
    if function := _BINARY[sign][1]:
        return lambda entry: function(left(entry), right(entry))
    if sign == "??":
        return lambda entry: right(entry) if (value := left(entry)) is None else value
    if sign in ("or", "||"):
        return lambda entry: _truth(left(entry)) or _truth(right(entry))
    return lambda entry: _truth(left(entry)) and _truth(right(entry))
