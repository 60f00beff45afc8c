"""What naming executables costs a node, and what a job's advice costs the store, in CPU time.

python -m benchmarks.advice
"""

import statistics
import subprocess
import tempfile
import time
from pathlib import Path

from racktel.jobs.node.cgroups import CgroupReading
from racktel.jobs.node.executables import Executables
from racktel.jobs.node.tracked import TrackedJob
from racktel.jobs.records import Record
from racktel.jobs.store import JobStore

_PROCESSES, _POLL_SECONDS, _HOUR, _GIB = 128, 10, 3600, 2**30


def share_of_a_core(folder: Path, pids: list[int], jobs: int) -> float:
    """Over the jobs' first hour. The processes are real, and their cgroups plain files."""
    members = []
    for number in range(jobs):
        top = folder / f"{jobs}/job_{number}"
        for place, pid in enumerate(pids[number::jobs]):
            (task := top / f"step_0/user/task_{place}").mkdir(parents=True)
            (task / "cgroup.procs").write_text(f"{pid}\n")
        members.append((TrackedJob(str(number), 0), CgroupReading(str(number), {"": top})))
    executables, tracked, began = (
        Executables(Path("/")),
        [m[0] for m in members],
        time.process_time(),
    )
    for now in range(0, _HOUR, _POLL_SECONDS):
        executables.look(executables.due(tracked, members, now), now)
    assert all([*executables.busiest(job)] == ["sort"] for job in tracked)
    return (time.process_time() - began) / _HOUR


def seconds_for_guidance(folder: Path, runs: int) -> float:
    """All the runs are the same user's, and of the same work."""
    usual = {"user": "user1", "state": "COMPLETED", "nodes": 1, "cpus": 4, "memory": 64 * _GIB}
    usual |= {"time_limit": 86400, "cpu_seconds": 9000, "max_rss": _GIB, "used_memory": _GIB}
    with JobStore(str(folder / f"{runs}.db")) as store:
        store.add_records(
            [
                Record(str(n), name=f"gmx{n}", start=1.7e9 + n, end=1.7e9 + n + _HOUR, **usual)
                for n in range(runs)
            ]
        )
        job, times = store.job("1"), []
        assert job
        for _ in range(5):
            began = time.process_time()
            store.guidance(job)
            times.append(time.process_time() - began)
    return statistics.median(times)


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        processes = [subprocess.Popen(["sort"], stdin=subprocess.PIPE) for _ in range(_PROCESSES)]
        try:
            for jobs in 1, 8, _PROCESSES:
                share = share_of_a_core(Path(scratch), [one.pid for one in processes], jobs)
                print(f"{_PROCESSES} processes in {jobs} jobs: {share:.4%} of a core")
        finally:
            for process in processes:
                process.communicate()
        for runs in 100, 50_000:
            seconds = seconds_for_guidance(Path(scratch), runs)
            print(f"advice and usual figures from {runs:,} runs: {seconds * 1e3:.0f} ms")


if __name__ == "__main__":
    main()
