"""Describes the installed components from their settings classes and metric tables."""

import dataclasses
import inspect
import json
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple, get_args, get_origin

from racktel.config.bind import field_types, is_settings
from racktel.config.settings import ByteSize, Duration, Secret, Settings
from racktel.engine.delivery.exporter import PushSettings
from racktel.engine.polling.poller import HEALTH_METRICS
from racktel.errors import ConfigError
from racktel.formats.names import Naming
from racktel.model.series import Kind, Metric
from racktel.net.http_server import IntakeSettings, ListenerSettings
from racktel.net.tls import ClientTls, ServerTls
from racktel.system import registry

Row = tuple[str, ...]

_TYPE_NAMES: dict[Any, str] = {str: "text", int: "integer", float: "number", bool: "boolean"}
_TYPE_NAMES |= {Duration: "duration", ByteSize: "size", Secret: "secret", Any: "any"}
_SETTING_COLUMNS = ("Key", "Type", "Default", "Meaning")
_METRIC_COLUMNS = ("Prometheus name", "Type", "Labels", "Meaning")
_SHARED: dict[type[Settings], str] = {  # a class stands before its bases
    PushSettings: "Push exporters",
    IntakeSettings: "HTTP receivers",
    ListenerSettings: "HTTP listeners",
    ClientTls: "TLS clients",
    ServerTls: "TLS listeners",
}


class ReferenceEntry(NamedTuple):
    section: str
    names: list[str]  # the first is the usual one, the rest are aliases
    summary: str
    settings: list[Row]
    metrics: list[Row]


def entries(fold: bool = False) -> list[ReferenceEntry]:
    found: dict[object, ReferenceEntry] = {}
    for section in registry.SECTIONS:
        for name in registry.names(section):
            try:
                kind = registry.load(section, name)
            except ConfigError as error:
                found[section, name] = ReferenceEntry(section, [name], str(error), [], [])
                continue
            if kind not in found:
                settings = list(_setting_rows(kind.settings_class, None, "", fold))
                metrics = [_metric_row(metric) for metric in kind.metrics]
                found[kind] = ReferenceEntry(
                    section, [], inspect.getdoc(kind) or name, settings, metrics
                )
            found[kind].names.append(name)
            found[kind].names.sort(key=lambda alias: "_" not in alias)
    return list(found.values())


def _setting_rows(
    kind: type[Settings], defaults: Settings | None, prefix: str, fold: bool
) -> Iterator[Row]:
    """With `fold`, the keys of a shared group become one row that points to it."""
    groups = [group for group in _SHARED if fold and issubclass(kind, group)][:1]
    shared = {field for group in groups for field in dataclasses.fields(group)}
    for field in dataclasses.fields(kind):
        if field in shared:
            continue
        wanted = field_types(kind)[field.name]
        default: Any = field.default_factory() if callable(field.default_factory) else field.default
        default = getattr(defaults, field.name, default)
        key = prefix + field.name
        yield key, _type_name(wanted), _default(default, wanted), field.metadata.get("doc", "")
        for inner in filter(is_settings, (wanted, *get_args(wanted))):
            step = {list: "[].", dict: ".*."}.get(get_origin(wanted), ".")
            own = default if isinstance(default, inner) else None
            yield from _setting_rows(inner, own, key + step, fold)
    for title in (_SHARED[group] for group in groups):
        yield f"{prefix}*", "", "", f"The keys of [{title}](#{title.lower().replace(' ', '-')})."


def _type_name(kind: Any) -> str:
    origin, arguments = get_origin(kind), get_args(kind)
    if origin is Literal:
        return ", ".join(arguments)
    if origin in (list, dict):
        return f"{'list' if origin is list else 'map'} of {_type_name(arguments[-1])}"
    if origin:
        return " or ".join(_type_name(option) for option in arguments if option is not type(None))
    return _TYPE_NAMES.get(kind, "block")


def _default(value: Any, kind: Any) -> str:
    if value is dataclasses.MISSING:
        return "required"
    if value is None or isinstance(value, Settings | Secret) or value in ("", [], {}):
        return ""
    if kind is Duration:
        return f"{value:g}s"
    if kind is ByteSize and value and value % 2**20 == 0:
        return f"{value // 2**20}MiB"
    return value if isinstance(value, str) else json.dumps(value, default=lambda _: "...")


def _metric_row(metric: Metric) -> Row:
    kind = "counter" if metric.monotonic else "gauge" if metric.kind <= Kind.SUM else "histogram"
    return Naming().metric(metric) or metric.name, kind, metric.labels, metric.description


def plain(entry: ReferenceEntry) -> str:
    lines = [f"{entry.section}.{entry.names[0]}: {entry.summary}", "", "Settings:"]
    for key, kind, default, meaning in entry.settings:
        lines += [f"  {key} ({'; '.join(filter(None, (kind, default)))})", f"      {meaning}"]
    lines += ["", "Metrics:"] if entry.metrics else []
    for name, kind, labels, meaning in entry.metrics:
        lines += [f"  {name} ({'; '.join(filter(None, (kind, labels)))})", f"      {meaning}"]
    return "\n".join(lines) + "\n"


def markdown() -> str:
    all_entries = entries(fold=True)
    lines = ["# Components and metrics", "", "Generated from the code by `make docs`.", ""]
    lines += ["Every polled source reports these for each of its targets:", ""]
    lines += _table(_METRIC_COLUMNS, [_metric_row(metric) for metric in HEALTH_METRICS])
    for section in dict.fromkeys(entry.section for entry in all_entries):
        lines += [f"## {section.capitalize()}", ""]
        for entry in (entry for entry in all_entries if entry.section == section):
            aliases = "".join(f" Also called `{alias}`." for alias in entry.names[1:])
            lines += [f"### {entry.names[0]}", "", entry.summary + aliases, ""]
            lines += _table(_SETTING_COLUMNS, entry.settings) + _table(
                _METRIC_COLUMNS, entry.metrics
            )
    lines += ["## Shared keys", ""]
    for group, title in _SHARED.items():
        lines += [f"### {title}", ""]
        lines += _table(_SETTING_COLUMNS, list(_setting_rows(group, None, "", False)))
    return "\n".join(lines)


def _table(columns: Row, rows: list[Row]) -> list[str]:
    if not rows:
        return []
    cells = [columns, ("---",) * len(columns), *((f"`{row[0]}`", *row[1:]) for row in rows)]
    return [*("| " + " | ".join(map(_cell, row)) + " |" for row in cells), ""]


def _cell(text: str) -> str:
    """A regular expression can look like the end of a cell, or like a link."""
    return text.replace("|", "\\|").replace("](?", "]\\(?")
