"""A shared file system: how its latency follows the load, and what its clients and server count.

Nothing here knows which job was meant to be the aggressor. Jobs slow down by their own waiting.
"""

from random import Random

import numpy as np

from racktel.demo.cluster.world.files import Files
from racktel.demo.cluster.world.model import (
    CPU,
    ETHERNET,
    GIB,
    GPU,
    METADATA,
    MIB,
    READ,
    SLOT,
    WRITE,
    Numbers,
    SimulatedNode,
    SimulatedRun,
    SimulatedStorage,
    Site,
    Task,
)
from racktel.demo.cluster.world.slurmd import uid_of

# What a task asks of it: rates of requests and bytes, and seconds of waiting a second.
CALLS, REQUESTS, BYTES, CALL_WAIT, REQUEST_WAIT = range(5)
CAPACITY = np.array([20_000, 4 * GIB])  # calls and bytes a second
POOL = "5a1e0000-0000-4000-8000-00000000da05"
_LATENCY = np.array([0.0006, 0.004])
_KNEE = 0.85  # of the capacity, from which queues grow quickly
_LARGE_FROM = 70 * MIB  # a second, of writes; such a job's requests are four times as large
_LUSTRE = "sys/kernel/debug/lustre"
_MOUNT = "ffff8e5a7c3b9000"


def _slots(storage: SimulatedStorage, run: SimulatedRun) -> slice:
    first = round((run.start - storage.start) / SLOT)
    return slice(first, first + run.slots)


def _demand(task: Task) -> Numbers:
    return np.column_stack([task.rates[:, METADATA], task.rates[:, READ] + task.rates[:, WRITE]])


def settle(site: Site, chance: Random, unfazed: list[SimulatedRun]) -> dict[SimulatedRun, Numbers]:
    """Slows the runs, and returns each one's speed in each slot. The `unfazed` keep their pace."""
    storage, noise = site.storage, np.random.default_rng(chance.getrandbits(64))
    assert storage
    load = np.zeros((round((max(run.end for run in site.runs) - storage.start) / SLOT) + 2, 2))
    for run in site.runs:
        load[_slots(storage, run)] += sum(map(_demand, run.tasks)) / CAPACITY
    if storage.kind != "lustre":  # one server does both
        load[:] = load.sum(axis=1, keepdims=True)
    factor = 1 + 0.6 * load + 25 * np.clip(load - _KNEE, 0, 1.5)
    for since, until, times in storage.troubles:
        factor[round((since - storage.start) / SLOT) : round((until - storage.start) / SLOT)] *= (
            times
        )
    speeds = {}
    for run in site.runs:
        slow = factor[_slots(storage, run)]
        own = _LATENCY * noise.lognormal(0, 0.35, 2)  # programs differ
        asked = [_asked(task, own) for task in run.tasks]
        # The ranks wait for each other. A heavy writer has many requests under way.
        waiting = np.max([table[:, CALL_WAIT:] for table in asked], axis=0).clip(max=0.4)
        speed = 1 / (1 + (waiting * (slow - 1)).sum(axis=1) * (run not in unfazed))
        spins = run.cpus > 8 and len(run.tasks) > 1 and chance.random() < 0.4
        for task, table in zip(run.tasks, asked, strict=True):
            table *= speed[:, None]
            table[:, CALL_WAIT:] *= slow * noise.lognormal(0, 0.3, slow.shape)
            task.rates[:, [READ, WRITE, METADATA]] *= speed[:, None]
            task.rates[:, GPU:] *= speed[:, None]
            task.rates[:, CPU] *= 1 if spins else speed
            if storage.kind != "lustre":
                task.rates[:, ETHERNET] += table[:, BYTES]
                task.rates[:, [READ, WRITE, METADATA]] = 0
            storage.sums[task] = np.vstack([np.zeros(5), np.cumsum(table, axis=0) * SLOT])
        speeds[run] = speed
    return speeds


def _asked(task: Task, latency: Numbers) -> Numbers:
    calls, moved = _demand(task).T
    size = np.where(task.rates[:, WRITE] > _LARGE_FROM, 4, 1)
    requests = moved / (size * MIB)
    return np.column_stack(
        [calls, requests, moved, calls * latency[0], requests * size * latency[1]]
    )


def done(storage: SimulatedStorage, run: SimulatedRun, task: Task, now: float) -> Numbers:
    sums = storage.sums[task]
    at = min(max((now - run.start) / SLOT, 0), run.slots)
    slot = min(int(at), run.slots - 1)
    totals: Numbers = sums[slot] + (at - slot) * (sums[slot + 1] - sums[slot])
    return totals


def show_client(storage: SimulatedStorage, node: SimulatedNode, files: Files, now: float) -> None:
    every = [done(storage, run, task, now) for run, task in node.work]
    calls, requests, moved, call_wait, request_wait = np.sum(every, axis=0).tolist()
    if storage.kind == "lustre":
        line = (
            "snapshot_time 0.0 secs.nsecs\nreq_waittime {:.0f} samples [usec] 1 9 {:.0f} 0".format
        )
        files.write(
            f"{_LUSTRE}/mdc/scratch-MDT0000-mdc-{_MOUNT}/stats", line(calls, 1e6 * call_wait)
        )
        for target, part in enumerate((0.7, 0.3)):
            sizes = f"\nwrite_bytes {requests * part:.0f} samples [bytes] 1 9 {moved * part:.0f} 0"
            text = line(requests * part, 1e6 * request_wait * part) + sizes
            files.write(f"{_LUSTRE}/osc/scratch-OST000{target}-osc-{_MOUNT}/stats", text)
    elif storage.kind == "nfs":
        line = "{0:.0f} {0:.0f} 0 0 0 0 {1:.0f} {1:.0f} 0".format
        files.write(
            "proc/self/mountstats",
            f"device {storage.server}:/export/{node.work[0][0].user} mounted on /home with fstype "
            f"nfs4 statvers=1.1\n\tbytes:\t0 0 0 0 0 {moved:.0f} 0 0\n\tper-op statistics\n"
            f"\t     GETATTR: {line(calls, 1e3 * call_wait)}\n"
            f"\t       WRITE: {line(requests, 1e3 * request_wait)}",
        )


def show_server(site: Site, files: Files, now: float) -> None:
    """Lustre's `job_stats`."""
    assert site.storage
    metadata, data = ["job_stats:"], ["job_stats:"]
    for run in (run for run in site.runs if run.start < now < run.end + 600):
        totals = np.sum([done(site.storage, run, task, now) for task in run.tasks], axis=0)
        head = f"- job_id:          {run.id}.{uid_of(run)}\n  snapshot_time:   {now:.0f}\n"
        metadata.append(f"{head}  getattr:  {{ samples: {totals[CALLS]:.0f}, unit:  reqs }}")
        data.append(
            f"{head}  write_bytes: {{ samples: {totals[REQUESTS]:.0f}, unit: bytes, min: 1, "
            f"max: 9, sum: {totals[BYTES]:.0f} }}"
        )
    files.write("proc/fs/lustre/mdt/scratch-MDT0000/job_stats", "\n".join(metadata))
    files.write("proc/fs/lustre/obdfilter/scratch-OST0000/job_stats", "\n".join(data))
