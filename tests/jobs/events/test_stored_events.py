"""Events in the job store, on SQLite and on a real PostgreSQL."""

import itertools
from dataclasses import replace

import pytest

from racktel.jobs.events.kinds import event_of
from racktel.jobs.events.model import KERNEL, EventFilter, Nature
from racktel.jobs.events.records import as_batch, events_in
from racktel.jobs.ingest.heartbeats import Heartbeats
from racktel.jobs.model import Rights, Severity
from racktel.jobs.storage import events as stored_events
from racktel.jobs.storage.silence import SilenceWatch
from racktel.model.batch import Batch, Encoded
from racktel.model.resource import Resource
from racktel.model.signal import Signal
from tests.job_data import START
from tests.jobs.test_job_store import new_postgres, new_url, record, store  # noqa: F401

# ruff: noqa: F811


def at(seconds, kind, part="host", host="n1", **fields):
    return event_of(kind, START + seconds, host, part, **fields)


def kinds(found):
    return [event.kind for event in found]


def test_an_event_is_the_same_after_otlp_and_the_store(store):
    event = at(
        1.25, "link_up", "port:ib0", text="ib0: \u00e9", until=START + 9, count=3, id="a", job="7",
        aliases=("pci:0000:3b:00",), cluster="Alpha", source=KERNEL, simulated=True,
    )  # fmt: skip
    arrived = Batch.decode(Signal.LOGS, as_batch([event], 1).encode())
    assert events_in(arrived, START) == ([event], 0)
    store.add_events([event])
    assert store.events() == [event]


@pytest.mark.parametrize(
    "wrong",
    [{"time": 5}, {"until": float("inf")}, {"count": -1}, {"kind": "A b"}, {"host": ""}],
)
def test_a_record_that_cannot_be_an_event_costs_only_itself(wrong):
    good = at(0, "reboot", id="a")
    assert events_in(as_batch([replace(good, **wrong), good], 1), START) == ([good], 1)


def test_reports_may_come_twice_and_in_any_order(store):
    down, up = at(0, "link_down", "port:a", id="d"), at(1, "link_up", "port:a", id="u")
    reports = down, up, *(replace(e, count=2, until=e.time + 10) for e in (down, up))
    for number, order in enumerate(itertools.permutations(reports)):
        for report in *order, order[0]:
            store.add_events([replace(report, host=f"n{number}")])
    found = store.events(EventFilter(kinds=["link_down"]))
    assert [(e.count, e.until - START, e.ended - START) for e in found] == [(2, 10, 11)] * 24


def test_a_fault_stands_until_its_own_part_recovers_or_the_host_reboots(store):
    store.add_events([at(0, "part_failed", "fan:1"), at(1, "disk_failed", "disk:a", source=KERNEL)])
    store.add_events([at(5, "part_recovered", "fan:2"), at(5, "part_recovered", "fan:1", "n2")])
    assert kinds(store.events(EventFilter(since=START + 10**7))) == ["part_failed", "disk_failed"]
    store.add_events([at(20, "reboot")])
    assert not store.events(EventFilter(standing=True))
    store.add_events([at(0, "part_failed", "fan:1", until=START + 25)])  # it is still there
    assert kinds(store.events(EventFilter(standing=True))) == ["part_failed"]
    store.add_events([at(30, "part_recovered", "fan:1"), at(40, "part_failed", "fan:1")])
    faults = store.events(EventFilter(natures=[Nature.HARDWARE]))
    assert [event.ended for event in faults] == [START + 30, START + 20, None]
    stored_events.expire(store.database, START + 100)
    assert [event.time for event in store.events()] == [START + 40]


def test_filters(store):
    gpu = at(0, "gpu_fault", "gpu:GPU-Ab", aliases=("pci:0000:3b:00",), cluster="Alpha")
    store.add_events([gpu, at(10, "disk_timeout", "disk:sda", "N2.example.org")])
    for wanted in (
        {"part": "gpu"}, {"part": "gpu:gpu-ab"}, {"part": "pci:0000:3B:00"}, {"hosts": ["N1.x"]},
        {"severity": Severity.CRITICAL}, {"until": START + 9},
    ):  # fmt: skip
        assert kinds(store.events(EventFilter(**wanted))) == ["gpu_fault"]
    assert not store.events(EventFilter(part="disk:sd")) + store.events(EventFilter(part="%"))
    assert kinds(store.events(EventFilter(cluster="beta"))) == ["disk_timeout"]
    assert kinds(store.events(limit=1)) == ["disk_timeout"]
    assert len(store.events(EventFilter([f"n{n}" for n in range(12_000)], "alpha"))) == 2


