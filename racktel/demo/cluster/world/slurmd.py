"""What Slurm does on a node: cgroups, processes, and the variables that it gives to hooks."""

from dataclasses import dataclass

import numpy as np

from racktel.demo.cluster.world.files import Files
from racktel.demo.cluster.world.model import CPU, NODE_CPUS, SimulatedNode, SimulatedRun, Site, Task

_TOP = "sys/fs/cgroup"
_SCOPE = f"{_TOP}/system.slice/slurmstepd.scope"
_V1 = {"cpu": "cpu,cpuacct", "memory": "memory", "cpuset": "cpuset", "freezer": "freezer"}
_PAGE = 4096
_FAULTS_A_CPU_SECOND = 20  # of memory that is freed and taken again


def variables(site: Site, run: SimulatedRun, task: Task, ended: bool = False) -> dict[str, str]:
    repeats = f"(x{len(run.tasks)})" * (len(run.tasks) > 1)
    given = {
        "ID": run.id,
        "USER": run.user,
        "UID": uid_of(run),
        "ACCOUNT": "simulated",
        "PARTITION": "batch",
        "NUM_NODES": len(run.tasks),
        "CPUS_PER_NODE": f"{run.cpus}{repeats}",
    }
    given["RESTART_COUNT"] = sum(one.id == run.id and one.start < run.start for one in site.runs)
    if task.gpus:
        numbers = task.gpus if site.detects_gpus else [task.node.gpu_minors[g] for g in task.gpus]
        given["GPUS"] = ",".join(map(str, sorted(numbers)))
    if ended:
        given["EXIT_CODE2"] = "{}:{}".format(*run.exit)
    return {f"SLURM_JOB_{name}": str(value) for name, value in given.items()}


def pid_of(run: SimulatedRun) -> int:
    return 1000 + run.id % 100_000


def uid_of(run: SimulatedRun) -> int:
    return 61_000 + run.id % 7


@dataclass
class _Cgroup:
    run: SimulatedRun
    task: Task
    made: float
    step: str
    folders: dict[str, str]  # by v1's controller

    def cpu(self, now: float) -> float:
        before, after = (self.task.done(moment - self.run.start) for moment in (self.made, now))
        return float(after[CPU] - before[CPU])


