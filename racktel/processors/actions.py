"""The actions of the `resource` and `attributes` processors."""

import hashlib
import math
import struct
from collections.abc import Mapping, Sequence
from typing import Any, Literal

from racktel.api import Settings, setting
from racktel.model.attributes import Value, as_text
from racktel.model.patterns import pattern

_CONTEXT_KEYS = ("client.address", "auth.username", "auth.subject")
_SETTING = ("insert", "update", "upsert")

Known = tuple[str, ...]  # for each action, what its `from_context` gave


class Action(Settings):
    action: Literal["insert", "update", "upsert", "delete", "hash", "extract", "convert"] = setting(
        "`insert` sets the attribute if absent, `update` if present, `upsert` always."
    )
    key: str = setting("The attribute.", default="")
    value: Any = setting("Its new value. An empty one sets nothing.", default=None)
    from_attribute: str = setting("Take the value from this attribute.", default="")
    from_context: str = setting(
        "Take it from the request: `client.address`, `auth.username`, `auth.subject` or "
        "`metadata.<header>`. If that is missing, `update` and `upsert` remove the attribute.",
        default="",
    )
    default_value: Any = setting("Used when the value is empty or missing.", default=None)
    pattern: str = setting(
        "For `delete` and `hash`, matches keys. For `extract`, its named groups become attributes.",
        default="",
    )
    converted_type: Literal["int", "double", "string"] | None = setting(
        "For `convert`.", default=None
    )

    def check(self) -> None:
        name = f"`{self.action}`"
        if not self.key and not (self.pattern and self.action in ("delete", "hash")):
            raise ValueError(f"{name} needs a `key`")
        if isinstance(self.value, list | dict) or isinstance(self.default_value, list | dict):
            raise ValueError(f"{name} needs a single `value`")
        sources = (self.value is not None) + bool(self.from_attribute) + bool(self.from_context)
        if sources > (self.action in _SETTING):
            limit = "only one" if self.action in _SETTING else "none"
            raise ValueError(f"{name} takes {limit} of `value`, `from_attribute`, `from_context`")
        if self.from_context not in ("", *_CONTEXT_KEYS) and not self.from_context.startswith(
            "metadata."
        ):
            raise ValueError(f"`from_context` is {', '.join(_CONTEXT_KEYS)} or metadata.<header>")
        if self.pattern and self.action not in ("delete", "hash", "extract"):
            raise ValueError(f"{name} takes no `pattern`")
        groups = pattern(self.pattern).groupindex if self.pattern else {}
        if self.action == "extract" and not groups:
            raise ValueError("`extract` needs a `pattern` with named groups, as in (?P<rack>r\\d+)")
        if (self.action == "convert") != bool(self.converted_type):
            raise ValueError("`convert` and `converted_type` go together")


def from_origin(actions: Sequence[Action], origin: Mapping[str, str]) -> Known:
    return tuple(origin.get(step.from_context.lower(), "") for step in actions)


def apply(actions: Sequence[Action], known: Known, attributes: dict[str, Value]) -> None:
    for step, from_request in zip(actions, known, strict=True):
        if step.action in _SETTING:
            _set(step, from_request, attributes)
        elif step.action in ("delete", "hash"):
            for key in list(attributes):
                if key == step.key or (step.pattern and pattern(step.pattern).search(key)):
                    if step.action == "delete":
                        del attributes[key]
                    else:
                        attributes[key] = _hashed(attributes[key])
        elif step.key not in attributes:
            continue
        elif step.action == "convert":
            attributes[step.key] = _converted(attributes[step.key], step.converted_type)
        elif isinstance(text := attributes[step.key], str):
            if found := pattern(step.pattern).search(text):
                attributes |= {key: part for key, part in found.groupdict().items() if part}


def _set(step: Action, from_request: str, attributes: dict[str, Value]) -> None:
    if step.action != "upsert" and (step.key in attributes) != (step.action == "update"):
        return
    given = attributes.get(step.from_attribute) if step.from_attribute else step.value
    for value in (from_request, given, step.default_value):
        if value not in (None, ""):
            attributes[step.key] = value
            return
    if step.from_context:  # or a sender with no identity would keep the one it claimed
        attributes.pop(step.key, None)


def _hashed(value: Value) -> str:
    """SHA-256 of the same bytes as the Collector hashes."""
    if isinstance(value, bool):
        raw = bytes([value])
    elif isinstance(value, int | float):
        raw = struct.pack("<q" if isinstance(value, int) else "<d", value)
    else:
        raw = as_text(value).encode()
    return hashlib.sha256(raw).hexdigest()


def _converted(value: Value, kind: str | None) -> Value:
    """A value that does not convert stays as it is."""
    if kind == "string":
        return as_text(value)
    if not isinstance(value, str | int | float):
        return value
    try:
        number = int(value) if kind == "int" else float(value)
    except (ValueError, OverflowError):
        return value
    fits = -(2**63) <= number < 2**63 if kind == "int" else math.isfinite(number)
    return number if fits else value
