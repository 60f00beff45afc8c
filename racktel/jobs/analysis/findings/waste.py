"""Nodes, GPUs and cores that a job was given and did not use."""

from collections.abc import Iterator

import numpy as np

from racktel.config.settings import Duration, Settings, setting
from racktel.jobs.analysis.findings.evidence import (
    HIDDEN_IO,
    Evidence,
    first_hosts,
    named_hosts,
)
from racktel.jobs.analysis.findings.rule import FindingRule
from racktel.jobs.model import Basis, Finding, Severity
from racktel.jobs.units import counted, number

_THREADS_A_CORE = 2


class IdleNodes(FindingRule[Settings]):
    """Nodes that did no work of any kind."""

    rank = 20

    def findings(self, run: Evidence) -> Iterator[Finding]:
        if not run.idle:
            return
        most = max(run.idle.values())
        evidence = f"{named_hosts(run.idle)} kept at most {most:.2f} cores busy on average"
        doubt = HIDDEN_IO * run.may_hide_io(run.idle, run.usage.start, run.usage.last)
        did = "used almost no CPU time" if doubt else "did no work"
        advice = "Start the program on every node with srun or mpirun, or ask for fewer nodes."
        if run.busy:
            title = f"{len(run.idle):,} of {len(run.idle) + len(run.busy):,} nodes {did}"
            evidence += f", against {number(max(run.busy.values()))} on the busiest node"
        elif len(run.idle) < (run.job.nodes or 0):  # the others may have worked, unseen
            title = f"{len(run.idle):,} of {run.job.nodes:,} nodes {did}"
        else:
            title = f"The job {did}" if doubt else "The job did almost no work"
            advice = "Check that the program started, and that it is not waiting for input."
        severity, hosts = Severity.WARNING if doubt else Severity.CRITICAL, first_hosts(run.idle)
        yield Finding("idle_nodes", severity, title, f"{evidence}.{doubt}", advice, "cpu", hosts)


class IdleGpus(FindingRule[Settings]):
    """GPUs that did no work."""

    rank = 30

    def findings(self, run: Evidence) -> Iterator[Finding]:
        gpus, least = run.usage.gpus, run.activity.idle_gpu
        seen = run.usage.hosts.keys() - run.unseen_gpu_hosts
        if idle := {gpu: mean for gpu, mean in gpus.items() if mean < least and gpu[0] in seen}:
            hosts = [host for host, _ in idle]
            part = ""
            if (covered := run.job.coverage.get("gpu_efficiency")) and covered.is_thin:
                part = f" Samples cover {covered.sampled:.0%} of the job."
            yield Finding(
                "idle_gpus",
                Severity.CRITICAL,
                f"{len(idle):,} of {counted(len(gpus), 'GPU')} did no work",
                f"{counted(len(idle), 'GPU')} on {named_hosts(hosts)} averaged at most "
                f"{max(idle.values()):.0%} utilisation.{part}",
                "Check that the program is built for GPUs and that each task picks its own "
                "(CUDA_VISIBLE_DEVICES, --gpus-per-task), or ask for fewer.",
                "gpu",
                first_hosts(hosts),
            )


class FewCoresSettings(Settings):
    one_core_from: float = setting(
        "From this many busy cores, it counts as using one.", default=0.25
    )
    one_core_to: float = setting("Up to this many.", default=1.15)
    other_cores_share: float = setting(
        "And up to one core plus this share of the others.", default=0.03
    )
    parallel_share: float = setting(
        "A job that was above those for this share of its time is not serial.", default=0.2
    )
    warn_from_cpus: int = setting(
        "Using one of this many is a warning, of fewer a note.", default=4
    )
    low_share: float = setting("Using less than this share of the cores is a note.", default=0.25)
    shortest_accounted: Duration = setting(
        "Without samples, a shorter run is not judged.", default=Duration(300)
    )


class FewCores(FindingRule[FewCoresSettings]):
    """One busy core, or a small share of them."""

    rank = 80
    codes = "one_core", "low_cpu"
    needs_samples = False
    superseded_by = frozenset({"stall", "imbalance", "node_failed"})

    def findings(self, run: Evidence) -> Iterator[Finding]:
        seen = len(run.means("cpu")) if run.sampled else 0
        if not seen or seen < run.activity.least_seen * (run.job.nodes or 0):
            if not (run.sampled and (run.idle or any(map(run.does_io, run.usage.hosts)))):
                yield from self._from_accounting(run)
            return
        hosts = [host for host in run.busy if host in run.usage.cpus]
        if run.is_brief and any(map(run.does_io, hosts)):  # it hardly got past reading its input
            return
        if hosts and not run.gpu_hosts and not run.unseen_gpu_hosts:
            cores = sum(run.busy[host] for host in hosts) / len(hosts)
            cpus = sum(run.usage.cpus[host] for host in hosts) / len(hosts)
            where = " on each working node" * (len(hosts) > 1)
            for finding in self._judge(run, cores, cpus, where):
                if finding.code == "one_core" or not any(map(run.waits_for_io, hosts)):
                    yield finding

    def _from_accounting(self, run: Evidence) -> Iterator[Finding]:
        job = run.job
        long_enough = (job.runtime or 0) >= self.settings.shortest_accounted
        # sacct misses the CPU time of tasks that were killed.
        if (
            long_enough
            and job.state == "COMPLETED"
            and not job.gpus
            and (coverage := job.coverage.get("cpu_efficiency"))
            and coverage.source is Basis.ACCOUNTING
        ):
            cores = job.metrics["cpu_efficiency"] / 100 * (job.cpus or 0)
            yield from self._judge(run, cores, job.cpus)

    def _is_serial(self, run: Evidence, cores: float, cpus: float) -> bool:
        """A mean of one core may also come of several that work part of the time."""
        limits = self.settings
        most = min(limits.one_core_to, 1 + limits.other_cores_share * (cpus - 1))
        if cpus < 2 or not limits.one_core_from <= cores <= most:
            return False
        if not (timeline := run.timelines.get("cpu")):
            return True
        widths = np.diff(timeline.times, prepend=timeline.start)
        busiest = np.fmax.reduce(timeline.values, axis=0)
        seen = widths[np.isfinite(busiest)].sum()
        return bool(widths[busiest > most].sum() < limits.parallel_share * seen)

    def _judge(
        self, run: Evidence, cores: float, cpus: float | None, where: str = ""
    ) -> Iterator[Finding]:
        if not cpus:
            return
        limits = self.settings
        evidence = f"On average {cores:.2f} of {counted(round(cpus), 'core')} were busy{where}."
        if self._is_serial(run, cores, cpus):
            if run.requested_cpus == 1 and cpus <= _THREADS_A_CORE:
                return  # it asked for one, and was given all the threads of a core
            yield Finding(
                "one_core",
                Severity.WARNING if cpus >= limits.warn_from_cpus else Severity.NOTE,
                f"Only one core of {cpus:.0f} was used",
                evidence,
                "If the program is serial, ask for one core. If it is parallel, check the number "
                "of threads or tasks (OMP_NUM_THREADS, srun -n) and their binding to cores.",
                "cpu",
            )
        elif cores < limits.low_share * cpus:
            yield Finding(
                "low_cpu",
                Severity.NOTE,
                "Most of the CPU time went unused",
                evidence,
                "Ask for fewer cores, or find out what the program waits for.",
                "cpu",
            )
