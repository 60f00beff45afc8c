"""Compiles OTTL's statements and conditions to Python functions. What it lacks, it refuses."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from difflib import get_close_matches
from functools import partial
from operator import attrgetter
from typing import Any, NamedTuple

from racktel.config.bind import suggest
from racktel.model.patterns import pattern
from racktel.processors.ottl import MAX_DEPTH, MAX_LENGTH, compare
from racktel.processors.ottl_paths import CONSTANTS, VISIBLE, Level

from . import converters, editors, metric_editors  # noqa: F401 (they register their functions)
from .functions import FUNCTIONS, Function, Parameter, Settable
from .paths import ACCESSORS, COLUMNS, Focus
from .values import Interval, Moment, calculate, expect, indexed, int64, storable, with_item

Evaluate = Callable[[Focus], Any]

_TOKEN = re.compile(
    r'"(?:[^"\\]|\\.)*"|0x[0-9a-fA-F]+|(?:\d+\.\d*|\.\d+)(?:[eE][-+]?\d+)?|\d+|[A-Za-z_][\w.]*'
    r"|[=!<>]=|\S",
    re.ASCII,
)
_COMPARISONS = "==", "!=", "<", "<=", ">", ">="
_RECORD_ATTRIBUTES = "log.attributes", "span.attributes", "spanevent.attributes"
_CHECKED = str, int, bool, dict, list, Moment, Interval


class _Term(NamedTuple):
    get: Evaluate
    constant: Any = ...
    set: Callable[[Focus, Any], None] | None = None
    on_arrays: bool = False  # it is arithmetic on a point's numbers alone


@dataclass
class Uses:
    """What some statements look at, which decides how long their results can be kept."""

    levels: set[str] = field(default_factory=set)
    function_levels: set[str] = field(default_factory=set)
    resource_keys: set[str] = field(default_factory=set)
    whole_resource: bool = False  # it is set, or read other than by a written key
    varies: bool = False


class Statement(NamedTuple):
    text: str
    applies: Evaluate | None
    run: Evaluate
    on_arrays: bool


class OttlParser:
    """Paths without a prefix are of `level`, if `bare_paths` allows them. Raises ValueError."""

    def __init__(self, level: Level, bare_paths: bool) -> None:
        self.uses = Uses()
        self._level = level
        self._bare_paths = bare_paths
        self._tokens: list[str] = []
        self._depth = 0

    def statement(self, text: str) -> Statement:
        def whole() -> Statement:
            name = self._next()
            if not name[:1].islower() or self._peek() != "(":
                raise _unexpected(name, "an editor such as `set(...)`")
            run = self._call(name)
            applies = self._boolean(self._any()) if self._accept("where") else None
            return Statement(" ".join(text.split())[:200], applies, run.get, run.on_arrays)

        statement: Statement = self._parse(text, "statement", whole)
        return statement

    def condition(self, text: str) -> Evaluate:
        condition: Evaluate = self._parse(text, "condition", lambda: self._boolean(self._any()))
        return condition

    def _parse(self, text: str, what: str, whole: Callable[[], Any]) -> Any:
        try:
            if len(text) > MAX_LENGTH:
                raise ValueError(f"it is longer than {MAX_LENGTH:,} characters")
            self._tokens, self._depth = _TOKEN.findall(text)[::-1], 0
            result = whole()
            self._expect("")
        except ValueError as error:
            raise ValueError(f"in the {what} `{' '.join(text.split())[:200]}`: {error}") from None
        return result

    def _peek(self, ahead: int = 0) -> str:
        return self._tokens[-1 - ahead] if len(self._tokens) > ahead else ""

    def _next(self) -> str:
        return self._tokens.pop() if self._tokens else ""

    def _accept(self, token: str) -> bool:
        return self._peek() == token and bool(self._next())

    def _expect(self, token: str) -> None:
        if (found := self._next()) != token:
            raise _unexpected(found, f"`{token}`" if token else "the end")

    def _deeper(self) -> None:
        self._depth += 1
        if self._depth > MAX_DEPTH:
            raise ValueError(f"it is nested more than {MAX_DEPTH} deep")

    def _boolean(self, term: _Term) -> Evaluate:
        if term.set or not isinstance(term.constant, bool | type(...)):
            raise _unexpected(self._peek(), "a comparison such as `==`")
        get = term.get
        return lambda at: expect(get(at), bool)

    def _joined(self, word: str, part: Callable[[], _Term], join: Any) -> _Term:
        terms = [part()]
        while self._accept(word):
            terms.append(part())
        if len(terms) == 1:
            return terms[0]
        tests = [self._boolean(term) for term in terms]
        return _Term(lambda at: join(test(at) for test in tests))

    def _any(self) -> _Term:
        return self._joined("or", lambda: self._joined("and", self._comparison, all), any)

    def _comparison(self) -> _Term:
        if self._accept("not"):
            inner = self._boolean(self._relation())
            return _Term(lambda at: not inner(at))
        return self._relation()

    def _relation(self) -> _Term:
        left = self._sum()
        if self._peek() not in _COMPARISONS:
            return left
        sign, right = self._next(), self._sum()
        return _Term(lambda at: _compared(sign, left.get(at), right.get(at)))

    def _sum(self) -> _Term:
        return self._chain(("+", "-"), lambda: self._chain(("*", "/"), self._value))

    def _chain(self, signs: tuple[str, str], part: Callable[[], _Term]) -> _Term:
        first, rest = part(), []
        while self._peek() in signs:
            rest.append((self._next(), part()))
        if not rest:
            return first

        def get(at: Focus) -> Any:
            result = first.get(at)
            for sign, term in rest:
                result = calculate(sign, result, term.get(at))
            return result

        # One point's divisor of 0 must not fail the others.
        safe = all(t.on_arrays and (sign != "/" or t.constant is not ...) for sign, t in rest)
        return _Term(get, on_arrays=first.on_arrays and safe)

    def _value(self) -> _Term:
        self._deeper()
        term = self._atom(self._next())
        self._depth -= 1
        return term

    def _atom(self, token: str) -> _Term:
        if token == "(":
            inner = self._any()
            self._expect(")")
            return inner
        if token == "[":
            items = self._listed("]", self._sum)
            return _Term(lambda at: [item.get(at) for item in items])
        if token == "{":
            pairs = self._listed("}", self._pair)
            return _Term(lambda at: {key: item.get(at) for key, item in pairs})
        if token == "-":
            term = self._value()
            if type(term.constant) in (int, float):
                return _constant(-term.constant)
            return _Term(lambda at: calculate("*", term.get(at), -1), on_arrays=term.on_arrays)
        if token in CONSTANTS:
            return _constant(CONSTANTS[token])
        if re.match(r'\.?[0-9]|".', token, re.S):
            return _constant(_literal(token))
        if not re.match("[A-Za-z_]", token):
            raise _unexpected(token, "a path or a value")
        if self._peek() != "(":
            return self._path(token)
        if token[0].islower():
            raise ValueError(f"`{token}` gives no value; converters start with a capital")
        call, keys = self._call(token), self._keys()
        return _Term(lambda at: indexed(call.get(at), [k.get(at) for k in keys])) if keys else call

    def _listed(self, end: str, item: Callable[[], Any]) -> list[Any]:
        items: list[Any] = []
        while not self._accept(end):
            if items and (found := self._next()) != ",":
                raise _unexpected(found, f"`,` or `{end}`")
            items.append(item())
        return items

    def _pair(self) -> tuple[str, _Term]:
        if not isinstance(key := self._value().constant, str):
            raise ValueError("the keys of a map are quoted text")
        self._expect(":")
        return key, self._sum()

    def _keys(self) -> list[_Term]:
        keys = []
        while self._accept("["):
            keys.append(self._sum())
            self._expect("]")
        return keys

    def _path(self, token: str) -> _Term:
        path = re.sub(r"^instrumentation_scope\.", "scope.", token)
        visible = [p for p in ACCESSORS if p.partition(".")[0] in VISIBLE[self._level]]
        if path not in visible and f"{self._level}.{path}" in visible:
            if not self._bare_paths:
                raise ValueError(
                    f"`{token}` needs a prefix such as `{self._level}.`, or a `context`"
                )
            path = f"{self._level}.{path}"
        if path not in visible:
            raise ValueError(f"the path `{token}` is not supported here; {suggest(path, visible)}")
        keys, (read, write) = self._keys(), ACCESSORS[path]
        if keys and not path.endswith(("attributes", "cache", "body", "metadata")):
            raise ValueError(f"`{token}` takes no key")
        self.uses.levels.add(path.partition(".")[0])
        if path == "resource.attributes" and keys and isinstance(keys[0].constant, str):
            self.uses.resource_keys.add(keys[0].constant)
        elif path.startswith("resource."):
            self.uses.whole_resource = True
        if not keys:
            return _Term(read, set=write, on_arrays=path in COLUMNS)

        def set_(at: Focus, value: Any) -> None:
            holder, value = read(at), storable(value, len(keys))
            changed = with_item(holder, [key.get(at) for key in keys], value)
            if write and changed is not holder:
                write(at, changed)

        if len(keys) == 1 and isinstance(key := keys[0].constant, str) and path != "log.body":
            if path in _RECORD_ATTRIBUTES:
                record = attrgetter(path.partition(".")[0])
                return _Term(
                    lambda at: record(at).attribute(key),
                    set=lambda at, value: record(at).set_attribute(key, storable(value, 1)),
                )
            return _Term(lambda at: read(at).get(key), set=set_)
        return _Term(lambda at: indexed(read(at), [key.get(at) for key in keys]), set=set_)

    def _call(self, name: str) -> _Term:
        found = _function(name)
        if found.level:
            if found.level not in VISIBLE[self._level]:
                raise ValueError(f"`{name}` needs `context: {found.level}`")
            self.uses.levels.add(found.level)
            self.uses.function_levels |= {found.level} if name[0].islower() else set()
        self.uses.varies |= found.varies
        self._expect("(")
        waiting = {parameter.name: parameter for parameter in found.parameters}
        terms = dict(self._listed(")", partial(self._argument, name, waiting)))
        if missing := [one.name for one in waiting.values() if one.is_required]:
            raise ValueError(f"`{name}` also needs `{missing[0]}`")
        if found.check:
            found.check(**{k: t.constant for k, t in terms.items() if t.constant is not ...})
        call, getters, level = found.call, [(k, t.get) for k, t in terms.items()], found.level

        def get(at: Focus) -> Any:
            arguments = {key: getter(at) for key, getter in getters}
            return call(getattr(at, level), **arguments) if level else call(**arguments)

        on_arrays = name in ("set", "Int", "Double") and all(t.on_arrays for t in terms.values())
        return _Term(get, on_arrays=on_arrays)

    def _argument(self, name: str, waiting: dict[str, Parameter]) -> tuple[str, _Term]:
        key = next(iter(waiting), "")
        if self._peek(1) == "=":
            key, _ = self._next(), self._next()
        if key not in waiting:
            known = ", ".join(one.name for one in FUNCTIONS[name].parameters) or "nothing"
            raise ValueError(f"here `{name}` takes only: {known}")
        parameter = waiting.pop(key)
        if parameter.kind == "converter":
            convert = _function(self._next())
            if sum(one.is_required for one in convert.parameters) != 1 or convert.level:
                raise ValueError(f"`{key}` must name a converter of one text, such as SHA256")
            return key, _constant(convert.call)
        begins_with = self._peek()
        term = self._sum()
        if parameter.kind is Settable:
            self.uses.whole_resource |= begins_with.startswith("resource.")
        return key, _prepared(parameter, term)


def _prepared(parameter: Parameter, term: _Term) -> _Term:
    name, kind, get, set_ = parameter.name, parameter.kind, term.get, term.set
    if kind is Settable:
        if not set_:
            raise ValueError(f"`{name}` must be a path that can be set")
        return term._replace(get=lambda at: Settable(partial(get, at), partial(set_, at)))
    if kind in ("regex", "glob"):
        if not isinstance(term.constant, str):
            raise ValueError(f"`{name}` must be written out in quotes")
        return _constant(pattern(term.constant if kind == "regex" else _from_glob(term.constant)))
    if parameter.choices and term.constant not in parameter.choices:
        raise ValueError(f"`{name}` must be one of: {', '.join(parameter.choices)}")
    if term.constant is not ... and kind in (*_CHECKED, float) and type(term.constant) is not kind:
        raise ValueError(f"`{name}` has the wrong type; it is of type {kind.__name__}")
    if kind in (*_CHECKED, float) and term.constant is ...:
        return _Term(lambda at: expect(get(at), kind))
    return term


def _function(name: str) -> Function:
    if name not in FUNCTIONS:
        alike = [known for known in FUNCTIONS if known[0].islower() == name[:1].islower()]
        hint = "".join(f"did you mean `{one}`?" for one in get_close_matches(name, alike, 1, 0.85))
        why = f"the function `{name}` is not supported, and stays with the Go Collector"
        raise ValueError(f"{why}; {hint or 'docs/transform.md lists those that are'}")
    return FUNCTIONS[name]


def _compared(sign: str, left: Any, right: Any) -> bool:
    if type(left) is type(right) and isinstance(left, Moment | Interval):
        return compare(sign, left.ns, right.ns)
    return compare(sign, left, right)


def _constant(value: Any) -> _Term:
    return _Term(lambda at: value, value, on_arrays=type(value) in (int, float))


def _literal(token: str) -> Any:
    if token.startswith("0x"):
        return bytes.fromhex(token[2:])
    if token.isdigit() and int64(int(token)) != int(token):
        raise ValueError(f"{token[:30]} is too large for an integer")
    if not token.startswith('"'):
        return int(token) if token.isdigit() else float(token)
    try:
        return json.loads(token, strict=False).encode().decode()
    except ValueError:
        raise ValueError(f"bad escape in {token[:60]}; write a backslash as \\\\") from None


def _from_glob(glob: str) -> str:
    def piece(found: re.Match[str]) -> str:
        if found[0][0] == "[":
            return found[0].replace("[!", "[^", 1)
        if found[0][0] == "{":
            return f"(?:{'|'.join(map(_from_glob, found[0][1:-1].split(',')))})"
        return {"*": ".*", "?": "."}.get(found[0]) or re.escape(found[0][-1])

    return "(?s)" + re.sub(r"\[[^]]+\]|\{[^{}]*\}|\\?.", piece, glob, flags=re.S)


def _unexpected(found: str, wanted: str) -> ValueError:
    hint = "; text goes in double quotes" if found == "'" else ""
    return ValueError(f"expected {wanted}, found {f'`{found}`' if found else 'the end'}{hint}")
