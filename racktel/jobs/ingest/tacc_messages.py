"""The messages of TACC Stats daemons, as metrics that the job store understands."""

import re
from collections.abc import Callable, Iterator
from urllib.parse import quote

import numpy as np

from racktel.caching import BoundedCache
from racktel.errors import BadData, TooLarge
from racktel.jobs.catalog import SAMPLING
from racktel.jobs.identity import short_host, storable
from racktel.jobs.importers.tacc.channels import SHARED, samples_of
from racktel.jobs.importers.tacc.intervals import INTERVAL, HostIntervals
from racktel.jobs.importers.tacc.raw import RawHeader, RawParser, RawRecord
from racktel.jobs.ingest.tacc_schemas import KnownSchemas
from racktel.jobs.signals.declaration import Sampling
from racktel.jobs.tracks import END, START, Channel, Samples
from racktel.model import resource as keys
from racktel.model.attributes import Value
from racktel.model.batch import Batch, Part
from racktel.model.decoding import charge_for_parts
from racktel.model.layout import Layout, order_by_metric
from racktel.model.resource import Resource
from racktel.model.series import Metric, Scope, Series
from racktel.model.signal import Signal
from racktel.system.paths import state_directory
from racktel.system.turns import Steps, finish

MAX_MESSAGE_BYTES = 4 * 2**20
MAX_POINTS = 200_000  # from one message
# A record is read in one step. It has a few lines for each CPU, beside those for processes.
MAX_RECORD_LINES, MAX_RECORD_BYTES = 4000, 2**20

TACC_SCOPE = Scope("racktel.tacc")
_PREFIX = "tacc."
_PLAIN = (Sampling.COUNTER, Sampling.LEVEL, Sampling.PEAK)
_OF_THE_JOB = {
    START: Series.number(Metric.gauge("job.start_time", "s"), is_float=True),
    END: Series.number(Metric.gauge("job.end_time", "s"), is_float=True),
    INTERVAL: Series.number(Metric.gauge("job.report.interval", "s"), is_float=True),
    SHARED: Series.number(Metric.gauge("job.info"), (("shared", "true"),), True),
}
_RECORD = re.compile(r"^[0-9][0-9.]* \S+ (\S+)", re.MULTILINE)
_HOST = re.compile(r"^(?:\$hostname|[0-9][0-9.]* \S+) (\S+)", re.MULTILINE | re.IGNORECASE)


