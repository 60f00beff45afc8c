"""Turns looks at the node into jobs and their totals. No I/O; it is what a restart reads back."""

from dataclasses import dataclass, field

from racktel.jobs.node import last_moments, sharing
from racktel.jobs.node.cgroups import CgroupReading
from racktel.jobs.node.facts import Facts
from racktel.jobs.node.look import Look
from racktel.jobs.node.memory import add_memory
from racktel.jobs.node.notes import Note
from racktel.jobs.node.tracked import EndReason, TrackedJob

FORMAT = 1
_NAMING_SECONDS = 5  # how long a job's id and its cgroup may take to find each other
_EPILOG_SECONDS = 5  # how long after a cgroup's removal its job waits for the epilog
_REPLAY_SECONDS = 3600  # with no saved state, older notes are history
_REQUEUE_SECONDS = 120  # Slurm starts no job again sooner
_PROMPT_SECONDS = 1.5  # within this, a change of the id file is seen as it happens
_AT_ONCE_SECONDS = 1  # a job's begin that is seen later may have gone into another's last sample
_WAKING_SECONDS = 0.3  # within which a collector that is at work looks, once a cgroup has gone
_PACE_SECONDS = 1  # over less, a rate is noise
_MAX_LAPSED = 256
_SLURMS_OWN_CORES = 0.02  # at most, in the jobs' parent cgroup
_READING_SECONDS = 0.1  # at most, between a job's cgroup and its parent
_HOLDING_STEPS = {"batch", "extern", "interactive"}


