"""Reads YAML into nodes that remember their file and line, and expands `${...}` references."""

import contextlib
import logging
import os
import re
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import TypeAlias

import yaml

from racktel.errors import BadData, ConfigError
from racktel.system.textfile import read_text

MAX_FILE_BYTES = 4 * 2**20
MAX_DEPTH = 32
MAX_NODES = 500_000  # counted after aliases are expanded

_REFERENCE = re.compile(r"\$\$|\$\{([^{}]*)\}")
_VARIABLE = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")
_QUOTE_IT = "a stray alias, anchor or tag; quote a value that starts with *, & or !"
_log = logging.getLogger("racktel.config")
_unset: ContextVar[dict[str, list[str]]] = ContextVar("unset")  # by variable, where it is used

Content: TypeAlias = "str | list[Node] | dict[str, Node] | None"


@dataclass(frozen=True, slots=True)
class Node:
    """A scalar stays text until a setting says what it is, so `0123` can be a password."""

    content: Content
    where: str  # file:line
    quoted: bool = False
    literal: bool = False  # the result of a reference, which is not expanded again

    def error(self, path: str, message: str) -> ConfigError:
        if isinstance(self.content, str) and "\xa0" in self.content:  # it looks like a plain one
            message += " (it has a no-break space; type a plain one)"
        return ConfigError(
            f"{self.where}: {path}: {message}" if path else f"{self.where}: {message}"
        )


def read_document(path: str) -> Node:
    try:
        return parse_document(read_text(path, MAX_FILE_BYTES), path)
    except BadData as error:
        raise ConfigError(str(error)) from None


def parse_document(text: str, name: str) -> Node:
    try:
        root = yaml.compose(text, yaml.SafeLoader)
    except yaml.MarkedYAMLError as error:
        # PyYAML's own text quotes the line, which may hold a password.
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        problem = ", ".join(filter(None, (error.context, error.problem)))
        if re.search(r"\b(alias|anchor|tag)\b", problem):  # and so may the name of one of these
            problem = _QUOTE_IT
        elif "'\\t'" in problem:
            problem += " (indent with spaces, not tabs)"
        elif "'`'" in problem and re.search(r"^\s*```", text, re.MULTILINE):
            problem += " (remove the ``` lines around it)"
        elif (place := text.find("\xa0")) >= 0:
            spaced = text.count("\n", 0, place) + 1
            problem += f" (line {spaced} has a no-break space; type a plain one)"
        raise ConfigError(f"{name}:{line}: invalid YAML: {problem}") from None
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise ConfigError(f"{name}:{line}: a control character; save the file as UTF-8") from None
    except (ValueError, OverflowError):  # from an escape such as \UFFFFFFFF
        raise ConfigError(f"{name}: invalid YAML: a bad \\ escape; use single quotes") from None
    except RecursionError:
        raise ConfigError(f"{name}: nested more than {MAX_DEPTH} levels deep") from None
    if root is None:
        return Node(None, f"{name}:1")
    return _Converter(name).convert(root, root.start_mark.line, 0)


class _Converter:
    def __init__(self, name: str) -> None:
        self._name = name
        self._nodes = 0

    def convert(self, node: yaml.Node, line: int, depth: int) -> Node:
        where = f"{self._name}:{line + 1}"
        self._nodes += 1
        if depth > MAX_DEPTH:
            raise ConfigError(f"{where}: nested more than {MAX_DEPTH} levels deep")
        if self._nodes > MAX_NODES:
            raise ConfigError(f"{where}: more than {MAX_NODES:,} values")
        if not node.tag.startswith("tag:yaml.org,2002:") or _is_bare_anchor(node):
            raise ConfigError(f"{where}: invalid YAML: {_QUOTE_IT}")
        if isinstance(node, yaml.ScalarNode):
            return Node(None if node.tag.endswith(":null") else node.value, where, bool(node.style))
        if isinstance(node, yaml.SequenceNode):
            return Node([self.convert(n, n.start_mark.line, depth + 1) for n in node.value], where)
        inherited: dict[str, Node] = {}
        own: dict[str, Node] = {}
        for key, value in node.value:
            child = self.convert(value, key.start_mark.line, depth + 1)
            if not isinstance(key, yaml.ScalarNode):
                raise child.error("", "a key must be plain text; quote a value that has braces")
            if key.tag.endswith(":merge"):
                for base in child.content if isinstance(child.content, list) else [child]:
                    if not isinstance(base.content, dict):
                        raise child.error("", "`<<` takes a mapping")
                    inherited = base.content | inherited
            elif key.value in own:
                raise child.error("", f"`{key.value}` is given twice (also {own[key.value].where})")
            else:
                own[key.value] = child
        return Node(inherited | own, where)


