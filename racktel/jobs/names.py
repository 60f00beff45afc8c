"""Makes names from anywhere fit to store and to compare."""

import re
from collections.abc import Iterable
from itertools import groupby

from racktel.hostlist import expand_hosts

MAX_TEXT = 512  # characters; PostgreSQL cannot index much more

_NUMBERED = re.compile(r"(.*?)([0-9]{1,18})")
_ADDRESS = re.compile(r"[0-9.]+|.*:.*")
_NOT_IN_HOST = re.compile(r"[\s,\[\]]")


def storable(value: object) -> str:
    """PostgreSQL refuses NUL, and no database takes half a surrogate pair."""
    text = str(value)[:MAX_TEXT].replace("\0", "\ufffd")
    return text if text.isascii() else text.encode(errors="replace").decode()


def short_host(name: object) -> str:
    """Without its domain, as the scheduler knows it."""
    text = _NOT_IN_HOST.sub("_", storable(name)).lower()
    return text if "." not in text or _ADDRESS.fullmatch(text) else text.partition(".")[0]


def hosts_of(nodelist: str) -> set[str]:
    return {short_host(name) for name in expand_hosts(nodelist)}


def host_order(name: str) -> tuple[str, int, int]:
    found = _NUMBERED.fullmatch(name)
    return (found[1], len(found[2]), int(found[2])) if found else (name, 0, 0)


def nodelist_of(hosts: Iterable[str]) -> str:
    """The reverse of `expand_hosts`."""
    items = []
    for (prefix, width), group in groupby(sorted(map(host_order, hosts)), lambda key: key[:2]):
        numbers = [key[2] for key in group]
        ranges = []
        for _, run in groupby(enumerate(numbers), lambda pair: pair[1] - pair[0]):
            ends = [f"{number:0{width}d}" for _, number in run]
            ranges.append(ends[0] if len(ends) == 1 else f"{ends[0]}-{ends[-1]}")
        if not width:
            items.append(prefix)
        else:
            items.append(prefix + (ranges[0] if len(numbers) == 1 else f"[{','.join(ranges)}]"))
    return ",".join(items)
