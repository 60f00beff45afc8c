"""Turns nodes into the types that a settings class declares."""

import dataclasses
import difflib
import math
import os
import re
import types
from collections.abc import Callable, Iterable
from functools import cache
from typing import Any, Literal, TypeVar, Union, cast, get_args, get_origin, get_type_hints

from racktel.config.document import Node, expand, expand_to_node, is_reference, variables
from racktel.config.mistakes import Mistakes
from racktel.config.settings import (
    ByteSize,
    Duration,
    Secret,
    Settings,
    parse_byte_size,
    parse_duration,
)
from racktel.errors import ConfigError

T = TypeVar("T")

_BOOLEANS = dict.fromkeys(("true", "yes", "on", "1"), True)
_BOOLEANS |= dict.fromkeys(("false", "no", "off", "0"), False)


def bind(node: Node, kind: type[T], path: str) -> T:
    """Raises ConfigError with the file, line and path of the key that is wrong."""
    bound: T = _bind(node, kind, path)
    return bound


def suggest(word: str, known: Iterable[str]) -> str:
    """The nearest right word, or else all of them."""
    choices = sorted(known)
    near = difflib.get_close_matches(word.lower(), choices, 1, 0.6)
    if near:
        return f"did you mean `{near[0]}`?"
    return f"expected one of: {', '.join(choices)}" if choices else "none is expected here"


def mapping(node: Node, path: str, keys: Iterable[str] | None = None) -> dict[str, Node]:
    """The children of a mapping, which may be empty, and may have only `keys`."""
    if is_reference(node):
        node = expand_to_node(node, path)
    if node.content is None:
        return {}
    if not isinstance(node.content, dict):
        raise node.error(path, "expected a mapping of `key: value` lines")
    if keys is not None:
        mistakes = Mistakes()
        known_keys(node, path, keys, mistakes)
        mistakes.raise_any()
    return node.content


def known_keys(node: Node, path: str, keys: Iterable[str], mistakes: Mistakes) -> dict[str, Node]:
    """The children of a mapping that are among `keys`. Each other one is a mistake."""
    known, children = set(keys), mapping(node, path)
    for key, child in children.items():
        if key not in known and (glued := re.match(r"(\w+)[:=]", key)):  # a value follows
            mistakes.add(child.error(path, f"write a colon and a space after `{glued[1]}`"))
        elif key not in known:
            mistakes.add(child.error(path, f"unknown key `{key}`; {suggest(key, known)}"))
    return {key: child for key, child in children.items() if key in known}


def field_types(kind: type[Settings]) -> dict[str, Any]:
    return _field_types(cast(Any, kind))


@cache
def _field_types(kind: type[Settings]) -> dict[str, Any]:
    hints = get_type_hints(kind)
    return {field.name: hints[field.name] for field in dataclasses.fields(kind)}


def is_settings(kind: object) -> bool:
    return isinstance(kind, type) and issubclass(kind, Settings)


def _bind(node: Node, kind: Any, path: str) -> Any:
    origin = get_origin(kind)
    if kind is Any:
        return _untyped(node, path)
    if origin in (Union, types.UnionType):
        return _union(node, get_args(kind), path)
    if is_settings(kind):
        return _settings(node, kind, path)
    if origin is dict:
        children = mapping(node, path)
        places = [(child, f"{path}.{key}") for key, child in children.items()]
        return dict(zip(children, _bind_each(places, get_args(kind)[1]), strict=True))
    if origin is list:
        places = [(child, f"{path}[{i}]") for i, child in enumerate(sequence(node, path))]
        return _bind_each(places, get_args(kind)[0])
    if isinstance(node.content, list | dict):
        raise node.error(path, "expected a single value; quote text that has brackets or braces")
    text = expand(node, path)
    try:
        return _choice(text, get_args(kind)) if origin is Literal else _SCALARS[kind](text)
    except ValueError as error:
        # A reference under the wrong key may well hold a password.
        written = node.content or ""
        found = f"`{text[:60]}`" if text == written else f"the value of `{written[:60]}`"
        raise node.error(path, f"{error}; found {found if text else 'nothing'}") from None


def _bind_each(places: list[tuple[Node, str]], kind: Any) -> list[Any]:
    values, mistakes = [], Mistakes()
    for node, path in places:
        with mistakes.noting():
            values.append(_bind(node, kind, path))
    mistakes.raise_any()
    return values


def sequence(node: Node, path: str) -> list[Node]:
    """The items of a list. One value stands for a list of one."""
    if is_reference(node):
        try:
            expanded = expand_to_node(node, path)
        except ConfigError:
            if re.search(r"\n|^\s*\[[^]]*$|^\s*\[.*[,\]]\s*$", expand(node, path)):
                raise  # it is meant as a list
            expanded = node  # one item that is not YAML, such as * or [::1]:4317
        if expanded.content is None or isinstance(expanded.content, list):
            node = expanded
    if node.content is None:
        return []
    return node.content if isinstance(node.content, list) else [node]


