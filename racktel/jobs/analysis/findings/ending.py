"""How a job ended, and whether its nodes stayed with it."""

import signal
from collections.abc import Iterator, Sequence
from itertools import pairwise

from racktel.config.settings import Duration, Settings, setting
from racktel.jobs.analysis.findings.evidence import Evidence, first_hosts, named_hosts
from racktel.jobs.analysis.findings.rule import FindingRule
from racktel.jobs.identity import hosts_of
from racktel.jobs.intervals import MISSED
from racktel.jobs.model import ENDED, OUT_OF_MEMORY_SIGNAL, Finding, Job, Severity
from racktel.jobs.stretches import Stretches, length, outside
from racktel.jobs.units import counted, duration, moment, size

_STATUSES = {
    126: "the program could not be executed",
    127: "the shell did not find a command",
}
_SHELL_SIGNALS = 128  # a shell exits with this plus the signal that ended its command
_NOT_YOURS = "This is not the program's fault."


def _ended(job: Job) -> str:
    after = f", after {duration(job.runtime)}" if job.runtime else ""
    return "" if job.end is None else f" at {moment(job.end)}{after}"


def _signal_in_words(number: int) -> str:
    try:
        return f"signal {number} ({signal.Signals(number).name}: {signal.strsignal(number)})"
    except ValueError:
        return f"signal {number}"


def _exit_in_words(exit_code: str) -> str:
    """Empty for a clean exit."""
    parts = (*exit_code.split(":"), "")[:2]
    status, number = (int(part) if part.isdecimal() and len(part) < 5 else 0 for part in parts)
    if number:
        return f"was killed by {_signal_in_words(number)}"
    if 0 < status - _SHELL_SIGNALS < signal.SIGRTMIN:
        killer = _signal_in_words(status - _SHELL_SIGNALS)
        return f"ended with exit code {status}, which usually stands for {killer}"
    meaning = f" ({_STATUSES[status]})" if status in _STATUSES else ""
    return f"ended with exit code {status}{meaning}" if status else ""


class Ending(FindingRule[Settings]):
    """It failed, lost a node, or ran out of memory or time."""

    rank = 10
    codes = "failed", "node_failed", "out_of_memory", "timeout"
    needs_samples = False
    blames = False

    def findings(self, run: Evidence) -> Iterator[Finding]:
        job = run.job
        if job.state == "COMPLETED":
            return
        killed = [host for host, kills in run.usage.said["job_oom_kills"].items() if kills]
        shows_lack = killed or job.exit_code.endswith(f":{OUT_OF_MEMORY_SIGNAL}")
        if job.state in ("NODE_FAIL", "BOOT_FAIL") or (job.failed_node and job.end is not None):
            yield _node_failed(run)
        elif job.state == "OUT_OF_MEMORY" or (shows_lack and job.state in (ENDED, "FAILED")):
            limit = f" of {size(job.memory)}" if job.memory else ""
            yield Finding(
                "out_of_memory",
                Severity.CRITICAL,
                "The job ran out of memory",
                f"It passed its memory limit{limit}, and ended{_ended(job)}.",
                "Ask for more memory, or spread the work over more nodes.",
                "memory",
                first_hosts(killed or hosts_of(job.nodelist)),
                job.end,
                job.end,
            )
        elif job.state == "TIMEOUT":
            limit = f" of {duration(job.time_limit)}" if job.time_limit else ""
            yield Finding(
                "timeout",
                Severity.WARNING,
                "The job ran out of time",
                f"The scheduler ended it at its time limit{limit}.",
                "Ask for more time, or write checkpoints so that the next job can carry on.",
                since=job.end,
                until=job.end,
            )
        elif job.state == "FAILED" or (job.state == ENDED and _exit_in_words(job.exit_code)):
            hosts = hosts_of(job.nodelist)
            how = _exit_in_words(job.exit_code) or "failed"
            yield Finding(
                "failed",
                Severity.CRITICAL,
                "The job failed",
                f"It {how}{_ended(job)}{f', on {named_hosts(hosts)}' if hosts else ''}.",
                "Read the end of its output for the cause.",
                hosts=first_hosts(hosts),
                since=job.end,
                until=job.end,
            )


