"""`hostmetrics` beside the Go Collector, on a made-up /proc and on this machine's."""

import os
from pathlib import Path

import pytest

from racktel.api import ConfigError, Signal
from racktel.receivers.hostmetrics.metrics import BY_SCRAPER
from racktel.receivers.hostmetrics.source import HostMetricsSource
from racktel.testing import build, poll, value
from tests.collector import collecting, expected, items
from tests.support import eventually

NET = "Inter-|\n face |\n    lo: 1 2 0 0 0 0 0 0 1 2 0 0 0 0 0 0\n"
NET += "  eth0:123456789012 20 3 4 0 0 0 0 50 60 7 8 0 0 0 0\n veth1: 9" + " 9" * 15 + "\n"
FILES = {
    "stat": """cpu  300 30 90 2000 12 2 4 6 0 0
cpu0 100 10 40 1000 5 1 2 3 0 0
cpu1 200 20 50 1000 7 1 2 3 0 0
ctxt 5
btime 1700000000
processes 4321
procs_running 1
procs_blocked 0
""",
    "cpuinfo": "processor\t: 0\ncpu MHz\t: 2000.0\n\nprocessor\t: 1\ncpu MHz\t: 2000.0\n\n",
    "loadavg": "1.50 0.75 0.25 1/200 999\n",
    "meminfo": """MemTotal: 1000000 kB
MemFree: 100000 kB
MemAvailable: 600000 kB
Buffers: 50000 kB
Cached: 300000 kB
Dirty: 12 kB
Shmem: 2000 kB
SReclaimable: 40000 kB
SUnreclaim: 10000 kB
HugePages_Total: 800
HugePages_Free: 600
HugePages_Rsvd: 1
HugePages_Surp: 0
Hugepagesize: 2048 kB
""",
    "vmstat": "pgpgin 10\npgpgout 20\npswpin 3\npswpout 4\npgfault 500\npgmajfault 7\n",
    "diskstats": """ 8 0 sda 10 2 300 1500 40 5 600 2500 1 3500 4500 0 0 0 0
 8 1 sda1 1 0 8 1 0 0 0 0 0 1 1 0 0 0 0
 7 0 loop0 0 0 0 0 0 0 0 0 0 0 0 0 0 0 0
""",
    "net/dev": NET,
    "filesystems": "nodev\ttmpfs\nnodev\tproc\n\text4\n\txfs\n",
    "1/mountinfo": """20 1 8:1 / / rw - ext4 /dev/sda1 rw
21 20 0:5 / /proc rw - proc proc rw
22 20 8:2 / /my\\040data rw shared:1 - xfs /dev/sda2 ro
23 20 8:1 /srv /bound rw - ext4 /dev/sda1 rw
24 20 8:3 / /snap/a ro - ext4 /dev/sda3 ro
25 20 0:9 / /run rw - tmpfs tmpfs rw
""",
}


