"""`racktel likwid eval` against real likwid-perfctr results, and a real collector's settings."""

import json
from pathlib import Path

import pytest

from racktel.receivers.likwid.groups import read_group
from racktel.receivers.likwid.source import LikwidSource
from racktel.testing import poll, value
from tests.standins import compile_library
from tests.support import racktel, shared, unavailable

FOLDER = shared("hpc", "likwid")


@pytest.mark.parametrize("path", sorted(FOLDER.glob("oracle-*.json")), ids=lambda path: path.stem)
def test_eval_gives_what_likwid_perfctr_printed(path):
    oracle = json.loads(path.read_text())
    group = Path("/usr/share/likwid/perfgroups", oracle["architecture"], f"{oracle['group']}.txt")
    if not group.exists():
        unavailable("likwid")
    ours = json.loads(racktel("likwid", "eval", group, path).stdout)
    for title, printed in oracle["derived"].items():
        # The clock was printed to three digits, and the results to four places.
        relative = 3e-3 if "inverseClock" in read_group(group).metrics[title].names else 2e-5
        for got, expected in zip(ours[title], printed, strict=True):
            assert abs(got - expected) <= 5e-5 + relative * abs(expected), title


def test_cc_metric_collectors_file_is_taken_as_it_is(tmp_path):
    settings = {
        "collectors_file": str(FOLDER / "cc-likwid-zen3.json"),
        "liblikwid_path": compile_library("likwid.c", tmp_path / "liblikwid.so"),
        "lockfile_path": str(tmp_path / "lock"),
        "duration": "10ms",
    }
    found = poll(LikwidSource, settings)
    published = {p.metric.name for p in found if "." not in p.metric.name}
    assert published == {"ipc", "flops_any", "clock", "pwr_core", "pwr_pkg", "mem_bw"}
    # Socket 1 begins at the third thread; two sets of four channels, 64 bytes a count, in 0.5 s.
    expected = 2 * 4 * 3 * 64 / 0.5 / 1e6
    assert value(found, "mem_bw", **{"type-id": "1"}) == pytest.approx(expected)
