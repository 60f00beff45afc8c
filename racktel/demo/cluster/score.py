"""Holds what a job store says against the simulator's books."""

from collections import Counter
from dataclasses import dataclass, field

from racktel.demo.cluster.playing import HOOK_SECONDS
from racktel.demo.cluster.score_report import report_cases
from racktel.demo.cluster.world import model
from racktel.demo.cluster.world.books import Books, RunAccount, keep_books, node_joules
from racktel.demo.cluster.world.model import GIB, MIB, SimulatedNode, SimulatedRun, Site
from racktel.jobs.catalog import TOTALS
from racktel.jobs.model import Basis, Job, Severity
from racktel.jobs.reports.doubts import caveat
from racktel.jobs.store import JobStore

TOLERANCE = 0.02
LEAST_FOUND = 0.95
CHECKS = "runs", "totals", "partial", "report", "conservation", "healthy", "faults"

_JOULES_A_KWH = 3.6e6
_MOST_NAMED_HOSTS = 20
_HARDLY = 0.02  # of its CPUs, at its busiest
_FULL_COVERAGE = 0.995
_LEAST_BMC_READINGS = 60  # a BMC gives watts, not joules, so it takes many to make a total
# The node's own counters: they are a job's only while it has the node alone.
_TOTALS_OF_NODE = {"lustre_read_bytes": model.READ, "lustre_write_bytes": model.WRITE}
_RATES_OF_NODE = {
    "avg_ethbw": model.ETHERNET,
    "avg_blockbw": model.DISK,
    "avg_fabricbw": model.FABRIC,
}


@dataclass
class Score:
    """By check and subject: how many cases there were, and a line about each that failed."""

    cases: Counter[tuple[str, str]] = field(default_factory=Counter)
    misses: list[tuple[str, str, str]] = field(default_factory=list)

    def note(self, check: str, subject: str, is_right: bool, detail: str) -> None:
        self.cases[check, subject] += 1
        if not is_right:
            self.misses.append((check, subject, detail))

    def add(self, other: "Score") -> None:
        self.cases += other.cases
        self.misses += other.misses

    def count(self, check: str, subject: str | None = None) -> tuple[int, int]:
        """The cases that were right, and all of them."""
        cases = sum(
            n for key, n in self.cases.items() if key[0] == check and subject in (None, key[1])
        )
        wrong = sum(one[0] == check and subject in (None, one[1]) for one in self.misses)
        return cases - wrong, cases

    def passes(self, check: str) -> bool:
        right, cases = self.count(check)
        return right >= cases * (LEAST_FOUND if check in ("faults", "causes", "nodes") else 1)


def score_site(store: JobStore, site: Site) -> Score:
    score, books = Score(), keep_books(site)
    stored = {run: job for run in site.runs if (job := _find(store, site, run, score))}
    for run, job in stored.items():
        _check_totals(site, run, books.runs[run], job, score)
        _check_findings(site, run, books.runs[run], job, score)
    _check_conservation(site, books, stored, score)
    for case in report_cases(store, site, books, TOLERANCE):
        score.note("report", *case)
    return score


def _about(site: Site, run: SimulatedRun) -> str:
    """Enough to see what is special about a run."""
    nodes = [task.node for task in run.tasks]
    near = [o.kind for n in nodes for o in n.outages if o.start < run.end and run.start < o.end]
    traits = {
        f"{len(nodes)}x{run.cpus} CPUs": True,
        f"{run.gpus} GPUs": run.gpus,
        f"{(run.end - run.start) / 60:.1f} min": True,
        site.cgroups or "id file": True,
        "no hooks": site.cgroups and not site.has_hooks,
        "no accounting": not site.has_accounting,
        "BMC": site.has_bmcs,
        "suspended": run.suspended,
        "two steps": any(task.pause for task in run.tasks),
        "lost prolog": any(task.loses_prolog for task in run.tasks),
        "lost epilog": any(task.loses_epilog for task in run.tasks),
        "skew": any(abs(node.skew) > 5 for node in nodes),
        run.fault.name if run.fault else "": run.fault,
        **dict.fromkeys(near, True),
    }
    return f"{run.id} ({', '.join(name for name, holds in traits.items() if holds)})"


def _find(store: JobStore, site: Site, run: SimulatedRun, score: Score) -> Job | None:
    """Each run is stored once, with its hosts and its times."""
    jobs, about = store.runs(str(run.id)), _about(site, run)
    jobs = [job for job in jobs if (job.raw_id or job.id) == str(run.id)]
    twins = [other for other in site.runs if other.id == run.id]
    is_seen = site.has_accounting or not any(
        outage.start < twin.end + site.interval and twin.start < outage.end
        for twin in twins
        for task in twin.tasks
        for outage in task.node.outages
    )
    is_right = len(jobs) == len(twins) if is_seen else len(jobs) <= len(twins)
    score.note("runs", "stored once", is_right, f"{about}: {len(jobs)} runs for {len(twins)}")
    if len(jobs) != len(twins):
        return None
    job = sorted(jobs, key=lambda job: job.start or 0)[twins.index(run)]
    if is_seen:
        hosts = sorted(task.node.name for task in run.tasks)
        score.note("runs", "hosts", sorted(job.hosts) == hosts, f"{about}: {job.nodelist}")
        slack = 2 + 2 * max(abs(task.node.skew) for task in run.tasks) * (not site.has_accounting)
        off = max(abs((job.start or 0) - run.start), abs((job.end or 0) - run.end))
        score.note("runs", "times", off <= slack, f"{about}: off by {off:.0f} s")
    return job


