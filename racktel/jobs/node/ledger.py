"""Turns looks at the node into jobs and their totals. No I/O; it is what a restart reads back."""

from dataclasses import dataclass, field

from racktel.jobs.node.cgroups import CgroupReading
from racktel.jobs.node.facts import Facts
from racktel.jobs.node.look import Look
from racktel.jobs.node.notes import Note

FORMAT = 1
_NAMING_SECONDS = 5  # how long a job's id and its cgroup may take to find each other
_REPLAY_SECONDS = 3600  # with no saved state, older notes are history
_OVERLAP_SECONDS = 0.001


@dataclass
class TrackedJob:
    id: str
    start: float
    facts: Facts = field(default_factory=Facts)
    end: float | None = None
    hooked: bool = False  # only its epilog ends it
    shared: bool = False  # now; once it has ended, at any time
    had_company: bool = False
    owns_node: bool = False  # the node's memory and GPUs count as its own
    cpu: float | None = None
    cpus: int | None = None
    memory: int | None = None
    peak: int | None = None
    limit: int | None = None
    io: tuple[int, int] | None = None
    # The node's CPU time at its start, last cgroup reading and end, while it has the node alone.
    node_cpu_start: float | None = None
    node_cpu_mark: float | None = None
    node_cpu_end: float | None = None
    # Its cgroup as last read. One that Slurm removes and makes again counts from 0.
    cgroup: str = ""
    inode: int = 0  # 0 while there is none
    counted: bool = False  # whether a cgroup has ever given its CPU time
    cgroup_cpu: float = 0.0
    cgroup_io: tuple[int, int] = (0, 0)
    total_cpu: float = 0.0
    most_cache: int = 0


