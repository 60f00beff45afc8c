"""A log record on its way through the operators, and the paths that name its parts."""

import re
from collections.abc import Hashable
from typing import Any, NamedTuple

from racktel.errors import BadData

MISSING: Any = object()

_STEP = re.compile(r"""\.([^.\[]+)|\["([^"]*)"\]|\['([^']*)'\]""")
_MAX_STEPS = 16


class ReadFrom(NamedTuple):
    """Where a source must begin again to read an entry a second time."""

    source: Hashable
    order: int  # rises within a source
    position: Any


class LogEntry:
    """Its maps are shared between entries, so they are replaced and never changed."""

    __slots__ = (
        "attributes", "body", "number", "read_from", "resource", "scope", "severity", "time_ns",
        "trace",
    )  # fmt: skip

    def __init__(
        self, body: Any, attributes: dict[str, Any], resource: dict[str, Any], read_from: ReadFrom
    ) -> None:
        self.body = body
        self.attributes = attributes
        self.resource = resource
        self.read_from = read_from
        self.time_ns = 0  # unknown
        self.severity: tuple[int, str] | None = None
        self.trace: tuple[bytes, bytes, bytes] | None = None  # trace id, span id and flags
        self.scope = ""
        self.number = 0  # restores the order where routes meet again


class EntryField:
    """A path such as `body`, `attributes.level` or `resource["host.name"]`."""

    def __init__(self, text: str, may_be_root: bool = False) -> None:
        found = re.match(r"(body|attributes|resource)((?:[.\[].*)?)$", text.strip(), re.S)
        if not found or _STEP.sub("", found[2]):
            raise ValueError(
                f"`{text[:80]}` is not a field such as `body`, `attributes.level` or "
                '`resource["host.name"]`'
            )
        self.text, self.root = text, found[1]
        self.keys = tuple("".join(step) for step in _STEP.findall(found[2]))
        if len(self.keys) > _MAX_STEPS:
            raise ValueError(f"a field has at most {_MAX_STEPS} steps")
        if not (self.keys or may_be_root or self.root == "body"):
            raise ValueError(f"name one key of `{self.root}`, as in `{self.root}.level`")

    def find(self, entry: LogEntry) -> Any:
        """The value, or MISSING."""
        value = getattr(entry, self.root)
        for key in self.keys:
            if type(value) is not dict:
                return MISSING
            value = value.get(key, MISSING)
        return value

    def get(self, entry: LogEntry) -> Any:
        value = getattr(entry, self.root)
        try:
            for key in self.keys:
                value = value[key]
        except (KeyError, TypeError):
            raise BadData(f"the record has no `{self.text}`") from None
        return value

    def text_of(self, entry: LogEntry) -> str:
        if type(value := self.get(entry)) is not str:
            raise BadData(f"`{self.text}` is not text")
        return value

    def set(self, entry: LogEntry, value: Any) -> None:
        """A map is merged into the one that is there."""
        if not self.keys and self.root != "body" and type(value) is not dict:
            raise BadData(f"`{self.root}` can only be set to a map")
        setattr(entry, self.root, _with(getattr(entry, self.root), self.keys, value))

    def take(self, entry: LogEntry) -> Any:
        """Removes the value and returns it."""
        value = self.get(entry)
        if self.keys:
            setattr(entry, self.root, _without(getattr(entry, self.root), self.keys))
        else:
            setattr(entry, self.root, None if self.root == "body" else {})
        return value


def _with(old: Any, keys: tuple[str, ...], value: Any) -> Any:
    if not keys:
        return old | value if type(old) is type(value) is dict else value
    changed = old.copy() if type(old) is dict else {}
    changed[keys[0]] = _with(changed.get(keys[0]), keys[1:], value)
    return changed


def _without(old: dict[str, Any], keys: tuple[str, ...]) -> dict[str, Any]:
    changed = old.copy()
    if len(keys) > 1:
        changed[keys[0]] = _without(old[keys[0]], keys[1:])
    else:
        del changed[keys[0]]
    return changed