@dataclass
class Ledger:
    format: int = FORMAT
    boot: str = ""
    time: float = 0.0
    jobs: list[TrackedJob] = field(default_factory=list)  # oldest first; an id can come twice
    # Reported as ended for want of a cgroup, but perhaps only between two steps.
    lapsed: list[TrackedJob] = field(default_factory=list)
    seen_notes: set[str] = field(default_factory=set)
    file_job: str = ""
    file_time: float = 0.0
    uses_cgroups: bool = False
    all_jobs_cpu: tuple[int, float] | None = None
    # Cgroups that outlive their job's end, and their CPU time, by "name/inode".
    leftovers: dict[str, float] = field(default_factory=dict)

    def running(self, job_id: str) -> TrackedJob | None:
        return next((job for job in self.jobs if job.id == job_id and job.end is None), None)

    def running_ids(self) -> frozenset[str]:
        return frozenset(job.id for job in self.jobs if job.end is None)

    def occupant_ids(self) -> frozenset[str]:
        """The jobs that the node's own readings are about."""
        return frozenset(job.id for job in sharing.occupants(self.jobs))

    def has_bare_jobs(self) -> bool:
        return any(job.end is None and not job.inode for job in self.jobs)

    def forget(self, reported: list[TrackedJob]) -> None:
        """Those whose last report has been made."""
        over = {id(job) for job in reported if job.end is not None}
        self.lapsed += [j for j in self.jobs if id(j) in over and _may_return(j)]
        self.jobs = [job for job in self.jobs if id(job) not in over]
        del self.lapsed[:-_MAX_LAPSED]

    def note_absence(self, since: float) -> None:
        """Call after `update`. However short, it may hide another job's stay, or a job's step."""
        self._add_unwatched([*self.jobs, *self.lapsed], since)

    def note_passers(self, since: float, unread: set[str], is_blind: bool) -> None:
        """Or this, for jobs that began unnoticed and cgroups that came and went `unread`.

        If the collector `is_blind` to those, only hooks would tell of one.
        """
        new = (job for job in self.jobs if job.start > since)
        names = unread | {j.id for j in new if j.end or self.time - j.start > _AT_ONCE_SECONDS}
        missed = [
            job
            for job in self.jobs
            if names - {job.id, job.cgroup} or (is_blind and not job.hooked) or job.ended_unread
        ]
        self._add_unwatched(missed, since)

    def _add_unwatched(self, jobs: list[TrackedJob], since: float) -> None:
        for job in jobs:
            job.unwatched_time += max(self.time - max(since, job.start), 0)

    def update(
        self, look: Look, patience: float, was_away: bool = False
    ) -> list[tuple[TrackedJob, CgroupReading]]:
        """Returns the jobs that have a cgroup. `patience` is how old a begin may be when seen."""
        present_before = {id(job) for job in sharing.occupants(self.jobs)}
        away = {id(job) for job in self.jobs} - present_before
        if self.boot != look.boot:
            self._rebooted(look)
        for note in look.notes:
            if not (note.boot and look.boot) or note.boot == look.boot:
                _check_count(note, look)
                self._take_note(note)
        if look.note_names is not None:
            self.seen_notes = look.note_names
        self._follow_file(look, patience, was_away)
        if not self.time:
            self.jobs = [j for j in self.jobs if (j.end or look.time) > look.time - _REPLAY_SECONDS]
        self.uses_cgroups |= look.has_cgroups
        # A step of these may have ended unseen, and Slurm have made their cgroup again.
        earlier = [(j, j.inode) for j in self.jobs if j.inode or (was_away and j.hooked)]
        members, counted = self._read_cgroups(look)
        renewed = [job for job, inode in earlier if job.counted and job.inode not in (0, inode)]
        present = {id(job) for job, _ in members}
        gone = [job for job in self.jobs if job.inode and id(job) not in present]
        for job in gone:
            gained = self._lose_cgroup(job, look)
            job.went_unseen = was_away or look.is_late or bool(look.unread - {job.cgroup})
            counted = None if counted is None else counted + gained
        self._end_the_missing(look, patience)
        self._end_the_displaced(look)
        sharing.mark_company(self.jobs)
        unseen = [j for j in self.jobs if j.end and not j.cgroup and j.ending != EndReason.REBOOT]
        over = [job for job in gone if job.counted] + unseen
        was_away |= look.time - self.time > patience
        if was_away and not (over or renewed):
            self._note_strangers(look, counted)
        self._count_last_moments(look, over, renewed, counted, was_away)
        for job in self.jobs:
            if self.uses_cgroups and job.hooked and self._began_unseen(job, look):
                last_moments.doubt_the_nodes_count(job, look)
            self._fill_from_node(job, look)
        sharing.add_node_time(self.jobs, away, self.time, look.time)
        rest = self._uncounted_cpu(look, counted)
        self.time, self.all_jobs_cpu = look.time, look.all_jobs_cpu
        # A cgroup that is being removed has lost its files first. The next look gives out its rest.
        if look.all_jobs_cpu and rest and not over and any(map(_is_unreadable, members)):
            self.all_jobs_cpu = look.all_jobs_cpu[0], look.all_jobs_cpu[1] - rest
        return members

    def _rebooted(self, look: Look) -> None:
        for note in look.notes:
            if note.boot == self.boot != "":  # left between our last look and the reboot
                self._take_note(note)
        for job in self.jobs:
            if job.end is None:
                job.finish(EndReason.REBOOT, self.time, min(look.booted or look.time, look.time))
            job.inode, job.node_cpu_start, job.node_cpu_mark, job.memory = 0, None, None, None
            job.counted, job.io = False, None  # later totals than those saved may have been sent
        self.boot, self.file_job, self.all_jobs_cpu, self.leftovers = look.boot, "", None, {}
        self.uses_cgroups, self.lapsed = False, []

    def _take_note(self, note: Note) -> None:
        job = self.running(note.job)
        if note.kind == "begin":
            self.lapsed = [one for one in self.lapsed if one.id != note.job]
            if job and job.hooked and note.time - job.start > _NAMING_SECONDS:
                job.finish(
                    EndReason.REQUEUED, job.missed[0] if job.missed else note.time, note.time
                )
                job.node_cpu_end, job = note.node_cpu, None
            if job is None:
                self.jobs.append(job := TrackedJob(note.job, note.time))
            if not job.hooked:
                job.hooked, job.node_cpu_start = True, note.node_cpu
        elif job := job or self._revive(note.job, note.facts):
            job.finish(EndReason.EPILOG, note.time)
            job.node_cpu_end = note.node_cpu
            if job.hooked:  # the epilog of a requeue already counts it
                note.facts.restarts = job.facts.restarts
        if job:  # an epilog also comes for a job that never started a step here
            note.facts.complete_from(job.facts)
            job.facts = note.facts

    def _revive(self, name: str, facts: Facts) -> TrackedJob | None:
        """The run goes on, with its start and totals, unless the job has been requeued since."""
        # One whose end was reported just before a restart has not been moved to `lapsed`.
        for job in (*self.lapsed, *filter(_may_return, self.jobs)):
            if name in (job.id, job.facts.sluid) and facts.restarts <= job.facts.restarts:
                self.lapsed = [one for one in self.lapsed if one is not job]
                job.end = job.latest_end = job.ending = None
                self.jobs = [*(one for one in self.jobs if one is not job), job]
                return job
        return None

    def _follow_file(self, look: Look, patience: float, was_away: bool) -> None:
        if look.file_job is None:
            return
        written_before, self.file_time = self.file_time, look.file_time
        is_same = look.file_job == self.file_job
        if is_same and not 0 < written_before < look.file_time - _REQUEUE_SECONDS:
            return
        changed = min(look.file_time, look.time)
        # The node's CPU time since the change would go to the wrong job.
        lag = look.time - changed
        node_cpu = look.cpu if lag <= (_PROMPT_SECONDS if was_away else patience) else None
        doubt = round(lag * look.cpus, 3) if lag > _PROMPT_SECONDS and node_cpu is not None else 0.0
        job = self.running(self.file_job)
        # The file holds one id, so a new one does not end a job that is known to be there.
        if job and not job.hooked and not (look.file_job and job.inode):
            # After a long absence, other jobs may have come and gone since this one.
            is_sure = look.time - self.time <= patience
            ending = EndReason.REQUEUED if is_same else EndReason.ID_FILE
            job.finish(ending, changed if is_sure else min(self.time, changed), changed)
            job.node_cpu_end = node_cpu
            if node_cpu is None or not is_sure:
                job.node_cpu_start = job.node_cpu_mark = None
            job.estimated_cpu += 0 if job.counted else doubt
        self.file_job = look.file_job
        others = (j for j in self.jobs if j.id == look.file_job and j.ending != EndReason.REQUEUED)
        over = any((one.end or changed) >= changed for one in others)
        if look.file_job and not over:
            new = TrackedJob(look.file_job, changed, node_cpu_start=node_cpu, estimated_cpu=doubt)
            self.jobs.append(new)

    def _read_cgroups(
        self, look: Look
    ) -> tuple[list[tuple[TrackedJob, CgroupReading]], float | None]:
        """Also the CPU time that all of them gained, if that is known."""
        members, gained, is_complete = [], 0.0, True
        leftovers, self.leftovers = self.leftovers, {}
        # v1's controllers go one by one: what is left once the CPU time has gone is no job.
        spent = {key.partition("/")[0] for key in leftovers}
        spent |= {job.cgroup for job in self.jobs if job.counted}
        for usage in look.cgroups:
            key = f"{usage.name}/{usage.inode}"
            is_remnant = usage.name in spent and "cpuacct" not in usage.folders
            if key in leftovers or (is_remnant and usage.cpu is None and "" not in usage.folders):
                self.leftovers[key] = usage.cpu or 0.0
                gained += self.leftovers[key] - leftovers.get(key, 0.0)
            elif job := self._job_of(usage, look):
                gained += self._add_reading(job, usage, look)
                job.facts.complete_from(look.identities[usage.name][1])
                members.append((job, usage))
                if job.end is not None:
                    self.leftovers[key] = usage.cpu or 0.0
            else:
                look.again_soon, is_complete = True, False
        return members, gained if is_complete else None

    def _job_of(self, usage: CgroupReading, look: Look) -> TrackedJob | None:
        for job in self.jobs:
            if (job.cgroup, job.inode) == (usage.name, usage.inode):
                return job
        job_id = look.identities[usage.name][0]
        named = [job for job in self.jobs if job.facts.sluid == usage.name]
        if named := named or [job for job in self.jobs if job.id == job_id]:
            job = named[-1]
            if job.end is None or usage.created <= job.end:
                return job
        if revived := self._revive(job_id or usage.name, look.identities[usage.name][1]):
            return revived
        if not job_id:
            if 0 <= look.time - usage.created < _NAMING_SECONDS:
                return None
            why = f"no job id is known for the cgroup {usage.name}; install the prolog"
            look.problems.append(("unnamed_cgroup", why))
        self.jobs.append(job := TrackedJob(job_id or usage.name, min(usage.created, look.time)))
        return job

    def _add_reading(self, job: TrackedJob, usage: CgroupReading, look: Look) -> float:
        """Returns the CPU time gained."""
        if not job.cgroup:
            job.peak = job.limit = None  # they were the node's
            job.estimated_cpu = 0.0
        if job.inode != usage.inode:
            job.cgroup_cpu, job.cgroup_io, job.memory_mark = 0.0, (0, 0), None
            job.most_cache = 0
        job.cgroup, job.inode, job.missed = usage.name, usage.inode, None
        job.has_steps |= bool(usage.steps)
        job.is_held |= not _HOLDING_STEPS.isdisjoint(usage.steps)
        job.cpus = usage.cpus if usage.is_confined else job.facts.cpus or None
        add_memory(job, usage, look.huge_faults)
        if usage.io:
            read, written = job.io or (0, 0)
            read += max(usage.io[0] - job.cgroup_io[0], 0)
            written += max(usage.io[1] - job.cgroup_io[1], 0)
            job.io, job.cgroup_io = (read, written), usage.io
        gained = 0.0
        if usage.cpu is not None:
            gained = max(usage.cpu - job.cgroup_cpu, 0)
            job.counted, job.cgroup_cpu, job.total_cpu = True, usage.cpu, job.total_cpu + gained
        _add_time(job, max(self.time, job.start), look, gained, usage.is_frozen)
        return gained

    def _lose_cgroup(self, job: TrackedJob, look: Look) -> float:
        """Returns the CPU time that a last glance at it adds."""
        gained, last = 0.0, look.parting.get((job.cgroup, job.inode))
        if last and (last.cpu or 0) >= job.cgroup_cpu:
            gained = self._add_reading(job, last, look)
            job.pace = 0.0, float(_REPLAY_SECONDS)  # little can have come after its last step
        elif job.is_suspended and look.time - self.time <= last_moments.LONG_UNSEEN_SECONDS:
            # After a longer absence of ours, it may as well have been resumed and have finished.
            job.suspended_time += max((job.end or look.time) - self.time, 0)
        job.ended_unread = not last and (job.end or look.time) < look.time - _WAKING_SECONDS
        job.inode, job.memory, job.is_suspended = 0, None, False
        if job.end is None and job.id != self.file_job:
            job.missed = self.time, look.time
        return gained

    def _end_the_missing(self, look: Look, patience: float) -> None:
        for job in self.jobs:
            if job.end is None and job.missed:
                there, missing = job.missed
                if not job.hooked or look.time - missing >= _EPILOG_SECONDS:
                    is_known = missing - there <= patience and not job.went_unseen
                    job.finish(EndReason.CGROUP_GONE, missing if is_known else there, missing)

    def _end_the_displaced(self, look: Look) -> None:
        """A job with no trace but its prolog is over once others have been given its CPUs."""
        begins = [note.time for note in look.notes if note.kind == "begin"]
        active = [job for job in self.jobs if job.is_active]
        for job in sorted(active, key=lambda job: job.start) if begins else ():
            given = sum(one.facts.cpus for one in active if one.end is None)
            later = [time for time in begins if time > job.start + _NAMING_SECONDS]
            is_bare = not job.inode and job.id not in look.stepd_jobs and job.id != self.file_job
            if later and is_bare and job.facts.cpus and 0 < look.cpus < given:
                job.finish(EndReason.DISPLACED, min(self.time, later[0]), later[0])
                job.node_cpu_start = None

    def _note_strangers(self, look: Look, counted: float | None) -> None:
        """With no prolog, a job that came and went while we were away leaves only its CPU time."""
        noise = max(_SLURMS_OWN_CORES * (look.time - self.time), _READING_SECONDS * look.cpus, 1)
        if (self._uncounted_cpu(look, counted) or 0) > noise:
            for job in sharing.occupants(self.jobs):
                if job.inode and not (job.hooked or job.owns_node):
                    job.shared_time += look.time - max(self.time, job.start)

    def _uncounted_cpu(self, look: Look, counted: float | None) -> float | None:
        """What all jobs' parent cgroup has gained beyond those that are still there."""
        before, now = self.all_jobs_cpu, look.all_jobs_cpu
        if counted is not None and before and now and before[0] == now[0]:
            return now[1] - before[1] - counted
        return None

    def _count_last_moments(
        self,
        look: Look,
        jobs: list[TrackedJob],
        renewed: list[TrackedJob],
        counted: float | None,
        was_away: bool,
    ) -> None:
        """Slurm removes a cgroup before the epilog, and with it the time since our last reading."""
        if look.time - self.time > last_moments.LONG_UNSEEN_SECONDS:
            renewed = []  # that shows as a gap
        if not (takers := jobs + renewed):
            return
        is_mixed = last_moments.may_hold_others(takers, look, was_away)
        if (rest := self._uncounted_cpu(look, counted)) is not None:
            last_moments.share_out(rest, takers, self.time, look, is_mixed)
        else:
            is_mixed |= any(self._began_unseen(job, look) for job in self.jobs)
            for job in jobs:
                last_moments.take_from_node(job, self.time, look, is_mixed)

    def _began_unseen(self, job: TrackedJob, look: Look) -> bool:
        return self.time < job.start < look.time - _AT_ONCE_SECONDS

    def _fill_from_node(self, job: TrackedJob, look: Look) -> None:
        node_cpu = look.cpu if job.node_cpu_end is None else job.node_cpu_end
        job.node_cpu_mark = None if job.shared else look.cpu
        # A counter cannot go down, so the node's time would stay in it once its cgroup came.
        is_starting = job.hooked and job.end is None and look.time - job.start < _NAMING_SECONDS
        awaits_cgroup = is_starting and (self.uses_cgroups or job.facts.lists_gpus)
        if job.counted:
            job.cpu = max(job.cpu or 0.0, job.total_cpu)
        elif job.node_cpu_start is not None and node_cpu is not None and not awaits_cgroup:
            job.cpu = max(job.cpu or 0.0, node_cpu - job.node_cpu_start)
        else:
            job.cpu = None
        alone = not job.shared and job.end is None
        if job.cgroup:
            job.cpus = job.facts.cpus or job.cpus
            job.owns_node = alone and (job.cpus or 0) >= look.cpus
        else:  # the prolog runs before Slurm makes the cgroup, whose figures would be far smaller
            expects_cgroup = job.hooked and (
                self.uses_cgroups or look.time - job.start < _NAMING_SECONDS
            )
            is_unknown = job.shared or (job.hooked and self.uses_cgroups)
            job.cpus = job.facts.cpus or (None if is_unknown else look.cpus or None)
            job.owns_node = alone and not expects_cgroup
            job.memory = look.memory if job.owns_node else None
            job.limit = look.memory_total if job.owns_node else job.limit
        if job.memory is not None:
            job.peak = max(job.peak or 0, job.memory)


