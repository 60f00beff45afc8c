"""Reads Prometheus's text format and OpenMetrics. An unchanged line costs only its number."""

import math
import re
from collections.abc import Callable, Mapping
from decimal import Decimal
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from racktel.api import BadData, Frame, TooLarge

from .plan import ScrapedSample, ScrapePlan

MAX_LINE_LENGTH = 2**16
MAX_BEFORE_RELABELLING = 500_000  # samples; `sample_limit` counts those that are kept

_QUOTED = r'"(?:[^"\\]++|\\.)*+"'
_HEAD = re.compile(r"([a-zA-Z_:][\w:]*+)[ \t]*+(?:\{(.*)\})?", re.ASCII)
_QUOTED_HEAD = re.compile(rf'\{{[ \t]*+((?!""){_QUOTED})[ \t]*+(?:,(.*))?\}}')  # Prometheus 3's
_LABEL = re.compile(
    rf'[ \t]*+([a-zA-Z_]\w*+|(?!""){_QUOTED})[ \t]*+=[ \t]*+"((?:[^"\\]++|\\.)*+)"'
    r"[ \t]*+(?:,[ \t]*+|\Z)",
    re.ASCII,
)
_SERIES = re.compile(rf'[^\s{{]*+(?:[ \t]*+\{{(?:[^"}}]++|{_QUOTED})*+\}})?')
# A value, perhaps a time, and perhaps an exemplar.
_TAIL = re.compile(
    r"[ \t]*+([^\s_]++)(?:[ \t]++([+-]?[0-9]{1,18}(?:\.[0-9]{0,30})?(?:[eE][+-]?[0-9]{1,2})?))?"
    r"(?:[ \t]++#[ \t]*+\{.*+)?"
)
# Some pages end as OpenMetrics does, yet have the times of the format that they are served as.
_MILLISECONDS = re.compile(r"[0-9] [0-9]{13}\r?\n")
_ESCAPE = re.compile(r'\\([\\"n])')


class Split(NamedTuple):
    """A page, line by line: what names a series (or the whole comment), its value, its time."""

    heads: list[str]
    values: list[float]
    times_ns: dict[int, int]


class PageReader:
    """Keeps the plan of the page before. `errors` says why each bad line was refused."""

    def __init__(
        self,
        labels: Mapping[str, str],
        reserved: frozenset[str],
        limit: int,
        relabel: Callable[[ScrapedSample], ScrapedSample | None] | None = None,
    ) -> None:
        """The page's labels that are named in `reserved` are renamed `exported_*`."""
        self._relabel = relabel
        self.errors: list[str] = []
        self._labels = labels
        self._reserved = reserved
        self._limit = limit
        self._heads: list[str] = []
        self._plan = ScrapePlan([], {}, {})
        self._plan_errors: list[tuple[int, str]] = []
        self._as_gauges: set[str] = set()  # distributions whose counts OTLP cannot hold

    def read(
        self, body: bytes, time_ns: int, honor_timestamps: bool = True, content_type: str = ""
    ) -> Frame:
        most = max(self._limit, MAX_BEFORE_RELABELLING) if self._relabel else self._limit
        if body.count(b"\n") > 3 * most + 100:  # each sample may have two comments
            raise TooLarge(f"the page has more than {most:,} samples (`sample_limit`)")
        errors: list[tuple[int, str]] = []
        text = body.decode("utf-8-sig", "backslashreplace")
        has_end = text[-20:].rstrip().endswith("# EOF")
        must_end = "openmetrics" in content_type.lower()
        if must_end and not has_end and text[-1:] not in ("", "\n"):
            text = text[: text.rfind("\n") + 1]  # its last number may lack digits
            errors.append((text.count("\n"), "the page is cut short here, before `# EOF`"))
        page = _split(text, errors, must_end or (has_end and not _MILLISECONDS.search(text)))
        values = np.array(page.values, np.float64)
        if page.heads != self._heads:
            self._plan, self._plan_errors = self._compile(page.heads)
            self._heads = page.heads
        if unfit := self._plan.without_whole_counts(values):
            self._as_gauges |= unfit
            self._plan, self._plan_errors = self._compile(page.heads)
        errors = sorted(errors + self._plan_errors)
        self.errors = [f"line {at + 1}: {cause}" for at, cause in errors]
        if errors and not self._plan.layout.count:
            raise BadData(f"this is not Prometheus's text format: {self.errors[0]}")
        times: NDArray[np.uint64] = np.full(len(page.heads), time_ns, np.uint64)
        if honor_timestamps and page.times_ns:
            times[list(page.times_ns)] = list(page.times_ns.values())
        return self._plan.frame(values, times)

    def _compile(self, heads: list[str]) -> tuple[ScrapePlan, list[tuple[int, str]]]:
        types, helps, errors = {}, {}, []
        samples: dict[object, ScrapedSample] = {}
        for at, head in enumerate(heads):
            if head.startswith("#"):
                match head[1:].split(None, 2):
                    case "TYPE", name, kind:
                        types[_plain_name(name)] = kind.lower()
                    case "HELP", name, description:
                        helps[_plain_name(name)] = _unescaped(description)
            elif head:
                try:
                    given = self._sample(at, head)
                    if not (sample := self._relabel(given) if self._relabel else given):
                        continue
                    if samples.setdefault((sample.name, sample.labels), sample) is not sample:
                        raise ValueError(f"this series of `{sample.name[:80]}` came before")
                except ValueError as error:
                    errors.append((at, str(error)))
                if len(samples) > self._limit:
                    raise TooLarge(
                        f"the page has more than {self._limit:,} samples (`sample_limit`)"
                    )
        self._as_gauges &= types.keys()
        types |= dict.fromkeys(self._as_gauges, "untyped")
        return ScrapePlan(list(samples.values()), types, helps), errors

    def _sample(self, at: int, head: str) -> ScrapedSample:
        head = head.rstrip()
        if not (found := _HEAD.fullmatch(head) or _QUOTED_HEAD.fullmatch(head)):
            raise ValueError(f"`{head[:40]}` is not a metric's name, with labels in braces")
        written, place, labels = (found[2] or "").strip(), 0, {}
        while place < len(written):
            if not (label := _LABEL.match(written, place)):
                raise ValueError(f'expected name="value" at `{written[place : place + 40]}`')
            name = _plain_name(label[1]).replace(":", "_")
            name = f"exported_{name}" if name in self._reserved else name
            if name in labels:
                raise ValueError(f"the label `{name[:40]}` comes twice")
            labels[name], place = _unescaped(label[2]), label.end()
        merged = {**self._labels, **labels}
        return ScrapedSample(
            at, _plain_name(found[1]), tuple(sorted(pair for pair in merged.items() if pair[1]))
        )


