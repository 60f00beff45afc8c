"""Finds components, commands, signals and findings by entry point, importing each on first use."""

from functools import cache
from importlib.metadata import EntryPoint, entry_points
from typing import Any

from racktel.errors import ConfigError

SECTIONS = ("receivers", "processors", "exporters", "extensions")


@cache
def _entry_points() -> dict[str, dict[str, EntryPoint]]:
    installed = entry_points()
    return {
        group: {entry.name: entry for entry in installed.select(group=f"racktel.{group}")}
        for group in (*SECTIONS, "commands", "signals", "findings")
    }


def names(group: str) -> list[str]:
    return sorted(_entry_points()[group])


def load(group: str, name: str) -> Any:
    entry = _entry_points()[group][name]
    try:
        return entry.load()
    except ImportError as error:
        # An entry point names its extra in brackets: "package.module:Class [extra]".
        if entry.extras and entry.dist:
            wanted = f"{entry.dist.name}[{','.join(entry.extras)}]"
            raise ConfigError(f"`{name}` needs an extra: pip install '{wanted}'") from None
        raise ConfigError(f"`{name}` is installed but cannot be imported: {error}") from None