def _check_count(note: Note, look: Look) -> None:
    """A container may have a /proc/stat of its own, whose counts cannot be taken from ours."""
    if note.node_cpu is None or look.cpu is None or not look.cpus:
        return
    age = max(look.time - note.time, 0)
    cpus = max(look.cpus, note.facts.cpus)  # some may have gone offline since
    if not -_NAMING_SECONDS <= look.cpu - note.node_cpu <= cpus * (age + _NAMING_SECONDS):
        note.node_cpu = None
        why = "the hooks see another /proc/stat than `root_path` has; their CPU counts are not used"
        look.problems.append(("foreign_hook", why))


def _is_unreadable(member: tuple[TrackedJob, CgroupReading]) -> bool:
    job, usage = member
    return job.counted and usage.cpu is None


def _may_return(job: TrackedJob) -> bool:
    """Without PrologFlags=Contain, Slurm removes a job's cgroup after each step."""
    return job.ending == EndReason.CGROUP_GONE and (job.hooked or job.has_steps) and not job.is_held


def _add_time(job: TrackedJob, since: float, look: Look, cpu: float, is_frozen: bool) -> None:
    seconds = max(look.time - since, 0)
    if is_frozen and job.is_suspended:
        job.suspended_time += seconds
    elif is_frozen != job.is_suspended and since <= look.freezer_time <= look.time:
        before = look.freezer_time - since
        job.suspended_time += seconds - before if is_frozen else before
    elif is_frozen or job.is_suspended:  # the CPU time tells for how much of it the job ran
        ran = min(cpu / job.pace[0], seconds) if job.pace and job.pace[0] else seconds / 2
        job.suspended_time += seconds - ran
    elif seconds >= _PACE_SECONDS:
        job.pace = cpu / seconds, seconds
    job.is_suspended = is_frozen