def _split(text: str, errors: list[tuple[int, str]], is_openmetrics: bool) -> Split:
    page = Split([], [], {})
    for line in text.split("\n"):
        head, _, last = line.rpartition(" ")
        # Nearly every line is `name value` or `name{...} value`.
        is_plain = head.isidentifier() or (
            head[-1:] == "}" and head[0].isalpha() and "#" not in head
        )
        try:
            if not is_plain or "_" in last or len(line) > MAX_LINE_LENGTH:
                raise ValueError
            value = float(last)
        except ValueError:
            head, value = "", math.nan
            try:
                head, value = _split_carefully(line.strip(), page, is_openmetrics)
            except ValueError as error:
                errors.append((len(page.heads), str(error)))
        page.heads.append(head)
        page.values.append(value)
    return page


def _split_carefully(line: str, page: Split, is_openmetrics: bool) -> tuple[str, float]:
    if len(line) > MAX_LINE_LENGTH:
        raise ValueError(f"it is longer than {MAX_LINE_LENGTH:,} characters")
    if not line or line[0] == "#":
        return line if line[1:].lstrip().startswith(("HELP", "TYPE")) else "", math.nan
    series = _SERIES.match(line)
    head = series[0] if series else ""
    tail = _TAIL.fullmatch(line, len(head))
    try:
        value = float(tail[1] if tail else "")
    except ValueError:
        raise ValueError(f"expected a number, and perhaps a time, after `{head[:60]}`") from None
    if tail and tail[2]:
        page.times_ns[len(page.heads)] = _time_ns(tail[2], is_openmetrics)
    return head, value


def _time_ns(text: str, is_openmetrics: bool) -> int:
    unit, scale = ("seconds", 10**9) if is_openmetrics else ("milliseconds", 10**6)
    time_ns = int(text) * scale if text.isdigit() else int(Decimal(text) * scale)
    if not 0 < time_ns < 2**63 or not (is_openmetrics or text.lstrip("+").isdigit()):
        raise ValueError(f"the time {text} is not in {unit} from 1970 to 2262")
    return time_ns


def _plain_name(name: str) -> str:
    """A name in quotes is written as exporters write it for Prometheus 2."""
    return re.sub(r"^[0-9]|[^a-zA-Z0-9_:]", "_", name[1:-1]) if name[0] == '"' else name


def _unescaped(text: str) -> str:
    if "\\" not in text:
        return text
    return _ESCAPE.sub(lambda found: "\n" if found[1] == "n" else found[1], text)