@dataclass
class Ledger:
    format: int = FORMAT
    boot: str = ""
    time: float = 0.0
    jobs: list[TrackedJob] = field(default_factory=list)  # oldest first; an id can come twice
    seen_notes: set[str] = field(default_factory=set)
    file_job: str = ""
    uses_cgroups: bool = False
    all_jobs_cpu: tuple[int, float] | None = None
    # Cgroups that outlive their job's end, and their CPU time, by "name/inode".
    leftovers: dict[str, float] = field(default_factory=dict)

    def running(self, job_id: str) -> TrackedJob | None:
        return next((job for job in self.jobs if job.id == job_id and job.end is None), None)

    def running_ids(self) -> frozenset[str]:
        return frozenset(job.id for job in self.jobs if job.end is None)

    def update(self, look: Look, patience: float) -> list[tuple[TrackedJob, CgroupReading]]:
        """Returns the jobs that have a cgroup. `patience` is how old a begin may be when seen."""
        if self.boot != look.boot:
            self._rebooted(look)
        for note in look.notes:
            self._take_note(note, look)
        if look.note_names is not None:
            self.seen_notes = look.note_names
        self._follow_file(look, patience)
        if not self.time:
            self.jobs = [j for j in self.jobs if (j.end or look.time) > look.time - _REPLAY_SECONDS]
        self.uses_cgroups |= look.has_cgroups
        members, counted = self._read_cgroups(look)
        present = {id(job) for job, _ in members}
        gone = [job for job in self.jobs if job.inode and id(job) not in present]
        for job in gone:
            job.inode, job.memory = 0, None
            if job.end is None and not job.hooked and job.id != self.file_job:
                job.end = look.time
        self._mark_sharing()
        unseen = [job for job in self.jobs if job.end is not None and not job.cgroup]
        self._count_last_moments(look, [job for job in gone if job.counted] + unseen, counted)
        for job in self.jobs:
            self._fill_from_node(job, look)
        self.time, self.all_jobs_cpu = look.time, look.all_jobs_cpu
        return members

    def _rebooted(self, look: Look) -> None:
        for job in self.jobs:
            job.end = job.end or max(self.time, job.start)
            job.inode, job.node_cpu_start, job.node_cpu_mark = 0, None, None
        self.boot, self.file_job, self.all_jobs_cpu, self.leftovers = look.boot, "", None, {}
        self.uses_cgroups = False

    def _take_note(self, note: Note, look: Look) -> None:
        if note.boot and look.boot and note.boot != look.boot:
            return  # its counters are gone, and the job with them
        job = self.running(note.job)
        if note.kind == "begin":
            if job and job.hooked and note.time - job.start > _NAMING_SECONDS:
                job.end, job.node_cpu_end, job = note.time, note.node_cpu, None  # requeued
            if job is None:
                self.jobs.append(job := TrackedJob(note.job, note.time))
            if not job.hooked:
                job.hooked, job.node_cpu_start = True, note.node_cpu
        elif job:
            job.end, job.node_cpu_end = max(note.time, job.start), note.node_cpu
        if job:  # an epilog also comes for a job that never started a step here
            note.facts.complete_from(job.facts)
            job.facts = note.facts

    def _follow_file(self, look: Look, patience: float) -> None:
        if look.file_job is None or look.file_job == self.file_job:
            return
        changed = min(look.file_time, look.time)
        node_cpu = look.cpu if look.time - changed <= patience else None
        job = self.running(self.file_job)
        # The file holds one id, so a new one does not end a job that is known to be there.
        if job and not job.hooked and not (look.file_job and job.inode):
            job.end, job.node_cpu_end = max(changed, job.start), node_cpu
            if node_cpu is None:
                job.node_cpu_start = job.node_cpu_mark = None
        self.file_job = look.file_job
        over = any(j.id == look.file_job and (j.end or changed) >= changed for j in self.jobs)
        if look.file_job and not over:
            self.jobs.append(TrackedJob(look.file_job, changed, node_cpu_start=node_cpu))

    def _read_cgroups(
        self, look: Look
    ) -> tuple[list[tuple[TrackedJob, CgroupReading]], float | None]:
        """Also the CPU time that all of them gained, if that is known."""
        members, gained, is_complete = [], 0.0, True
        leftovers, self.leftovers = self.leftovers, {}
        for usage in look.cgroups:
            key = f"{usage.name}/{usage.inode}"
            if key in leftovers:
                self.leftovers[key] = usage.cpu or 0.0
                gained += self.leftovers[key] - leftovers[key]
            elif job := self._job_of(usage, look):
                gained += _add_reading(job, usage)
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
        if not job_id:
            if 0 <= look.time - usage.created < _NAMING_SECONDS:
                return None
            why = f"no job id is known for the cgroup {usage.name}; install the prolog"
            look.problems.append(("unnamed_cgroup", why))
        self.jobs.append(job := TrackedJob(job_id or usage.name, min(usage.created, look.time)))
        return job

    def _mark_sharing(self) -> None:
        """The node's CPU time says nothing about a job that has had company."""
        several = len(self.running_ids()) > 1
        reach = 0.0  # the latest end among the jobs that began earlier
        ordered = sorted(self.jobs, key=lambda job: job.start)
        for job, following in zip(ordered, [*ordered[1:], None], strict=False):
            end = float("inf") if job.end is None else job.end - _OVERLAP_SECONDS
            had_company = job.start < reach or bool(following and following.start < end)
            reach = max(reach, end)
            job.had_company |= had_company
            job.shared = several if job.end is None else job.had_company
            if had_company:
                job.node_cpu_start = job.node_cpu_mark = None

    def _count_last_moments(
        self, look: Look, jobs: list[TrackedJob], counted: float | None
    ) -> None:
        """Slurm removes a cgroup before the epilog, and with it the time since our last reading."""
        before, now = self.all_jobs_cpu, look.all_jobs_cpu
        if len(jobs) == 1 and counted is not None and before and now and before[0] == now[0]:
            [job], rest = jobs, now[1] - before[1] - counted
            if job.counted or rest > 0.01:
                job.counted, job.total_cpu = True, job.total_cpu + max(rest, 0)
                return
        for job in jobs:
            node_cpu = look.cpu if job.node_cpu_end is None else job.node_cpu_end
            if job.counted and job.node_cpu_mark is not None and node_cpu is not None:
                most = (job.cpus or look.cpus) * ((job.end or look.time) - self.time)
                job.total_cpu += max(min(node_cpu - job.node_cpu_mark, most), 0)

    def _fill_from_node(self, job: TrackedJob, look: Look) -> None:
        node_cpu = look.cpu if job.node_cpu_end is None else job.node_cpu_end
        job.node_cpu_mark = None if job.shared else look.cpu
        if job.counted:
            job.cpu = max(job.cpu or 0.0, job.total_cpu)
        elif job.node_cpu_start is not None and node_cpu is not None:
            job.cpu = max(job.cpu or 0.0, node_cpu - job.node_cpu_start)
        else:
            job.cpu = None
        known = [count for count in (job.facts.cpus, job.cpus) if count]
        job.cpus = min(known) if known else None if job.shared else look.cpus or None
        alone = not job.shared and job.end is None
        if job.cgroup:
            job.owns_node = alone and (job.cpus or 0) >= look.cpus
        else:  # the prolog runs before Slurm makes the cgroup, whose figures would be far smaller
            expects_cgroup = job.hooked and (
                self.uses_cgroups or look.time - job.start < _NAMING_SECONDS
            )
            job.owns_node = alone and not expects_cgroup
            job.memory = look.memory if job.owns_node else None
            job.limit = look.memory_total if job.owns_node else job.limit
        if job.memory is not None:
            job.peak = max(job.peak or 0, job.memory)


def _add_reading(job: TrackedJob, usage: CgroupReading) -> float:
    """Returns the CPU time gained."""
    if not job.cgroup:
        job.peak = None  # it was the node's
    if job.inode != usage.inode:
        job.cgroup_cpu, job.cgroup_io = 0.0, (0, 0)
    job.cgroup, job.inode = usage.name, usage.inode
    job.cpus, job.memory, job.limit = usage.cpus, usage.memory, usage.limit
    job.most_cache = max(job.most_cache, usage.cache)
    if usage.peak is not None:  # it catches spikes between polls, but counts the page cache too
        job.peak = max(job.peak or 0, usage.peak - job.most_cache)
    if usage.io:
        read, written = job.io or (0, 0)
        read += max(usage.io[0] - job.cgroup_io[0], 0)
        written += max(usage.io[1] - job.cgroup_io[1], 0)
        job.io, job.cgroup_io = (read, written), usage.io
    if usage.cpu is None:
        return 0.0
    gained = max(usage.cpu - job.cgroup_cpu, 0)
    job.counted, job.cgroup_cpu, job.total_cpu = True, usage.cpu, job.total_cpu + gained
    return gained
