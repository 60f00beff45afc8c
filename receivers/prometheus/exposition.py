"""Reads Prometheus's text format. A page whose lines are as before costs only its numbers."""

import contextlib
import math
import re
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from racktel.api import BadData, Frame, TooLarge

from .plan import ScrapedSample, ScrapePlan

MAX_LINE_LENGTH = 2**16

_HEAD = re.compile(r"([a-zA-Z_:][\w:]*+)[ \t]*+(?:\{(.*)\})?", re.ASCII)
_LABEL = re.compile(
    r'[ \t]*+([a-zA-Z_]\w*+)[ \t]*+=[ \t]*+"((?:[^"\\]++|\\.)*+)"[ \t]*+(?:,[ \t]*+|\Z)', re.ASCII
)
_TAIL = re.compile(r"[ \t]*+(\S++)(?:[ \t]++(-?[0-9]{1,18}))?")
_ESCAPE = re.compile(r'\\([\\"n])')


class Split(NamedTuple):
    """A page, line by line: what names a series (or the whole comment), its value, its time."""

    heads: list[str]
    values: list[float]
    times_ms: dict[int, int]


class PageReader:
    """Keeps the plan of the page before. `errors` says why each bad line was refused."""

    def __init__(self, labels: Mapping[str, str], reserved: frozenset[str], limit: int) -> None:
        """The page's labels that are named in `reserved` are renamed `exported_*`."""
        self.errors: list[str] = []
        self._labels = labels
        self._reserved = reserved
        self._limit = limit
        self._heads: list[str] = []
        self._plan = ScrapePlan([], {}, {})
        self._plan_errors: list[tuple[int, str]] = []

    def read(self, body: bytes, time_ns: int, honor_timestamps: bool = True) -> Frame:
        if body.count(b"\n") > 3 * self._limit + 100:  # each sample may have two comments
            raise TooLarge(f"the page has more than {self._limit:,} samples (`sample_limit`)")
        errors: list[tuple[int, str]] = []
        page = _split(body.decode("utf-8-sig", "backslashreplace"), errors)
        if page.heads != self._heads:
            self._plan, self._plan_errors = self._compile(page.heads)
            self._heads = page.heads
        errors = sorted(errors + self._plan_errors)
        self.errors = [f"line {at + 1}: {cause}" for at, cause in errors]
        if errors and not self._plan.layout.count:
            raise BadData(f"this is not Prometheus's text format: {self.errors[0]}")
        times: NDArray[np.uint64] = np.full(len(page.heads), time_ns, np.uint64)
        if honor_timestamps and page.times_ms:
            times[list(page.times_ms)] = [ms * 10**6 for ms in page.times_ms.values()]
        return self._plan.frame(np.array(page.values, np.float64), times)

    def _compile(self, heads: list[str]) -> tuple[ScrapePlan, list[tuple[int, str]]]:
        types, helps, errors = {}, {}, []
        samples: dict[object, ScrapedSample] = {}
        for at, head in enumerate(heads):
            if head.startswith("#"):
                match head[1:].split(None, 2):
                    case "TYPE", name, kind:
                        types[name] = kind.lower()
                    case "HELP", name, description:
                        helps[name] = _unescaped(description)
            elif head:
                try:
                    sample = self._sample(at, head)
                    if samples.setdefault((sample.name, sample.labels), sample) is not sample:
                        raise ValueError(f"this series of `{sample.name[:80]}` came before")
                except ValueError as error:
                    errors.append((at, str(error)))
                if len(samples) > self._limit:
                    raise TooLarge(
                        f"the page has more than {self._limit:,} samples (`sample_limit`)"
                    )
        return ScrapePlan(list(samples.values()), types, helps), errors

    def _sample(self, at: int, head: str) -> ScrapedSample:
        if not (found := _HEAD.fullmatch(head.rstrip())):
            raise ValueError(f"`{head[:40]}` is not a metric's name, with labels in braces")
        written, place, labels = (found[2] or "").strip(), 0, {}
        while place < len(written):
            if not (label := _LABEL.match(written, place)):
                raise ValueError(f'expected name="value" at `{written[place : place + 40]}`')
            name = f"exported_{label[1]}" if label[1] in self._reserved else label[1]
            if name in labels:
                raise ValueError(f"the label `{name[:40]}` comes twice")
            labels[name], place = _unescaped(label[2]), label.end()
        merged = {**self._labels, **labels}
        return ScrapedSample(
            at, found[1], tuple(sorted(pair for pair in merged.items() if pair[1]))
        )


def _split(text: str, errors: list[tuple[int, str]]) -> Split:
    page = Split([], [], {})
    for line in text.split("\n"):
        head, _, last = line.rpartition(" ")
        # Nearly every line is `name value` or `name{...} value`.
        is_plain = head.isidentifier() or (head[-1:] == "}" and head[0].isalpha())
        try:
            if not is_plain or "_" in last or len(line) > MAX_LINE_LENGTH:
                raise ValueError
            value = float(last)
        except ValueError:
            head, value = "", math.nan
            try:
                head, value = _split_carefully(line.strip(), page)
            except ValueError as error:
                errors.append((len(page.heads), str(error)))
        page.heads.append(head)
        page.values.append(value)
    return page


def _split_carefully(line: str, page: Split) -> tuple[str, float]:
    if len(line) > MAX_LINE_LENGTH:
        raise ValueError(f"it is longer than {MAX_LINE_LENGTH:,} characters")
    if not line or line[0] == "#":
        return line if line[1:].lstrip().startswith(("HELP", "TYPE")) else "", math.nan
    end = line.rfind("}") + 1 or len(line.split(None, 1)[0])
    if tail := _TAIL.fullmatch(line, end):
        if tail[2] and not 0 < int(tail[2]) < 2**63 // 10**6:
            raise ValueError(f"the time {tail[2]} is not in milliseconds from 1970 to 2262")
        with contextlib.suppress(ValueError):
            value = float(tail[1].replace("_", "?"))
            if tail[2]:
                page.times_ms[len(page.heads)] = int(tail[2])
            return line[:end], value
    raise ValueError(f"expected a number, and perhaps a time, after `{line[:end][:60]}`")


def _unescaped(text: str) -> str:
    if "\\" not in text:
        return text
    return _ESCAPE.sub(lambda found: "\n" if found[1] == "n" else found[1], text)
