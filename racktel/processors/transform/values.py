"""The values that statements work on: OTLP's, with dicts and lists that can be changed."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from racktel.model.attributes import Attributes, Value, ValueMap, as_text

MAX_NESTING = 24  # protobuf refuses what is nested much deeper
MAX_PADDING = 1000  # empty places that setting a list's index may add before it


class StatementError(Exception):
    """A statement cannot be applied to this item. `error_mode` says what follows."""


class Moment(NamedTuple):
    ns: int


class Interval(NamedTuple):
    ns: int


def thawed(value: Value) -> Any:
    if isinstance(value, ValueMap):
        return thawed_pairs(value.items)
    return [thawed(item) for item in value] if isinstance(value, tuple) else value


def thawed_pairs(pairs: Iterable[tuple[str, Value]]) -> dict[str, Any]:
    return {key: thawed(value) for key, value in pairs}


def frozen(value: Any) -> Value:
    if isinstance(value, dict):
        return ValueMap(frozen_pairs(value))
    return tuple(map(frozen, value)) if isinstance(value, list) else value


def frozen_pairs(attributes: dict[str, Any]) -> Attributes:
    return tuple((key, frozen(value)) for key, value in attributes.items())


def storable(value: Any, depth: int = 0) -> Any:
    """A copy that an attribute can hold."""
    if isinstance(value, Moment | Interval):
        raise StatementError("a time cannot be stored; convert it, as with UnixNano")
    if not isinstance(value, dict | list):
        return value
    if depth >= MAX_NESTING:
        raise StatementError(f"the value is nested more than {MAX_NESTING} deep")
    if isinstance(value, list):
        return [storable(item, depth + 1) for item in value]
    return {key: storable(item, depth + 1) for key, item in value.items()}


def expect(value: Any, kind: type) -> Any:
    """The message names types alone: values can be secrets."""
    if type(value) is not kind:
        raise StatementError(f"expected {_NAMES[kind]}, found {_NAMES.get(type(value), 'another')}")
    return value


_NAMES: dict[type, str] = {str: "text", int: "an integer", float: "a double", bool: "a boolean"}
_NAMES |= {dict: "a map", list: "a list", bytes: "bytes", type(None): "nil"}
_NAMES |= {Moment: "a time", Interval: "a duration"}


def text(value: Any) -> str:
    return value.hex() if isinstance(value, bytes) else as_text(frozen(_sorted(storable(value))))


def _sorted(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _sorted(value[key]) for key in sorted(value)}
    return list(map(_sorted, value)) if isinstance(value, list) else value


def int64(number: int) -> int:
    return (number + 2**63) % 2**64 - 2**63


def indexed(value: Any, keys: Iterable[Any]) -> Any:
    for key in keys:
        if isinstance(value, list):
            value = value[_place(value, key)]
        elif (value := expect(value, dict).get(expect(key, str))) is None:
            break
    return value


def with_item(holder: Any, keys: list[Any], value: Any) -> Any:
    """The holder, made if it is nil, with the value set at those keys."""
    if not keys:
        return value
    key = keys[0]
    if holder is None:
        holder = [None] * (key + 1) if type(key) is int and 0 <= key <= MAX_PADDING else {}
    if isinstance(holder, list):
        holder[key] = with_item(holder[_place(holder, key)], keys[1:], value)
    else:
        holder[key] = with_item(expect(holder, dict).get(expect(key, str)), keys[1:], value)
    return holder


def _place(items: list[Any], key: Any) -> int:
    if not 0 <= expect(key, int) < len(items):
        raise StatementError(f"the index {key} is outside a list of {len(items)}")
    return int(key)


def calculate(sign: str, left: Any, right: Any) -> Any:
    """As in Go: integers wrap, and their quotient is cut towards 0. PointNumbers may be arrays."""
    if isinstance(left, Moment | Interval):
        return _with_times(sign, left, right)
    if not {type(left), type(right)} <= {int, float, np.ndarray}:
        raise StatementError(f"`{sign}` needs two numbers")
    if sign != "/":
        result = left + right if sign == "+" else left - right if sign == "-" else left * right
    elif np.any(right == 0):
        raise StatementError("division by 0")
    elif np.result_type(left, right).kind == "i":
        result = abs(left) // abs(right) * (1 - 2 * ((left < 0) != (right < 0)))
    else:
        result = left / right
    return int64(result) if type(result) is int else result


def _with_times(sign: str, left: Moment | Interval, right: Any) -> Moment | Interval:
    kinds = type(left), sign, type(right)
    if kinds == (Moment, "-", Moment):
        return Interval(left.ns - right.ns)
    if kinds == (Interval, "+", Moment):
        return Moment(left.ns + right.ns)
    if sign in "+-" and isinstance(right, Interval):
        return type(left)(left.ns + right.ns if sign == "+" else left.ns - right.ns)
    raise StatementError("times and durations can only be added and subtracted")