class TaccMessages:
    """Remembers each host's schemas, which a daemon sends when it starts and then once a day.

    Until a host's own arrive, those last seen from any host serve if every line fits them.
    """

    def __init__(self, cluster: str = "") -> None:
        self._cluster = cluster
        name = f"tacc-schemas{'-' * bool(cluster)}{quote(cluster, safe='')}.json"
        self._schemas = KnownSchemas(state_directory() / name)
        self._intervals = HostIntervals()
        self._parsed: BoundedCache[str, RawHeader] = BoundedCache(32 * 2**20)
        self._layouts: BoundedCache[tuple[Channel, ...], tuple[Layout, list[int]]]
        self._layouts = BoundedCache(200_000)

    def decode(self, body: bytes) -> Batch:
        """Raises BadData, naming the first bad line."""
        return finish(self.decoding(body, lambda _: None))

    @staticmethod
    def host_of(opening: bytes) -> str:
        """Whose message begins like this. A host's must be decoded in their order."""
        found = _HOST.search(opening.decode(errors="replace"))
        return short_host(found[1][:255]) if found else ""

    def decoding(self, body: bytes, charge: Callable[[int], None]) -> Steps[Batch]:
        """`charge` is told of memory before it is used, and may refuse."""
        if len(body) > MAX_MESSAGE_BYTES:
            raise TooLarge(f"a TACC Stats message is over {MAX_MESSAGE_BYTES:,} bytes")
        text = body.decode(errors="replace")
        has_header = text.lstrip().startswith("$")
        parser = RawParser(_refuse, None if has_header else self._header_for(text))
        parts: list[Part] = []
        points = 0
        try:
            for record in parser.records(_lines(text)):
                for part in self._parts(record):
                    parts.append(part)
                    points += part[1].items
                    charge_for_parts(len(parts), charge)
                    yield
                yield
                if points > MAX_POINTS:
                    raise TooLarge(f"a TACC Stats message gives over {MAX_POINTS:,} points")
        finally:  # a bad record must not cost a day's schemas
            if has_header and parser.header.host and parser.header.schemas:
                lines = "\n".join(parser.header.lines.values())
                self._schemas.put(short_host(parser.header.host), lines)
        return Batch(Signal.METRICS, parts)

    def _header_for(self, text: str) -> RawHeader:
        opening = _RECORD.search(text)
        if not opening:
            raise BadData("this is not a TACC Stats message: it has no header and no record")
        host = short_host(opening[1])
        lines = self._schemas.get(host)
        if not lines:
            raise BadData(
                f"no schemas have come from {host} yet; its daemon sends them once a day, "
                "and when it is restarted"
            )
        known = self._parsed.get(lines)
        if not known:
            parser = RawParser(_refuse)
            list(parser.records(enumerate(lines.split("\n"), 1)))
            known = self._parsed.put(lines, parser.header, 20 * len(lines) + 1000)
        return RawHeader(host, dict(known.schemas), dict(known.widths), version=known.version)

    def _parts(self, record: RawRecord) -> Iterator[Part]:
        if not (record.jobs or record.begins or record.ends):
            record.jobs = [""]  # an idle node still reports
        if len(record.jobs) * record.lines > MAX_POINTS:
            raise TooLarge(f"a TACC Stats message gives over {MAX_POINTS:,} points")
        for samples in self._intervals.add(record, samples_of(record)):
            if samples.channels:
                yield self._part(samples, record)

    def _part(self, samples: Samples, record: RawRecord) -> Part:
        channels = tuple(samples.channels)
        known = self._layouts.get(channels)
        if known is None:
            series = [_OF_THE_JOB.get(channel) or _series_of(channel) for channel in channels]
            order = order_by_metric(series)
            known = Layout(TACC_SCOPE, (series[index] for index in order)), order
            self._layouts.put(channels, known, len(channels) + 10)
        layout, order = known
        pairs = zip(channels, samples.values, strict=True)
        values = np.array([record.time if c in (START, END) else value for c, value in pairs])
        given = {keys.CLUSTER: self._cluster, keys.HOST: samples.host, keys.JOB: samples.raw_id}
        given[keys.INSTANCE] = "/".join(filter(None, (samples.host, "tacc", samples.raw_id)))
        resource = Resource.of({key: value for key, value in given.items() if value})
        time_ns = round(record.time * 1e6) * 1000
        return resource, layout.frame(values[order].view(np.uint64), time_ns)


def _lines(text: str) -> Iterator[tuple[int, str]]:
    lines = size = 0
    for number, line in enumerate(text.split("\n"), 1):
        line = line.strip()
        if line[:1].isdigit():
            lines = size = 0
        elif line[:1] in ("", "#"):
            size += 10  # what it takes to pass over one
        else:
            lines, size = lines + (not line.startswith("proc ")), size + len(line)
        if lines > MAX_RECORD_LINES or size > MAX_RECORD_BYTES:
            most = f"{MAX_RECORD_LINES:,} lines or {MAX_RECORD_BYTES:,} bytes"
            raise TooLarge(f"a record or header of a TACC Stats message is over {most}")
        yield number, line


def _refuse(line: int, problem: str) -> None:
    raise BadData(f"line {line} of a TACC Stats message: {problem}")


def _series_of(channel: Channel) -> Series:
    """A counter that wraps is no true sum, so it travels as a gauge."""
    rises = SAMPLING[channel.quantity] is Sampling.COUNTER and not channel.wraps_at
    metric = (Metric.counter if rises else Metric.gauge)(_PREFIX + channel.quantity)
    labels: dict[str, Value] = {"member": channel.member, "wraps_at": float(channel.wraps_at)}
    return Series.number(metric, tuple(pair for pair in labels.items() if pair[1]), True)


def channel_of(series: Series) -> Channel | None:
    """The reverse of `_series_of`; None for any other series."""
    name = series.metric.name
    if not name.startswith(_PREFIX) or SAMPLING.get(name[len(_PREFIX) :]) not in _PLAIN:
        return None
    labels = dict(series.attributes)
    wraps_at = labels.get("wraps_at", 0.0)
    if not isinstance(wraps_at, float) or not 0 <= wraps_at < 1e30:
        return None
    return Channel(
        name[len(_PREFIX) :], storable(labels.get("member", "")), wraps_at, detailed=True
    )
