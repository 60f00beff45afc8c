"""Finds files by the Collector's patterns, with a bound on the work."""

import fnmatch
import os
import re
from collections.abc import Callable, Iterator, Sequence
from typing import TypeAlias

MAX_PATTERNS = 1000  # once braces are spelt out
MAX_NAMES = 1_000_000  # looked at for one pattern in one search

_ANY_FOLDERS = "**"
_BETWEEN_PATHS = re.compile(r"(?<!\\), *(?=/)")  # as a list is written in a variable
_Segment: TypeAlias = str | re.Pattern[str]


class Globs:
    """Raises ValueError."""

    def __init__(self, include: Sequence[str], exclude: Sequence[str]) -> None:
        self._include, self._exclude = _compile(include), _compile(exclude)
        self._names_left = 0
        self._entered: set[tuple[int, int, int]] = set()

    def excludes(self, path: str) -> bool:
        return any(_matches(segments, path.split("/")) for segments in self._exclude)

    def find(self, complain: Callable[[str], None]) -> list[str]:
        """Sorted paths. Some may not exist, or be no regular file."""
        found: set[str] = set()
        for segments in self._include:
            self._names_left, self._entered = MAX_NAMES, set()
            found.update(self._walk("", segments, complain))
            if self._names_left <= 0:
                complain(f"a pattern of `include` covers more than {MAX_NAMES:,} names")
        return sorted(path for path in found if not self.excludes(path))

    def _walk(
        self, folder: str, segments: list[_Segment], complain: Callable[[str], None]
    ) -> Iterator[str]:
        # Not by recursion: a user's tree can be deeper than Python's stack.
        waiting, last = [(folder, 0)], len(segments) - 1
        while waiting and self._names_left > 0:
            folder, place = waiting.pop()
            segment = segments[place]
            try:
                if isinstance(segment, re.Pattern):
                    fitting = (e for e in self._list(folder) if segment.match(e.name))
                    names = [e.name for e in fitting if place == last or _is_folder(e)]
                elif segment != _ANY_FOLDERS:
                    names = [segment]
                else:
                    names, status = [], os.stat(folder or ".")
                    if (key := (status.st_dev, status.st_ino, place)) not in self._entered:
                        self._entered.add(key)  # links can lead in a circle
                        inner = filter(_is_folder, self._list(folder))
                        waiting += [(f"{folder}{entry.name}/", place) for entry in inner]
                        waiting.append((folder, place + 1))
            except (FileNotFoundError, NotADirectoryError):
                continue
            except OSError as error:
                complain(f"cannot list {folder}: {error.strerror}")
                continue
            if place == last:
                yield from (folder + name for name in names)
            else:
                waiting += [(f"{folder}{name}/", place + 1) for name in names]

    def _list(self, folder: str) -> Iterator[os.DirEntry[str]]:
        with os.scandir(folder or ".") as entries:
            for entry in entries:
                self._names_left -= 1
                if self._names_left <= 0:
                    return
                yield entry


def _is_folder(entry: os.DirEntry[str]) -> bool:
    try:
        return entry.is_dir()
    except OSError:  # a link to itself
        return False


def _compile(patterns: Sequence[str]) -> list[list[_Segment]]:
    waiting, plain = [text for text in patterns if text], []
    while waiting:
        text = waiting.pop()
        if braces := re.search(r"(?<!\\)\{([^{}]*)\}", text):
            before, after = text[: braces.start()], text[braces.end() :]
            waiting += [before + choice + after for choice in braces[1].split(",")]
        elif "\0" in text or re.search(r"\{|\[[^]]*$", re.sub(r"\\.", "", text)):
            raise ValueError(f"the pattern `{text[:100]}` has an unclosed bracket or a NUL")
        elif len(listed := _BETWEEN_PATHS.split(text)) > 1:
            waiting += listed
        else:
            names = os.path.normpath(text).split("/")
            plain.append([*map(_segment, names + ["*"] * (names[-1] == _ANY_FOLDERS))])
        if len(waiting) + len(plain) > MAX_PATTERNS:
            raise ValueError(f"there are more than {MAX_PATTERNS:,} patterns")
    return plain


def _segment(text: str) -> _Segment:
    if text == _ANY_FOLDERS or not re.search(r"[*?\[\\]", text):
        return text
    escaped = re.sub(r"\\([*?\[])|\\(.)", lambda m: m[2] or f"[{m[1]}]", text.replace("[^", "[!"))
    return re.compile(fnmatch.translate(escaped))


def _matches(segments: list[_Segment], names: list[str]) -> bool:
    reached = {0}
    for segment in segments:
        if segment == _ANY_FOLDERS:
            reached = set(range(min(reached), len(names)))
        else:
            fits = segment.match if isinstance(segment, re.Pattern) else segment.__eq__
            reached = {n + 1 for n in reached if n < len(names) and fits(names[n])}
        if not reached:
            return False
    return len(names) in reached
