"""What the names of rotated files look like."""

import os
import re
from collections.abc import Iterable, Iterator
from functools import lru_cache

from .tail import Tail

_SUFFIX = re.compile(r"(?<=.)([._-]\d[\d._:T-]{0,40}|\.old)?(\.gz)?\Z", re.ASCII)
_MOST_RELATIVES = 64


@lru_cache(maxsize=4096)
def unrotated(path: str) -> str:
    """`app.log` for `app.log.1`, `app.log-20260301` and `app.log.2.gz`."""
    folder, slash, name = path.rpartition("/")
    return folder + slash + _SUFFIX.sub("", name, 1)


def earlier_names(name: str) -> Iterator[str]:
    """What a copy called `name` may have been made from: also `app.log` for `app-copy.log`."""
    extension = os.path.splitext(name.removesuffix(".gz"))[1]
    for separator in re.finditer(r"[\W_]", name):
        yield name[: separator.start()]
        yield name[: separator.start()] + extension


class Relatives:
    """Finds the tails that a file could be a copy of, by its name.

    Equal content is not enough: every rank of a job may print the same.
    """

    def __init__(self, tails: Iterable[Tail]) -> None:
        self._by_name: dict[str, list[Tail]] = {}
        for tail in tails:
            self.add(tail)

    def add(self, tail: Tail) -> None:
        self._by_name.setdefault(os.path.basename(tail.path), []).append(tail)
        self._by_name.setdefault(os.path.abspath(unrotated(tail.path)), []).append(tail)

    def of(self, path: str) -> list[Tail]:
        name = os.path.basename(path)
        keys = {*earlier_names(name)} - {name}
        if name.endswith(".gz"):  # it may have been renamed as it was packed
            keys.add(os.path.abspath(unrotated(path)))
        found = (t for key in keys for t in self._by_name.get(key, [])[-_MOST_RELATIVES:])
        return list(dict.fromkeys(found))
