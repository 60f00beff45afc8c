"""The pieces of Prometheus's text format."""

import re

import msgspec
import numpy as np
from numpy.typing import NDArray

from racktel.formats.labels import Labels
from racktel.formats.names import LEGACY_METRIC_NAME
from racktel.formats.samples import Family, format_bound

_LEGACY_LABEL_NAME = re.compile(r"[a-zA-Z_][a-zA-Z0-9_]*")


def _escaped(text: str) -> str:
    return text.replace("\\", "\\\\").replace("\n", "\\n")


def _quoted(text: str) -> str:
    return '"' + _escaped(text).replace('"', '\\"') + '"'


def _encoded(text: str) -> bytes:
    return text.encode(errors="replace")


def family_header(family: Family) -> bytes:
    name = family.name if LEGACY_METRIC_NAME.fullmatch(family.name) else _quoted(family.name)
    return _encoded(f"# HELP {name} {_escaped(family.help)}\n# TYPE {name} {family.type}\n")


def label_text(labels: Labels) -> str:
    return ",".join(
        f"{name if _LEGACY_LABEL_NAME.fullmatch(name) else _quoted(name)}={_quoted(value)}"
        for name, value in labels
    )


def line_head(name: str, labels: Labels, more_follow: bool) -> bytes:
    """A line up to its resource's labels, which `line_middle` adds."""
    opening, inside = (name, []) if LEGACY_METRIC_NAME.fullmatch(name) else ("", [_quoted(name)])
    inside += [label_text(labels)] if labels else []
    if more_follow:
        return _encoded(opening + "{" + ",".join([*inside, ""]))
    return _encoded(opening + "{" + ",".join(inside) + "}" if inside else opening)


def line_middle(labels: Labels) -> bytes:
    return _encoded(label_text(labels) + "} ") if labels else b" "


def value_texts(values: NDArray[np.float64]) -> list[bytes]:
    """A JSON encoder prints the shortest exact digits several times faster than `repr`."""
    if not len(values):
        return []
    text = msgspec.json.encode(values.tolist())[1:-1] + b","
    texts = text.replace(b".0,", b",").split(b",")[:-1]
    for index in np.flatnonzero(~np.isfinite(values)).tolist():
        texts[index] = format_bound(float(values[index])).encode()
    return texts
