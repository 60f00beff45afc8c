"""From a metric's path to the name and labels that DAOS's own exporter gives it."""

import re
from typing import Literal, NamedTuple

from .tree import Path

Version = Literal["2.8", "2.6"]

_PREFIX_LABELS = {"tgt": "target", "xs": "xstream", "ctx": "context"}
_THREAD = re.compile(r"[0-9]{1,20}")


class Named(NamedTuple):
    name: str
    labels: tuple[tuple[str, str], ...]
    thread: str  # empty for a metric of the whole process


def name_of(path: Path, is_engine: bool, version: Version) -> Named:
    """`path` is below the process's root."""
    thread = ""
    if not is_engine and len(path) > 1 and _THREAD.fullmatch(path[0]):
        thread, path = path[0], path[1:]
    words, labels, rest = _first_parts(path, version)
    for part in rest:
        prefix, _, value = part.partition("_")
        if value and prefix in _PREFIX_LABELS:
            labels[_PREFIX_LABELS[prefix]] = value
        else:
            words.append(part)
    name = re.sub(r"[^A-Za-z0-9]", "_", "_".join(["engine" if is_engine else "client", *words]))
    return Named(name.lower() if version == "2.8" else name, tuple(sorted(labels.items())), thread)


def _first_parts(path: Path, version: Version) -> tuple[list[str], dict[str, str], Path]:
    """The words and labels that the start of a path gives, and what is left of it."""
    match path:
        case ("pool", pool, "container", container, "dfs", _, *_) if version == "2.8":
            return ["dfs"], {"pool": pool, "container": container}, path[5:]
        case ("pool", pool, "container", container, _, *_) if version == "2.8":
            return ["pool"], {"pool": pool, "container": container}, path[4:]
        case ("pool", pool, "ops", operation, *_):  # an operation may be called tgt_update
            return ["pool", "ops", operation], {"pool": pool}, path[4:]
        case ("pool", pool, _, *_):
            return ["pool"], {"pool": pool}, path[2:]
        case ("io", "latency", operation, size, *_):
            return ["io", "latency", operation], {"size": size}, path[4:]
        case ("io", "ops", operation, *_):
            return ["io", "ops", operation], {}, path[3:]
        case ("nvme", device, _, *_):
            return ["nvme"], {"device": device}, path[2:]
        case ("net", "uri", *_):
            return ["net", "uri"], {}, path[2:]
        case ("net", provider, _, *_):
            return ["net"], {"provider": provider}, path[2:]
    return [], {}, path
