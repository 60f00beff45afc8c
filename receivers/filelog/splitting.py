"""Cuts a file's bytes into records. No I/O."""

import re
from collections.abc import Callable, Iterator
from itertools import accumulate
from typing import Any, NamedTuple

from racktel.logs.operators.recombine import MAX_RECORD_BYTES

from .settings import FilelogSettings

MAX_RECORDS = 4096  # in one turn of one file
_SPACE = " \t\r\n"

_Span = tuple[int, int, int]  # a record's first byte, its end, and where the next one begins


class Cut(NamedTuple):
    bodies: list[Any]  # text, or bytes with `encoding: nop`; an empty one makes no record
    offsets: list[int]  # where each began, if the settings ask for that
    used: int
    skipping: bool  # it ended within a record that is being truncated
    is_full: bool  # there may be more whole records in the same bytes


class Splitter:
    def __init__(self, settings: FilelogSettings) -> None:
        self._settings = settings
        self._codec = settings.codec()
        self._pattern = settings.multiline.compiled()
        newline = "\n".encode(self._codec or "ascii")
        self._width = len(newline)
        self._line = re.compile(b"(?:%b)*?%b" % (b"." * self._width, re.escape(newline)), re.S)
        limit = min(settings.max_log_size, MAX_RECORD_BYTES)
        self.limit = max(limit - limit % self._width, self._width)
        self._is_plain = bool(self._codec) and self._width == 1 and not self._pattern
        trims: dict[tuple[bool, bool], Callable[[str, str], str]] = {
            (False, False): str.strip,
            (True, False): str.rstrip,
            (False, True): str.lstrip,
            (True, True): _untrimmed,
        }
        kept = settings.preserve_leading_whitespaces, settings.preserve_trailing_whitespaces
        self._trim = trims[kept]

    def cut(self, data: bytes, *, is_start: bool, skipping: bool, flush: bool) -> Cut:
        """With `flush`, an unfinished record at the end is taken too."""
        cut = None if skipping or flush or not self._is_plain else self._whole_lines(data)
        cut = cut or self._any_records(data, skipping, flush)
        if is_start and self._codec and cut.bodies:
            cut.bodies[0] = self._trim(cut.bodies[0].removeprefix("\ufeff"), _SPACE)
        return cut

    def _whole_lines(self, data: bytes) -> Cut | None:
        """The usual case, with little work for each line."""
        lines = data.split(b"\n", MAX_RECORDS)
        rest, is_full = len(lines.pop()), len(lines) == MAX_RECORDS
        if (
            len(data) >= self.limit
            and max([0 if is_full else rest, *map(len, lines)]) >= self.limit
        ):
            return None
        offsets = []
        if self._settings.include_file_record_offset:
            offsets = list(accumulate((len(line) + 1 for line in lines[:-1]), initial=0))
        if self._settings.preserve_trailing_whitespaces:
            lines = [line.removesuffix(b"\r") for line in lines]
        trim, codec = self._trim, self._codec or ""
        bodies = [trim(line.decode(codec, "replace"), _SPACE) for line in lines]
        return Cut(bodies, offsets, len(data) - rest, False, is_full)

    def _any_records(self, data: bytes, skipping: bool, flush: bool) -> Cut:
        truncates = self._settings.max_log_size_behavior == "truncate"
        bodies: list[Any] = []
        offsets, used = [], 0
        for start, end, following in self._spans(data, flush):
            is_unfinished = following < 0
            while len(bodies) < MAX_RECORDS:
                if is_unfinished and end - start <= self.limit and self._codec:
                    break
                is_cut = end - start > self.limit
                stop = self._boundary(data, start, start + self.limit) if is_cut else end
                if not skipping:
                    is_line = not (is_cut or self._pattern)
                    bodies.append(self._body(data[start:stop], is_line))
                    offsets.append(used)
                skipping = is_cut and truncates
                start = used = stop if is_cut else following
                if not is_cut:
                    break
            else:
                return Cut(bodies, offsets, used, skipping, True)
        return Cut(bodies, offsets, used, skipping, False)

    def _boundary(self, data: bytes, start: int, stop: int) -> int:
        """At or just before `stop`, so that no character is cut in two."""
        if self._codec == "utf-8":
            for place in range(stop, max(stop - 4, start), -1):
                if data[place] & 0xC0 != 0x80:
                    return place
        return stop

    def _body(self, data: bytes, is_line: bool) -> str | bytes:
        if not self._codec:
            return data
        text = data.decode(self._codec, "replace")
        return self._trim(text.removesuffix("\r") if is_line else text, _SPACE)

    def _spans(self, data: bytes, flush: bool) -> Iterator[_Span]:
        """The last one is what is left; it leads to -1 if it is to wait for more."""
        multiline, done = self._settings.multiline, 0
        if multiline.line_start_pattern:
            start, last_end = 0, -1
            for found in self._pattern.finditer(data):
                if found.start() > last_end:
                    if found.start():
                        yield start, found.start(), found.start()
                    done, last_end = found.start(), found.end()
                    start = found.end() if multiline.omit_pattern else done
        elif multiline.line_end_pattern:
            for found in self._pattern.finditer(data):
                # At the very end, `$` can match in the middle of a line.
                is_certain = flush or found.end() < len(data) or data.endswith(b"\n")
                if (end := found.end()) > done and is_certain:
                    yield done, found.start() if multiline.omit_pattern else end, end
                    done = end
        elif self._codec:
            while line := self._line.match(data, done):
                yield done, line.end() - self._width, line.end()
                done = line.end()
        if done < len(data):
            yield done, len(data), len(data) if flush or not self._codec else -1


def _untrimmed(text: str, _: str) -> str:
    return text