def _settings(node: Node, kind: type[Settings], path: str) -> Settings:
    kinds, mistakes = field_types(kind), Mistakes()
    # The field of a key that is a Python keyword, such as `if`, ends in an underscore.
    given = known_keys(node, path, (name.removesuffix("_") for name in kinds), mistakes)
    has_unknown_keys = bool(mistakes)
    values = {}
    for field in dataclasses.fields(kind):
        key = field.name.removesuffix("_")
        child, wanted = given.get(key), kinds[field.name]
        required = field.default is field.default_factory is dataclasses.MISSING
        # An empty value means the default, but an empty block switches its part on.
        is_block = any(map(is_settings, (wanted, *get_args(wanted)))) and not _is_list(wanted)
        if child is not None and (child.content is not None or is_block):
            with mistakes.noting():
                values[field.name] = _bind(child, wanted, f"{path}.{key}".lstrip("."))
        elif required and not has_unknown_keys:  # or it is likely the one that was misspelt
            mistakes.add(node.error(path, f"`{key}` is required: {field.metadata.get('doc', '')}"))
    mistakes.raise_any()
    try:
        return kind(**values)
    except ValueError as error:
        # With a built-in tier the user wrote a variable, and has never seen the file.
        used = ", ".join(name for name in variables(node) if name in os.environ)
        raise node.error(path, f"{error} (check {used})" if used else str(error)) from None


def _is_list(kind: Any) -> bool:
    return get_origin(kind) is list


def _union(node: Node, options: tuple[Any, ...], path: str) -> Any:
    """Picks the option by the node's shape. An empty scalar is None where None is allowed."""
    real = [option for option in options if option is not type(None)]
    blocks = [option for option in real if is_settings(option) or get_origin(option) is dict]
    lists = [option for option in real if _is_list(option)]
    scalars = [option for option in real if option not in blocks + lists]
    if len(blocks) > 1 and all(is_settings(b) and "type" in field_types(b) for b in blocks):
        fitting = [of_type(node, blocks, path)]
    elif isinstance(node.content, list):
        fitting = lists
    elif isinstance(node.content, str):
        if len(real) < len(options) and str not in real and not expand(node, path):
            return None
        fitting = scalars
    else:
        fitting = blocks
    return _bind(node, (fitting or real)[0], path)


def of_type(node: Node, options: list[Any], path: str) -> Any:
    """Of several kinds of block, each with `type: Literal[...]`, the one that the node names."""
    by_type = {name: kind for kind in options for name in get_args(field_types(kind)["type"])}
    written = mapping(node, path).get("type")
    if written is None:
        raise node.error(path, f"`type` is required; {suggest('', by_type)}")
    name = bind(written, str, f"{path}.type").strip().lower()
    if name not in by_type:
        raise written.error(path, f"the type `{name}` is not supported; {suggest(name, by_type)}")
    return by_type[name]


def _untyped(node: Node, path: str) -> Any:
    if isinstance(node.content, list):
        return [_untyped(child, path) for child in node.content]
    if isinstance(node.content, dict):
        return {key: _untyped(child, f"{path}.{key}") for key, child in node.content.items()}
    if node.content is None:
        return None
    text = expand(node, path)
    if node.quoted:
        return text
    if text.lower() in ("true", "false"):
        return text.lower() == "true"
    if re.fullmatch(r"0|-?[1-9][0-9]{0,17}", text):
        return int(text)
    return float(text) if re.fullmatch(r"-?[0-9]+\.[0-9]+([eE][-+]?[0-9]+)?", text) else text


def _choice(text: str, choices: tuple[str, ...]) -> str:
    for choice in choices:
        if choice.lower() == text.strip().lower():
            return choice
    raise ValueError(f"expected one of: {', '.join(choices)}")


def _boolean(text: str) -> bool:
    if text.strip().lower() not in _BOOLEANS:
        raise ValueError("expected true or false")
    return _BOOLEANS[text.strip().lower()]


def _integer(text: str) -> int:
    try:
        return int(text, 16 if text.strip().lower().startswith("0x") else 10)
    except ValueError:
        raise ValueError("expected a whole number") from None


def _number(text: str) -> float:
    try:
        if math.isfinite(float(text)):
            return float(text)
    except ValueError:
        pass
    raise ValueError("expected a number")


_SCALARS: dict[Any, Callable[[str], Any]] = {
    str: str,
    Secret: Secret,
    bool: _boolean,
    int: _integer,
    float: _number,
    Duration: parse_duration,
    ByteSize: parse_byte_size,
}
