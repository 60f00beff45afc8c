"""Finds the keys of a file that are accepted, but do not do what the Go Collector does."""

import dataclasses
from collections.abc import Iterator

from racktel.config.bind import mapping, sequence
from racktel.config.document import Node
from racktel.config.settings import Settings


def find_unhonoured(node: Node, bound: object, path: str) -> Iterator[str]:
    """A message for each such key under `node`, which was bound to `bound`."""
    if isinstance(bound, Settings):
        given, insteads = mapping(node, path), _insteads(bound)
        for key, child in given.items():
            if key in insteads and child.content is not None:
                yield f"{child.where}: {path}.{key} is not honoured: {insteads[key]}"
            else:
                yield from find_unhonoured(child, getattr(bound, key, None), f"{path}.{key}")
    elif isinstance(bound, list) and any(isinstance(item, Settings) for item in bound):
        for index, (child, item) in enumerate(zip(sequence(node, path), bound, strict=False)):
            yield from find_unhonoured(child, item, f"{path}[{index}]")
    elif isinstance(bound, dict) and any(isinstance(item, Settings) for item in bound.values()):
        for key, child in mapping(node, path).items():
            yield from find_unhonoured(child, bound.get(key), f"{path}.{key}")


def _insteads(settings: Settings) -> dict[str, str]:
    declared = {
        field.name: field.metadata["instead"]
        for field in dataclasses.fields(settings)
        if "instead" in field.metadata
        and getattr(settings, field.name) not in field.metadata["unless"]
    }
    return declared | dict(settings.unhonoured_keys())
