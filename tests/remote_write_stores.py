"""Stand-ins for two stores that CI cannot install. Their rules and words follow their sources."""

import random
import time
from collections import Counter, defaultdict
from datetime import UTC, datetime

import cramjam
from aiohttp import web

from tests.exporters.test_remote_write import WriteRequest, labels_of

_HOUR_MS = 3600 * 1000


class _Head:
    """A time-series database with no out-of-order window."""

    def __init__(self):
        self.series = defaultdict(dict)
        self.newest = 0
        self.requests = 0
        self.offered = Counter()  # how often each sample has come

    async def handle(self, request):
        self.requests += 1
        body = bytes(cramjam.snappy.decompress_raw(await request.read()))
        samples = [
            (tuple(labels_of(series).items()), sample.timestamp, sample.value)
            for series in WriteRequest.FromString(body).series
            for sample in series.samples
        ]
        self.offered.update(sample[:2] for sample in samples)
        error = self.write(samples)
        return web.Response(status=400, text=f"{error}\n") if error else web.Response(status=204)

    def fault(self, labels, at, value):
        known = self.series.get(labels, {})
        if at > time.time() * 1000 + _HOUR_MS / 6:
            return "future"
        if at < self.newest - _HOUR_MS:
            return "old"
        if known and at < max(known):
            return "order"
        return "duplicate" if known.get(at, value) != value else None

    def append(self, labels, at, value):
        self.series[labels][at] = value
        self.newest = max(self.newest, at)

    def count(self, host=None):
        own = (times for key, times in self.series.items() if not host or ("host", host) in key)
        return sum(map(len, own))


class Prometheus3(_Head):
    """Rolls a request back at its first bad sample, which it does not name."""

    ERRORS = {
        "future": "out of bounds: timestamp is too far in the future",
        "old": "out of bounds",
        "order": "out of order sample",
        "duplicate": "duplicate sample for timestamp",
    }

    def write(self, samples):
        if fault := next(filter(None, (self.fault(*sample) for sample in samples)), None):
            return self.ERRORS[fault]
        for sample in samples:
            self.append(*sample)
        return None


class Mimir(_Head):
    """Keeps every good sample and names one bad one: that of whichever ingester answers first."""

    IDS = {
        "old": "sample-timestamp-too-old",
        "order": "sample-out-of-order",
        "duplicate": "sample-duplicate-timestamp",
    }

    def __init__(self, max_series=10**9):
        super().__init__()
        self.max_series, self.rng = max_series, random.Random(0)

    def write(self, samples):
        invalid, refused = [], []
        for labels, at, value in samples:
            rest = ", ".join(f'{name}="{text}"' for name, text in labels[1:])
            series, fault = f"{labels[0][1]}{{{rest}}}", self.fault(labels, at, value)
            if any(len(text) > 2048 for _, text in labels):
                invalid.append(
                    f"too long, series: '{series[:200]}' (err-mimir-label-value-too-long)"
                )
            elif fault == "future":
                why = f"timestamp: {at} series: '{labels[0][1]}' (err-mimir-too-far-in-future)"
                invalid.append(f"received a sample too far in the future, {why}")
            elif fault:
                when = datetime.fromtimestamp(at / 1000, UTC).isoformat().replace("+00:00", "Z")
                refused.append(
                    f"the sample has been rejected (err-mimir-{self.IDS[fault]}). The affected "
                    f"sample has timestamp {when} and is from series {series} (sampled 1/10)"
                )
            elif labels not in self.series and len(self.series) >= self.max_series:
                refused.append("per-user series limit exceeded (err-mimir-max-series-per-user)")
            else:
                self.append(labels, at, value)
        if refused:
            return f"failed pushing to ingester: user=anonymous: {self.rng.choice(refused)}"
        return invalid[0] if invalid else None
