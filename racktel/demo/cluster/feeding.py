"""Gives a job store what a site's nodes sent, and the scheduler's accounting, as time passes."""

from collections import defaultdict
from random import Random

from racktel.api import Batch, Signal
from racktel.demo.cluster.clock import wall_clock
from racktel.demo.cluster.playing import Delivery
from racktel.demo.cluster.world.model import CPU, SLOT, SimulatedRun, Site
from racktel.jobs.events.model import Event
from racktel.jobs.events.records import events_in
from racktel.jobs.records import Record
from racktel.jobs.storage.retention import note_silence
from racktel.jobs.store import JobStore
from racktel.model.batch import Part

_WRITE_SECONDS = 120
_SETTLE_SECONDS = 1800
AFTERWARDS_SECONDS = 6 * 3600


def record_of(site: Site, run: SimulatedRun) -> Record:
    """As sacct has it. A job has one task on each node, whose memory is read twice a minute."""
    nodes, seconds = len(run.tasks), run.end - run.start
    peaks = [int(task.need[:: 30 // SLOT].max()) for task in run.tasks]
    return Record(
        id=run.shown_id or str(run.id),
        raw_id=str(run.id),
        cluster=site.name.title(),
        name=run.name,
        user=run.user,
        account="simulated",
        queue="batch",
        state=run.state,
        exit_code="{}:{}".format(*run.exit),
        submit=int(run.submit),
        start=int(run.start),
        end=int(run.end),
        exact_times=True,
        time_limit=run.time_limit,
        nodes=nodes,
        cpus=run.cpus * nodes,
        requested_cpus=run.cpus * nodes,
        gpus=run.gpus * nodes,
        memory=run.memory * nodes,
        nodelist=",".join(task.node.name for task in run.tasks),
        cpu_seconds=sum(float(t.done(seconds)[CPU]) for t in run.tasks if t not in run.crashes),
        max_rss=max(peaks),
        suspended=(run.suspended[1] - run.suspended[0]) * SLOT if run.suspended else 0,
        used_memory=sum(peaks),
        tasks=nodes,
    )


def feed(store: JobStore, site: Site, deliveries: list[Delivery]) -> None:
    """Summaries are made now and then on the way, as in a running tier."""
    chance = Random(site.seed)
    parts: dict[int, list[Part]] = defaultdict(list)
    records: dict[int, list[Record]] = defaultdict(list)
    events: dict[int, list[Event]] = defaultdict(list)
    for moment, batch in deliveries:
        if batch.signal is Signal.LOGS:
            events[int(moment // _WRITE_SECONDS)] += events_in(batch, moment)[0]
        else:
            parts[int(moment // _WRITE_SECONDS)] += batch.parts
    for run in site.runs if site.has_accounting else ():
        arrival = run.end + chance.choice([1, 300, 3600])
        records[int(arrival // _WRITE_SECONDS)].append(record_of(site, run))
    with wall_clock() as clock:
        settled = 0.0
        for turn in sorted(parts.keys() | records.keys() | events.keys()):
            clock.now = (turn + 1) * _WRITE_SECONDS
            store.add_records(records[turn])
            store.add_events(events[turn])
            store.add_batch(Batch(Signal.METRICS, parts[turn]))
            if clock.now >= settled + _SETTLE_SECONDS:
                store.settle()
                settled = clock.now
        clock.now += AFTERWARDS_SECONDS
        store.settle()
        note_silence(store.database, clock.now)
        store.settle()
