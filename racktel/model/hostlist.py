"""Host ranges as Slurm writes them: `node[001-004,010],login1`."""

import itertools
import math
import re

MAX_HOSTS = 200_000
MAX_NAME = 512  # characters outside the ranges; a name may be a URL

_RANGE = re.compile(r"\[([^\[\]:]*)\]")  # with a colon it is an IPv6 address
_ADDRESS = re.compile(r"\[[^\[\]]*\]")


def expand_hosts(text: str, limit: int = MAX_HOSTS) -> list[str]:
    """Every name, in order. Raises ValueError for a bad range or more than `limit` names."""
    names: list[str] = []
    for pattern in re.findall(r"(?:\[[^\[\]]*\]|[^,\s])+", text):
        pieces = _RANGE.split(pattern)
        if not pattern.isprintable():
            raise ValueError(f"{ascii(pattern[:80])} has a control or invisible character")
        if sum(map(len, pieces[::2])) + len(pieces) // 2 > MAX_NAME:
            raise ValueError(f"`{pattern[:80]}...` is longer than {MAX_NAME} characters")
        if any(re.search(r"[\[\]]", _ADDRESS.sub("", piece)) for piece in pieces[::2]):
            raise ValueError(f"`{pattern[:80]}` has an unmatched bracket")
        ranges = [_ranges(piece) for piece in pieces[1::2]]
        if len(names) + math.prod(sum(len(r) for r, _ in one) for one in ranges) > limit:
            raise ValueError(f"`{text[:80]}` names more than {limit:,} hosts")
        numbers = [[f"{n:0{width}d}" for r, width in one for n in r] for one in ranges]
        for chosen in itertools.product(*numbers):
            pieces[1::2] = chosen
            names.append("".join(pieces))
    return names


def _ranges(text: str) -> list[tuple[range, int]]:
    """Each part of `001-004,010`, with the width that its zeros ask for."""
    found = []
    for part in text.split(","):
        ends = re.fullmatch(r"\s*([0-9]{1,18})(?:\s*-\s*([0-9]{1,18}))?\s*", part)
        if not ends or int(ends[2] or ends[1]) < int(ends[1]):
            raise ValueError(f"`[{text[:80]}]` is not a range such as [001-016,020]")
        found.append((range(int(ends[1]), int(ends[2] or ends[1]) + 1), len(ends[1])))
    return found
