"""Typed, documented settings. Validation and the reference both come from these classes."""

import copy
import dataclasses
import re
from collections.abc import Iterable, Sequence
from typing import Any, ClassVar, Generic, NewType, TypeVar, dataclass_transform, get_args

Duration = NewType("Duration", float)  # seconds; written with a unit, as in 1m30s
ByteSize = NewType("ByteSize", int)  # bytes; written as a number or with a unit, as in 64MiB

_SECONDS = {"ns": 1e-9, "us": 1e-6, "µs": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "h": 3600, "d": 86400}
_DURATION_PART = r"(\d{1,12}(?:\.\d*)?|\.\d+) *(ns|us|µs|ms|s|m|h|d) *"
_BYTES = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "t": 10**12}
_BYTES |= {"ki": 2**10, "mi": 2**20, "gi": 2**30, "ti": 2**40}


class Secret:
    """A password or token. It prints as a mask; `reveal` gives the text."""

    __slots__ = ("_text",)

    def __init__(self, text: str = "") -> None:
        self._text = text

    def reveal(self) -> str:
        return self._text

    def __bool__(self) -> bool:
        return bool(self._text)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Secret) and self._text == other._text

    def __hash__(self) -> int:
        return hash(self._text)

    def __repr__(self) -> str:
        return "[hidden]"


def setting(doc: str, *, default: Any = dataclasses.MISSING) -> Any:
    """Declare a key. Without a default it is required."""
    if default is dataclasses.MISSING:
        return dataclasses.field(metadata={"doc": doc})
    return dataclasses.field(default_factory=lambda: copy.copy(default), metadata={"doc": doc})


def unhonoured(instead: str, *, default: Any, unless: Sequence[Any] = ()) -> Any:
    """Declare a key of the Go Collector's that is accepted but not obeyed.

    A file that sets it is warned with `instead`, a clause that says what happens. `unless` are
    the values that ask for what happens anyway.
    """
    metadata = {"doc": f"Not honoured: {instead}.", "instead": instead, "unless": unless}
    return dataclasses.field(default_factory=lambda: copy.copy(default), metadata=metadata)


@dataclass_transform(
    kw_only_default=True, frozen_default=True, field_specifiers=(setting, unhonoured)
)
class _FrozenDataclass:
    def __init_subclass__(cls) -> None:
        dataclasses.dataclass(frozen=True, kw_only=True)(cls)


class Settings(_FrozenDataclass):
    """Base of all settings. Check further rules in `check`, raising ValueError."""

    def __post_init__(self) -> None:
        self.check()

    def check(self) -> None:
        pass

    def unhonoured_keys(self) -> Iterable[tuple[str, str]]:
        """Keys that are not obeyed with these values, each with what happens instead."""
        return ()


S = TypeVar("S", bound=Settings)


class Configurable(Generic[S]):
    """A subclass names its settings as the type argument: `class Mine(Source[MySettings])`."""

    settings_class: ClassVar[type[Settings]] = Settings

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        for base in cls.__dict__.get("__orig_bases__", ()):
            for argument in get_args(base):
                if isinstance(argument, type) and issubclass(argument, Settings):
                    cls.settings_class = argument


def parse_duration(text: str) -> Duration:
    text = text.strip().lower()
    if text != "0" and (len(text) > 100 or not re.fullmatch(f"({_DURATION_PART})+", text)):
        raise ValueError("expected a duration with a unit, such as 500ms, 10s or 1m30s")
    parts = re.findall(_DURATION_PART, text)
    return Duration(float(sum(float(number) * _SECONDS[unit] for number, unit in parts)))


def parse_byte_size(text: str) -> ByteSize:
    found = re.fullmatch(r"(\d{1,18}(?:\.\d+)?) *([kmgt]i?)?b?", text.strip().lower())
    if not found:
        raise ValueError("expected a size, such as 1048576, 64MiB or 2GB")
    return ByteSize(int(float(found[1]) * _BYTES[found[2] or ""]))