def _node_failed(run: Evidence) -> Finding:
    job, every = run.job, hosts_of(run.job.nodelist)
    last_heard = {
        host: presence.heard[-1][1] if presence.heard else presence.start
        for host, presence in run.usage.hosts.items()
    }
    hosts = hosts_of(job.failed_node)
    if not hosts and last_heard:
        # The others ran until Slurm noticed, and had their epilogs.
        lost = {host for host, presence in run.usage.hosts.items() if presence.end is None}
        early = {host for host, at in last_heard.items() if at < max(last_heard.values()) - 60}
        hosts = (lost & early) or early or lost or every - last_heard.keys()
    since = min((last_heard[host] for host in hosts if host in last_heard), default=None)
    if hosts or len(every) == 1:
        what = f"{named_hosts(hosts or every)} failed"
    else:
        what = f"One of {named_hosts(every)} failed" if every else "A node failed"
    heard = "" if since is None else f", and was last heard at {moment(since)}"
    return Finding(
        "node_failed",
        Severity.CRITICAL,
        "A node failed under the job",
        f"{what}{heard}. The job ended{_ended(job)}.",
        f"{_NOT_YOURS} Run it again, and tell the administrators if it recurs.",
        hosts=first_hosts(hosts or every),
        since=since or job.end,
        until=job.end,
    )


class SilentSettings(Settings):
    shortest: Duration = setting("A shorter silence is not mentioned.", default=Duration(300))
    share: float = setting("Nor is one under this share of the run.", default=0.05)
    always_from: Duration = setting("Unless it is this long.", default=Duration(1800))


class Silent(FindingRule[SilentSettings]):
    """Nodes did not report on the job, for all of it or a long part."""

    rank = 15
    blames = False

    def findings(self, run: Evidence) -> Iterator[Finding]:
        job = run.job
        silences = self._silences(run)
        if job.state == "NODE_FAIL" or job.failed_node:
            for host in _node_failed(run).hosts:
                silences.pop(host, None)
        if run.is_silent and job.last_seen:
            hosts, since, until = set(run.usage.hosts), job.last_seen, None
            title = "The job went silent"
            evidence = f"Nothing has come from {named_hosts(hosts)} since {moment(since)}."
        elif silences:
            hosts, worst = set(silences), max(sorted(silences), key=lambda h: length(silences[h]))
            since, until = max(silences[worst], key=lambda one: one[1] - one[0])
            title = f"{len(hosts):,} of {counted(job.nodes or len(hosts), 'node')} went silent"
            lone = run.usage.hosts[worst].lone_reports if worst in run.usage.hosts else ()
            count = sum(since < one < until for one in lone)
            evidence = (
                f"Samples are missing from {named_hosts(hosts)}: {worst} sent "
                f"{f'only {count:,} in' if count else 'none for'} "
                f"{duration(until - since)}, from {moment(since)} to {moment(until)}."
            )
            if more := len(silences[worst]) - 1:
                evidence += f" It had {counted(more, 'more such pause')}."
        else:
            return
        advice = (
            "The figures leave that out. The node may have hung, or only its collector stopped; "
            "the administrators can tell which."
        )
        yield Finding(
            "silent",
            Severity.WARNING,
            title,
            evidence,
            advice,
            "cpu",
            first_hosts(hosts),
            since,
            until,
        )

    def _silences(self, run: Evidence) -> dict[str, Stretches]:
        job, limits = run.job, self.settings
        start = run.usage.start if job.start is None else job.start
        end = job.end or run.usage.last
        least = max(limits.shortest, min(limits.share * (end - start), limits.always_from))
        found: dict[str, Stretches] = {}
        if end - start < least:
            return found
        shown = (one.reporting for one in run.usage.hosts.values() if not one.reporting.slowest)
        usual = max((reporting.interval for reporting in shown), default=0)
        for host, presence in run.usage.hosts.items():
            # A node learns of a job only with its first step there, and may be given back early.
            is_guessed = host in run.usage.said["job_latest_end"] or "reboot" in presence.endings
            left = end if is_guessed else presence.end or end
            own = [(presence.start if presence.began else start, left)]
            found[host] = [s for s in outside(own, presence.heard) if s[1] - s[0] >= least]
            # One that shows no interval is held to the others', or to the slowest that is likely.
            reporting = presence.reporting
            likely = max(reporting.slowest, reporting.unproven)
            if reporting.slowest and usual:
                likely = max(usual, reporting.unproven * (reporting.unproven <= reporting.slowest))
            if likely > reporting.interval:
                pauses = _cut_at(presence.lone_reports, found[host])
                found[host] = [s for s in pauses if s[1] - s[0] >= max(least, MISSED * likely)]
        listed = hosts_of(job.nodelist)
        if listed & run.usage.hosts.keys():  # else the scheduler has other names for them
            found |= {host: [(start, end)] for host in listed - run.usage.hosts.keys()}
        return {host: own for host, own in found.items() if own}


def _cut_at(moments: Sequence[float], stretches: Stretches) -> Iterator[tuple[float, float]]:
    """Sorted `moments`."""
    for since, until in stretches:
        yield from pairwise([since, *(one for one in moments if since < one < until), until])
