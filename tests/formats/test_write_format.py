"""Remote write's requests, as protobuf's parser reads them."""

import struct

import numpy as np
import pytest

from racktel.caching import BoundedCache
from racktel.formats.prometheus import write_format
from racktel.formats.prometheus.write_format import SeriesTemplate, WriteRequest, encode_label
from racktel.formats.samples import Family, Sample
from racktel.model.views import view

WRITE = view(
    "Write",
    Write={1: "series *Series"},
    Series={1: "labels *Label", 2: "samples *bytes"},
    Label={1: "name bytes", 2: "value bytes"},
)
NAMES = "host", "jobid", "rank"


def read(field):
    (series,) = WRITE.FromString(field).series
    (sample,) = series.samples
    time_ms = sum((byte & 127) << 7 * at for at, byte in enumerate(sample[10:]))
    labels = [(label.name.decode(), label.value.decode()) for label in series.labels]
    return labels, struct.unpack_from("<d", sample, 1)[0], time_ms


@pytest.mark.parametrize("room", [2**20, 60_000])
def test_hosts_that_share_a_form_keep_their_own_labels_and_numbers(room, monkeypatch):
    monkeypatch.setattr(write_format._forms, "kept", BoundedCache(room))
    family = Family("m", "gauge", "")
    samples = [
        Sample(family, "m", (("cpu", str(n)), ("interface" if n % 3 else "mode", "x" * (n % 7))))
        for n in range(250)
    ]
    large, small = SeriesTemplate(samples, NAMES), SeriesTemplate(samples[:3], NAMES)
    request, expected = WriteRequest(), []
    for host in range(14):
        resource = [("host", f"n{host}"), ("jobid", str(host**2))]
        resource += [("rank", "0")] if host > 8 else []
        labels = [*(encode_label(*pair) for pair in resource), b""][:3]
        for template, start in (large, 100 if host == 6 else 0), (small, 0):
            count = len(template.lengths)
            values = np.arange(count) + host / 16
            times = 1_800_000_000_000 + host + host % 2 * np.arange(count, dtype=np.uint64)
            request.add(template, labels, values, times * np.uint64(10**6), start)
            expected += [
                (sorted([("__name__", "m"), *samples[n].labels, *resource]), values[n], times[n])
                for n in range(start, count)
            ]
    assert len(write_format._forms.kept) > 0
    assert b"".join(request.fields()) == request.encode()
    assert [*map(read, request.fields())] == expected