def test_a_user_learns_nothing_of_a_neighbours_process_or_job(store):
    store.add_records([record("7"), record("8", user="other", account="lab", nodelist="n[1,3]")])
    store.add_events(
        [
            at(1, "out_of_memory", text="task=mine", job="7"),
            at(2, "out_of_memory", text="task=secret", job="8"),
            at(3, "gpu_program_error", text="name=secret"),
            at(4, "gpu_fault", text="Xid 79, name=secret", job="8"),
            at(5, "gpu_fault", host="n3"),
            at(1230, "disk_error"),
            at(9000, "out_of_memory", text="an id that was used again: secret", job="7"),
        ]
    )
    mine = store.events(EventFilter(rights=Rights("user1")))
    assert [(e.text, e.job) for e in mine] == [("task=mine", "7"), ("A GPU failed", "")]
    assert store.events_of(store.job("7"), Rights("user1")) == mine
    assert len(store.events_of(store.job("7"))) == 4
    leader = store.events(EventFilter(rights=Rights("pi", accounts=("lab",))))
    assert [event.time - START for event in leader] == [2, 4, 5]
    assert not store.events(EventFilter(rights=Rights()))


def test_an_event_of_no_job_is_not_that_of_a_job_with_no_raw_id(store):
    store.add_records([record("7", raw_id="", user="user1")])
    store.add_events([at(1, "out_of_memory", text="task=x"), at(2, "gpu_fault", text="name=x")])
    assert [e.text for e in store.events(EventFilter(rights=Rights("user1")))] == ["A GPU failed"]


def test_a_flood_costs_only_its_own_kind_on_its_own_host(store, monkeypatch):
    monkeypatch.setattr(stored_events, "MAX_OF_A_HOST", 10)
    store.add_events([at(0, "gpu_fault"), at(0, "out_of_memory", host="n2")])
    assert store.add_events([at(n, "out_of_memory") for n in range(1, 101)]) == 91
    assert [event.time - START for event in store.events()] == [0, 0, *range(92, 101)]


def test_a_polled_fault_that_nobody_confirms_ends_where_it_was_last_seen(store):
    fan = at(0, "part_failed", "fan:1", until=START + 900, source="redfish")
    store.add_events([fan, at(1, "disk_failed", source=KERNEL)])
    stored_events.end_unconfirmed(store.database, START + 86400)
    assert [event.ended for event in store.events()] == [START + 900, None]
    store.add_events([replace(fan, until=START + 90000)])
    assert store.events()[0].stands


def test_a_host_is_silent_only_for_time_in_which_it_could_have_been_heard(store):
    watch, clock = SilenceWatch(store.database, 300), itertools.count(START, 60)

    def minutes(count, *hosts, replica=None):
        for now in itertools.islice(clock, count):
            (replica or watch).look({(host, "alpha"): now for host in hosts}, now)
        return [(e.kind, e.host, (e.time - START) / 60, e.stands) for e in store.events()]

    assert minutes(10, "n1", "n2", "n3") == []
    assert minutes(20) == []  # the tier's own network is down
    assert minutes(2, "n1") == minutes(2, "n1", "n2", "n3") == []
    for _ in range(30):  # and now the tier itself
        next(clock)
    assert minutes(4, "n1") == minutes(6, "n1", "n2", "n3") == []
    silent = minutes(7, "n1", "n2")
    assert silent == [("host_silent", "n3", 73, True)]
    assert minutes(7, "n1", "n2", replica=SilenceWatch(store.database, 300)) == silent
    assert minutes(2, "n1", "n2", "n3") == [
        ("host_silent", "n3", 73, False),
        ("host_back", "n3", 88, False),
    ]


def test_only_a_hosts_own_sources_are_its_heartbeat():
    heartbeats = Heartbeats()
    for host, instance in ("n1.x", "n1.x/host"), ("n2", "head/redfish/https://b"), ("n3", "a/host"):
        about = Resource.of({"host.name": host, "service.instance.id": instance})
        heartbeats.note(Batch(Signal.METRICS, [(about, Encoded(b"", 1))]))
    assert [*heartbeats.take()] == [("n1", "")]