def _is_bare_anchor(node: yaml.Node) -> bool:
    """YAML reads `password: &x7` as an empty value that is named x7."""
    is_empty = isinstance(node, yaml.ScalarNode) and not node.value and not node.style
    return is_empty and node.end_mark.index > node.start_mark.index


def merge(base: Node, override: Node) -> Node:
    """Mappings merge key by key; anything else that is given replaces."""
    if override.content is None and isinstance(base.content, dict):
        return base
    if not (isinstance(base.content, dict) and isinstance(override.content, dict)):
        return override
    merged = dict(base.content)
    for key, child in override.content.items():
        merged[key] = merge(merged[key], child) if key in merged else child
    return Node(merged, override.where)


def is_reference(node: Node) -> bool:
    """Whether the whole value is one reference, which may then stand for a list or mapping."""
    if node.literal or not isinstance(node.content, str):
        return False
    return node.content != "$$" and _REFERENCE.fullmatch(node.content) is not None


def variables(node: Node) -> list[str]:
    """The names of the variables that a node, or anything under it, refers to."""
    if isinstance(node.content, list | dict):
        children = node.content.values() if isinstance(node.content, dict) else node.content
        return list(dict.fromkeys(name for child in children for name in variables(child)))
    text = "" if node.literal else (node.content or "").replace("$$", "")
    return re.findall(r"\$\{(?:env:)?(\w+)(?::-|\})", text)


def expand(node: Node, path: str) -> str:
    """A scalar's text with its references replaced."""
    text = node.content if isinstance(node.content, str) else ""
    if node.literal:
        return text
    if "${" in _REFERENCE.sub(" ", text):
        raise node.error(path, "a reference is not closed, or holds another; $$ is a plain $")
    return _REFERENCE.sub(lambda m: "$" if m[1] is None else _resolve(m[1], node, path), text)


def expand_to_node(node: Node, path: str) -> Node:
    """What a whole-value reference holds, read as YAML."""
    return literal(parse_document(expand(node, path), f"{node.where}: {node.content}"))


def literal(node: Node) -> Node:
    """With `${...}` as plain text throughout."""
    content = node.content
    if isinstance(content, list):
        content = [literal(child) for child in content]
    elif isinstance(content, dict):
        content = {key: literal(child) for key, child in content.items()}
    return replace(node, content=content, literal=True)


def _resolve(reference: str, node: Node, path: str) -> str:
    scheme, colon, rest = reference.partition(":")
    if not colon or rest.startswith("-"):
        scheme, rest = "env", reference
    if scheme == "yaml":
        return rest
    if scheme == "file":
        try:
            return read_text(rest, MAX_FILE_BYTES).rstrip("\n")
        except BadData as error:
            raise node.error(path, str(error)) from None
    name, has_default, default = rest.partition(":-")
    if scheme != "env" or not _VARIABLE.fullmatch(name):
        raise node.error(path, "a reference is ${env:NAME} or ${file:PATH}; write $$ for a plain $")
    if name not in os.environ and not has_default:
        with unset_variables_reported():
            _unset.get().setdefault(name, []).append(f"{node.where}: {path}")
    return os.environ.get(name, default)


@contextlib.contextmanager
def unset_variables_reported() -> Iterator[None]:
    """At the end of the outermost block, one warning for each variable that was missed."""
    if _unset.get(None) is not None:
        yield
        return
    token = _unset.set({})
    try:
        yield
    finally:
        for name, places in _unset.get().items():
            more = f" in {count} places" if (count := len(set(places))) > 1 else ""
            _log.warning("%s: the variable %s is not set, so it is empty%s", places[0], name, more)
        _unset.reset(token)