@pytest.fixture
def root(tmp_path):
    for name, text in FILES.items():
        (path := tmp_path / "proc" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    for name in "my data", "bound", "snap/a", "run":
        (tmp_path / name).mkdir(parents=True)
    return str(tmp_path)


def everything(scraper):
    return {"metrics": {metric.name: {"enabled": True} for metric in BY_SCRAPER[scraper].values()}}


def scraped(binary, settings, scrapers):
    """The first poll of each scraper, without what differs from run to run."""
    receivers = {"hostmetrics": settings | {"initial_delay": "0s", "scrapers": scrapers}}

    def found():
        return [one for one in items(Signal.METRICS, received) if "scraper" in one["scope"]["name"]]

    with collecting(binary, Signal.METRICS, receivers) as received:
        eventually(lambda: len({one["scope"]["name"] for one in found()}) == len(scrapers))
        rows = found()
    for row in rows:
        row["scope"], point = row["scope"]["name"].rpartition("/")[2], row["point"]
        own = row.pop("resource").get("attributes", {})
        row["resource"] = sorted(own.keys() - {"host.name", "service.instance.id"})
        del row["description"], point["timeUnixNano"]
        point.pop("startTimeUnixNano", None)
        if "asDouble" in point:
            point["asDouble"] = round(point["asDouble"], 9)
    return rows


def ordered(rows):
    return sorted(
        rows, key=lambda row: (row["name"], sorted(row["point"].get("attributes", {}).items()))
    )


def without_values(rows):
    for row in rows:
        row["point"] = {k: v if k == "attributes" else "any" for k, v in row["point"].items()}
    return rows


def test_values_are_the_collectors(root):
    memory = everything("memory")
    del memory["metrics"]["system.memory.page_size"]
    scrapers = {
        "cpu": {"metrics": {"system.cpu.time": {"attributes": ["cpu", "state"]}}},
        "load": None,
        "memory": memory,
        "paging": {"metrics": {"system.paging.usage": {"enabled": False}}},
        "disk": {
            "exclude": {"devices": ["sda1"], "match_type": "strict"},
            "metrics": {
                "system.disk.io": {"attributes": ["device"], "aggregation_strategy": "max"}
            },
        },
        "network": {
            "exclude": {"interfaces": ["^veth"], "match_type": "regexp"},
            "metrics": {"system.network.connections": {"enabled": False}},
        },
    }

    def produce(binary):
        return ordered(scraped(binary, {"root_path": root}, scrapers))

    assert produce(None) == expected(Path(__file__).parent / "expected/hostmetrics.json", produce)


def test_the_same_file_systems_are_chosen(root):
    snaps = {"mount_points": ["^/snap($|/)"], "match_type": "regexp"}
    scrapers = {"filesystem": everything("filesystem") | {"exclude_mount_points": snaps}}

    def produce(binary):
        return ordered(without_values(scraped(binary, {"root_path": root}, scrapers)))

    assert produce(None) == expected(Path(__file__).parent / "expected/filesystems.json", produce)


def test_this_machine_gives_the_same_series(processes, tmp_path):
    (tmp_path / "a-sleeper-with-a-long-name").symlink_to("/bin/sleep")
    processes.start(tmp_path / "a-sleeper-with-a-long-name", "100")
    sleeper = {"names": ["a-sleeper-with-a-long-name"], "match_type": "strict"}
    only_sockets = {"include": {"interfaces": ["none"], "match_type": "strict"}}
    process = everything("process") | {"include": sleeper, "mute_process_all_errors": True}
    scrapers = {"cpu": None, "system": None, "network": only_sockets, "process": process}

    def produce(binary):
        return ordered(without_values(scraped(binary, {}, scrapers)))

    assert produce(None) == expected(Path(__file__).parent / "expected/this_host.json", produce)


def test_sizes_are_the_kernels_and_a_broken_scraper_costs_only_itself(root):
    os.remove(f"{root}/proc/meminfo")
    scrapers = {"filesystem": None, "memory": None, "load": {"cpu_average": True}}
    found = poll(HostMetricsSource, {"root_path": root, "scrapers": scrapers})
    sizes = (
        value(found, "system.filesystem.usage", mountpoint="/", state=state)
        for state in ("used", "free", "reserved")
    )
    assert sum(sizes) == os.statvfs(root).f_blocks * os.statvfs(root).f_frsize
    assert value(found, "system.cpu.load_average.1m") == 0.75
    up = {one.attributes["target"]: one.value for one in found if one.metric.name.endswith("up")}
    assert up == {"filesystem": 1, "load": 1, "memory": 0}


def test_processes_are_counted_by_state(root):
    for pid, line in {7: "(a) R (b) S 1", 8: "(c) Z 1", 9: "(d) S 1"}.items():
        os.mkdir(f"{root}/proc/{pid}")
        Path(f"{root}/proc/{pid}/stat").write_text(f"{pid} {line}\n")
    found = poll(HostMetricsSource, {"root_path": root, "scrapers": {"processes": None}})
    counts = {one.attributes["status"]: one.value for one in found if "status" in one.attributes}
    assert counts == {"sleeping": 2, "zombies": 1, "running": 1, "blocked": 0}


@pytest.mark.parametrize(
    ("scrapers", "message"),
    [
        ({}, "name at least one"),
        ({"nfs": None}, "`hpc` receiver"),
        ({"cpu": {"metrics": {"system.cpu.tim": {"enabled": True}}}}, "mean `system.cpu.time`"),
        ({"disk": {"include": {"devices": ["a"]}}}, "`match_type` is required"),
        ({"disk": {"include": {"devices": ["", "("], "match_type": "regexp"}}}, "regular expr"),
    ],
)
def test_wrong_settings_are_named(scrapers, message):
    with pytest.raises(ConfigError, match=message):
        build(HostMetricsSource, {"scrapers": scrapers})