class Slurmd:
    """For one boot of a node."""

    def __init__(self, site: Site, node: SimulatedNode, files: Files) -> None:
        self._site, self._node, self._files = site, node, files
        self._cgroups: dict[Task, _Cgroup] = {}
        self._past_cpu = 0.0
        if site.cgroups == "v2":
            files.write(f"{_TOP}/cgroup.controllers", "cpuset cpu memory")
            files.write(f"{_SCOPE}/system/cpu.stat", "usage_usec 0")
        elif site.cgroups and site.constrains_cores:
            files.write(f"{_TOP}/cpuset/slurm/cpuset.cpus", f"0-{NODE_CPUS - 1}")

    def announce(self, job: object, now: float) -> None:
        """TACC's prolog and epilog."""
        self._files.write("run/stats_jobid", job)
        self._files.date("run/stats_jobid", now + self._node.skew)

    def start_step(self, run: SimulatedRun, task: Task, now: float) -> None:
        site, write, pid = self._site, self._files.write, pid_of(run)
        if site.cgroups == "v2":
            folders = dict.fromkeys(_V1, f"{_SCOPE}/job_{run.id}")
            write(f"{folders['cpuset']}/cpuset.cpus.effective", f"0-{NODE_CPUS - 1}")
        else:
            own = f"slurm/uid_{uid_of(run)}/job_{run.id}"
            folders = {k: f"{_TOP}/{v}/{own}" for k, v in _V1.items()}
        if site.constrains_cores:
            write(f"{folders['cpuset']}/cpuset.cpus", f"0-{run.cpus - 1}")
        else:
            del folders["cpuset"]
        step = "step_batch" if task is run.tasks[0] else "step_0"
        write(f"{folders['freezer']}/{step}/cgroup.procs", pid)
        if site.contains:
            write(f"{folders['freezer']}/step_extern/cgroup.procs", "")
        given = variables(site, run, task) | {"SLURM_JOB_NAME": run.name}
        write(f"proc/{pid}/environ", "".join(f"{k}={v}\0" for k, v in given.items()))
        write(f"proc/{pid}/status", f"Uid:\t{uid_of(run)}")
        if program := run.program:
            command = ["python3"] * program.endswith(".py") + [f"/sim/{program}", "-i", "input"]
            write(f"proc/{pid}/cmdline", "\0".join(command))
            write(f"proc/{pid}/stat", f"{pid} ({command[0].rpartition('/')[2]}) R{' 0' * 49}")
        self._cgroups[task] = cgroup = _Cgroup(run, task, now, step, folders)
        self._show_one(cgroup, now)
        for folder in folders.values():
            self._files.date(folder, now + self._node.skew)

    def folder_of(self, task: Task) -> str | None:
        cgroup = self._cgroups.get(task)
        return f"{self._files.root}/{cgroup.folders['cpu']}" if cgroup else None

    def end_step(self, task: Task, now: float) -> None:
        if cgroup := self._cgroups.pop(task, None):
            self._past_cpu += cgroup.cpu(now)
            for folder in *set(cgroup.folders.values()), f"proc/{pid_of(cgroup.run)}":
                self._files.remove(folder)

    def show(self, now: float) -> None:
        total = self._past_cpu + sum(self._show_one(one, now) for one in self._cgroups.values())
        if self._site.cgroups == "v2":
            self._files.write(f"{_SCOPE}/cpu.stat", f"usage_usec {total * 1e6:.0f}")
        elif self._site.cgroups:
            self._files.write(f"{_TOP}/{_V1['cpu']}/slurm/cpuacct.usage", f"{total * 1e9:.0f}")

    def _show_one(self, cgroup: _Cgroup, now: float) -> float:
        """Returns its CPU time."""
        run, task, cpu = cgroup.run, cgroup.task, cgroup.cpu(now)
        so_far = slice(task.slot(cgroup.made - run.start + 0.001), task.slot(now - run.start) + 1)
        need, cache = task.need[so_far], task.cache[so_far]
        held = need + cache
        current, peak, cached = int(held[-1]), int(held.max()), int(cache[-1])
        taken = need[0] + np.maximum(need[1:] - need[:-1], 0).sum()
        faults = int(taken / _PAGE + cpu * _FAULTS_A_CPU_SECOND)
        hits = int(np.count_nonzero(held >= run.memory - 1))
        kills = int(need[-1] >= run.memory)
        frozen = not any(start <= now <= end for start, end in run.active)
        if self._site.cgroups == "v2":
            shown = {
                ("cpu", "cpu.stat"): f"usage_usec {cpu * 1e6:.0f}",
                ("memory", "memory.current"): current,
                ("memory", "memory.peak"): peak,
                ("memory", "memory.max"): run.memory,
                ("memory", "memory.stat"): f"anon {current - cached}\nfile {cached}\n"
                f"inactive_file {cached}\nactive_file 0\npgfault {faults}\nthp_fault_alloc 0",
                ("memory", "memory.events"): f"max {hits}\noom_kill {kills}",
                ("freezer", f"{cgroup.step}/user/cgroup.freeze"): int(frozen),
            }
        else:
            shown = {
                ("cpu", "cpuacct.usage"): f"{cpu * 1e9:.0f}",
                ("memory", "memory.usage_in_bytes"): current,
                ("memory", "memory.max_usage_in_bytes"): peak,
                ("memory", "memory.limit_in_bytes"): run.memory,
                ("memory", "memory.stat"): f"total_cache {cached}\ntotal_rss {current - cached}\n"
                f"total_pgfault {faults}\ntotal_inactive_file {cached}\ntotal_active_file 0",
                ("memory", "memory.failcnt"): hits,
                ("memory", "memory.oom_control"): f"oom_kill {kills}",
                ("freezer", f"{cgroup.step}/freezer.state"): "FROZEN" if frozen else "THAWED",
            }
        for (controller, name), content in shown.items():
            self._files.write(f"{cgroup.folders[controller]}/{name}", content)
        return cpu