def _true_figures(site: Site, run: SimulatedRun, entry: RunAccount) -> dict[str, float]:
    """Those that the site's sensors can tell."""
    cpu, node_seconds = float(entry.totals[model.CPU]), len(run.tasks) * entry.seconds
    figures = {}
    if site.cgroups or cpu > 5 * node_seconds:  # or the system's own share is no longer small
        figures["cpu_seconds"] = cpu
        figures["cpu_efficiency"] = 100 * cpu / (run.cpus * node_seconds)
    if not site.has_bmcs or entry.seconds >= _LEAST_BMC_READINGS * site.interval:
        figures["energy_kwh"] = entry.joules / _JOULES_A_KWH
    # What a job takes after the last poll goes with its cgroup.
    seen = slice(max(run.slots - site.interval // model.SLOT - 1, 0))
    if (
        site.cgroups
        and max(t.need[seen].max(initial=0) for t in run.tasks) > entry.peak_memory * 0.99
    ):
        figures["mem_hwm"] = entry.peak_memory / GIB
    if not entry.had_company:
        figures |= {name: float(entry.totals[at]) for name, at in _TOTALS_OF_NODE.items()}
        rates = {name: entry.totals[at] / node_seconds / MIB for name, at in _RATES_OF_NODE.items()}
        figures |= {name: float(rate) for name, rate in rates.items() if rate > 0.5}
    return figures


def _check_totals(site: Site, run: SimulatedRun, entry: RunAccount, job: Job, score: Score) -> None:
    """A figure must be right if all of the run was watched, or if the store says that it was.

    A total that the store calls partial may lack any part, but must hold no more than the whole.
    """
    for name, truth in _true_figures(site, run, entry).items():
        coverage, found = job.coverage.get(name), job.metrics.get(name)
        claimed, mark = coverage.sampled if coverage else 0.0, caveat(job, name)
        is_partial = name in TOTALS and coverage is not None and coverage.is_partial
        is_claimed = not is_partial and (claimed >= _FULL_COVERAGE or (name in TOTALS and not mark))
        shown = "absent" if found is None else f"{found:.5g}"
        detail = f"{_about(site, run)}: {shown} for {truth:.5g}, coverage {claimed:.2f}"
        detail += f" ({mark})" * bool(mark)
        is_guess = coverage is not None and coverage.source is Basis.ESTIMATE
        if entry.was_watched and is_guess and found is not None and claimed < _FULL_COVERAGE:
            # Jobs that end together leave only the sum of their last CPU time.
            score.note("partial", name, abs(found / truth - 1) <= TOLERANCE + 1 - claimed, detail)
        elif entry.was_watched or (is_claimed and found is not None):
            is_right = found is not None and abs(found - truth) <= TOLERANCE * truth
            score.note("totals", name, is_right, detail)
        elif is_partial and coverage and coverage.source is Basis.SAMPLES and found is not None:
            score.note("partial", name, found <= (1 + TOLERANCE) * truth, detail)


def _check_findings(
    site: Site, run: SimulatedRun, entry: RunAccount, job: Job, score: Score
) -> None:
    said = [f"{one.code} {','.join(one.hosts)}".strip() for one in job.findings]
    detail = f"{_about(site, run)}: found {said or 'nothing'}"
    if run.fault is None:
        fair = set() if entry.was_watched else {"silent"}
        # It is true of such a job that it ended having hardly worked, but it is no warning.
        may_note = any(task.rates[:, model.CPU].max() < _HARDLY * run.cpus for task in run.tasks)
        is_right = all(
            finding.code in fair or (may_note and finding.severity == Severity.NOTE)
            for finding in job.findings
        )
        score.note("healthy", "not accused", is_right, detail)
    elif run.fault.codes:
        hosts = sorted(task.node.name for task in run.fault.tasks)[:_MOST_NAMED_HOSTS]
        is_found = any(
            finding.code in run.fault.codes and (not hosts or sorted(finding.hosts) == hosts)
            for finding in job.findings
        )
        score.note("faults", run.fault.name, is_found, f"{detail}; planted on {hosts or 'all'}")


def _check_conservation(
    site: Site, books: Books, stored: dict[SimulatedRun, Job], score: Score
) -> None:
    """A job's figures are sums over its nodes, so nodes that jobs join are judged together."""
    groups: dict[SimulatedNode, frozenset[SimulatedNode]] = {
        node: frozenset([node]) for node in site.nodes
    }
    for run in site.runs:
        joined = frozenset().union(*(groups[task.node] for task in run.tasks))
        groups |= dict.fromkeys(joined, joined)
    for group in dict.fromkeys(groups.values()):
        columns = {"cpu_seconds": model.CPU, **_TOTALS_OF_NODE}
        done = {k: sum(books.nodes[node][0][at] for node in group) for k, at in columns.items()}
        done["energy_kwh"] = sum(_joules_of(site, books, node) for node in group) / _JOULES_A_KWH
        jobs = [job for run, job in stored.items() if run.tasks[0].node in group]
        for name, most in done.items():
            given = sum(job.metrics.get(name, 0) for job in jobs)
            slack = 0.002
            if name == "energy_kwh" and site.has_bmcs:  # its readings only sample the power
                seconds = sum(run.end - run.start for node in group for run, _ in node.work)
                slack = max(TOLERANCE, site.interval / max(seconds, site.interval))
            where = f"{min(node.name for node in group)} and {len(group) - 1} more"
            detail = f"{where}: gave out {given:.5g} of {most:.5g}"
            score.note("conservation", name, given <= most * (1 + slack), detail)


def _joules_of(site: Site, books: Books, node: SimulatedNode) -> float:
    """While it had a job, from each prolog to its epilog."""
    hooks = (since for run, _ in node.work for since in (run.start - HOOK_SECONDS, run.end))
    return books.nodes[node][1] + sum(node_joules(site, node, t, t + HOOK_SECONDS) for t in hooks)
