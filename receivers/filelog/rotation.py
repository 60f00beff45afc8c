"""What the names of rotated files look like."""

import os
import re
from collections.abc import Iterable, Iterator
from functools import lru_cache

from .tail import Tail

_PACKED = re.compile(r"(?<=.)\.(gz|xz|bz2|zst)\Z")
_SUFFIX = re.compile(r"(?<=.)([._-]\d[\d._:T-]{0,40}(\.old)?|\.old)\Z", re.ASCII)
# Narrower, since `worker-1.log` and `slurm-4242.out` are logs in their own right.
_BEFORE_EXTENSION = re.compile(
    r"(?<=.)(\.\d{1,3}|[._-]20\d\d-?[01]\d-?[0-3]\d[\d._:T-]{0,30})(?=\.[a-z]+\Z)", re.ASCII
)
_MOST_RELATIVES = 64


@lru_cache(maxsize=4096)
def unrotated(path: str) -> str:
    """`app.log` for `app.log.1`, `app.log-20260301`, `app.log.2.gz` and `app.1.log`."""
    folder, slash, name = path.rpartition("/")
    name = _PACKED.sub("", name)
    return (
        folder + slash + (_SUFFIX if _SUFFIX.search(name) else _BEFORE_EXTENSION).sub("", name, 1)
    )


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
        self._by_name: dict[str, list[Tail]] = {}  # with and without its folder
        self._by_family: dict[str, list[Tail]] = {}
        for tail in tails:
            self.add(tail)

    def add(self, tail: Tail) -> None:
        path = os.path.abspath(tail.path)
        self._by_name.setdefault(path, []).append(tail)
        self._by_name.setdefault(os.path.basename(path), []).append(tail)
        self._by_family.setdefault(unrotated(path), []).append(tail)

    def of(self, path: str) -> list[Tail]:
        """Those of its own folder first: thousands of others may have a log of the same name."""
        folder, name = os.path.split(path := os.path.abspath(path))
        names = sorted({*earlier_names(name)} - {name})
        groups = [self._by_name.get(os.path.join(folder, earlier), []) for earlier in names]
        if name.endswith(".gz"):  # it may have been renamed as it was packed
            groups.append(self._by_family.get(unrotated(path), []))
        groups += [self._by_name.get(earlier, []) for earlier in names]
        return list(dict.fromkeys(t for group in groups for t in group[-_MOST_RELATIVES:]))
