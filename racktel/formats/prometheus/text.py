"""The pieces of Prometheus's text format."""

import re
from collections.abc import Iterable
from functools import cache

import msgspec
import numpy as np
from numpy.typing import NDArray

from racktel.formats.labels import Labels
from racktel.formats.names import LEGACY_METRIC_NAME
from racktel.formats.samples import Family, Sample, format_bound

_TOTAL = "_total"
_LEGACY_LABEL_NAME = re.compile(r"[a-zA-Z_][a-zA-Z0-9_]*")


def _escaped(text: str) -> str:
    return text.replace("\\", "\\\\").replace("\n", "\\n")


def _quoted(text: str) -> str:
    return '"' + _escaped(text).replace('"', '\\"') + '"'


def _encoded(text: str) -> bytes:
    return text.encode(errors="replace")


def family_header(family: Family, open_metrics: bool = False) -> bytes:
    name, kind, help = family.name, family.type, _escaped(family.help)
    if open_metrics:
        help = help.replace('"', '\\"')
        if kind == "counter":
            name, kind = (
                (name[: -len(_TOTAL)], kind) if takes_exemplars(family) else (name, "unknown")
            )
    name = name if LEGACY_METRIC_NAME.fullmatch(name) else _quoted(name)
    return _encoded(f"# HELP {name} {help}\n# TYPE {name} {kind}\n")


def takes_exemplars(family: Family) -> bool:
    """OpenMetrics knows a counter by its suffix, and an exemplar on another fails the scrape."""
    return family.type == "histogram" or family.name[1:].endswith(_TOTAL)


def exemplar_text(labels: Labels, value: float, time_ns: int) -> bytes:
    """The end of a sample's line."""
    return _encoded(f" # {{{','.join(map(_pair_text, labels))}}} {value!r} {time_ns / 1e9:.3f}\n")


def _pair_text(pair: tuple[str, str]) -> str:
    name, value = pair
    return f"{name if _LEGACY_LABEL_NAME.fullmatch(name) else _quoted(name)}={_quoted(value)}"


def line_heads(samples: Iterable[Sample], more_follow: bool) -> list[bytes]:
    """Each line up to its resource's labels, which `line_middle` adds."""
    pair_text = cache(_pair_text)  # neighbouring lines share most of their labels
    return [_line_head(name, map(pair_text, labels), more_follow) for _, name, labels in samples]


def _line_head(name: str, labels: Iterable[str], more_follow: bool) -> bytes:
    opening, inside = (name, []) if LEGACY_METRIC_NAME.fullmatch(name) else ("", [_quoted(name)])
    inside += labels
    if more_follow:
        return _encoded(opening + "{" + ",".join([*inside, ""]))
    return _encoded(opening + "{" + ",".join(inside) + "}" if inside else opening)


def line_middle(labels: Labels) -> bytes:
    return _encoded(",".join(map(_pair_text, labels)) + "} ") if labels else b" "


def value_texts(values: NDArray[np.float64]) -> list[bytes]:
    """A JSON encoder prints the shortest exact digits several times faster than `repr`."""
    if not len(values):
        return []
    text = msgspec.json.encode(values.tolist())[1:-1] + b","
    texts = text.replace(b".0,", b",").split(b",")[:-1]
    for index in np.flatnonzero(~np.isfinite(values)).tolist():
        texts[index] = format_bound(float(values[index])).encode()
    return texts
