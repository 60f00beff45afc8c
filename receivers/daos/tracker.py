"""Follows each client from its first segment until `retain` after its exit."""

import itertools
import os
import time
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from racktel.shm.format import AGENT_INDEX, AGENT_KEY, CLIENT_SIZES, ENGINE_KEY, MAX_PID
from racktel.shm.sysv import Listed

from .cleanup import Cleaner
from .creator import Creator, find_creator, job_of, start_ticks
from .discovery import MAX_LINKED_SEGMENTS, Family, add_removed, follow_links, jobs_by_key
from .process import Process
from .segments import MAX_CLIENT_NODES, MAX_ENGINE_NODES, Identity, Problem, Segment, Segments

MAX_CLIENT_METRICS = 20_000
MAX_ENGINE_METRICS = 500_000
MAX_RETAINED = 4096
_PARSING_SECONDS = 2.0  # in one pass


@dataclass(slots=True)
class _Watched:
    """A process whose segments we are attached to."""

    process: Process
    root: Segment
    creator: Creator | None = None
    has_exited: bool = False
    is_wanted: bool = True
    is_linked: bool = False
    is_readable: bool = False
    family: Family = field(default_factory=list)


class Tracker:
    """`sweep` reads /proc, which can block behind a stuck process."""

    def __init__(
        self,
        key_offset: int = 0,
        retain: float = 60.0,
        *,
        cleanup: bool = False,
        is_wanted: Callable[[tuple[str, ...]], bool] = lambda names: True,
        only_pid: int | None = None,
        parsing_seconds: float = _PARSING_SECONDS,
    ) -> None:
        self.segments = Segments()
        self.cleaner = Cleaner(retain) if cleanup else None
        self.listed_at_ns = 0  # a segment that is not in the last listing is younger than this
        self.exits = 0
        self._key_offset = key_offset
        self._retain = retain
        self._is_wanted = is_wanted
        self._only_pid = only_pid
        self._parsing_seconds = parsing_seconds
        self._watched: dict[Identity, _Watched] = {}
        self._retained: list[Process] = []
        self._finished: set[Identity] = set()  # still listed, but not to be read again
        self._not_before: dict[Identity, int] = {}
        self._instances: set[str] = set()
        self._was_quiet = False  # the last sweep came to its end, and found no fault

    @property
    def has_agent(self) -> bool:
        return self._key(AGENT_KEY) in self.segments.by_key

    @property
    def is_idle(self) -> bool:
        return not self._watched and not self._retained

    @property
    def denied(self) -> int:
        """Segments that we may not read and that look like DAOS's. Others use small keys too."""
        return sum(
            one.size in CLIENT_SIZES or 0 <= self._number(one.key) - ENGINE_KEY <= AGENT_INDEX
            for one in self.segments.denied
        )

    def sweep(self, problem: Problem) -> None:
        """Attach to what is new, and copy and let go of what has exited."""
        now_ns = time.time_ns()
        if self._was_quiet and self.segments.are_unchanged() and not self._find_exits():
            self.listed_at_ns = now_ns
        else:
            self._look_again(problem)
        if self.cleaner:
            self.cleaner.run(problem)

    def _look_again(self, problem: Problem) -> None:
        found: list[tuple[str, str]] = []
        self._was_quiet = False
        self._pass(lambda *fault: found.append(fault), problem)
        # Those that were dead on arrival need a second pass; see `_pass`.
        if any(one.has_exited for one in self._watched.values()) and not self.segments.deferred:
            found.clear()
            self._pass(lambda *fault: found.append(fault), problem)
        for fault in found:
            problem(*fault)
        self._was_quiet = not found

    def report(self) -> list[Process]:
        """Every process with its values as of now. One that has exited comes at least once."""
        oldest, kept = time.monotonic() - self._retain, []
        for process in self._retained:
            if process.is_reported and (process.retained_since or 0) <= oldest:
                self._forget(process)
            else:
                process.is_reported = True
                kept.append(process)
        self._retained = kept
        running = [one for one in self._watched.values() if one.is_readable and one.is_wanted]
        return [*map(_copied, running), *kept]

    def close(self) -> None:
        self._watched, self._was_quiet = {}, False
        self.segments.close()

    def _pass(self, fault: Problem, loss: Problem) -> None:
        """Values are final only if the exit came before the listing, so exits are found first."""
        segments = self.segments
        exited = self._find_exits()
        before, listed_at_ns = segments.listed, time.time_ns()
        segments.begin(fault, self._parsing_seconds)
        if segments.listed is not before:
            self._finished &= segments.listed.keys()
            known = self._not_before
            self._not_before = {one: known.get(one, self.listed_at_ns) for one in segments.listed}
        self.listed_at_ns = listed_at_ns
        for identity, listed in segments.listed.items():
            if identity not in self._watched and identity not in self._finished:
                self._notice(listed)
        # Cheapest first, so that trees built to be slow use up the time for parsing last.
        for identity in sorted(self._watched, key=lambda one: segments.cost(one) > 0.02):
            deferred = segments.deferred
            self._refresh(self._watched[identity], fault)
            if segments.deferred > deferred:
                exited.discard(identity)
        jobs = jobs_by_key(segments, self._key(AGENT_KEY))  # last: a client registers, then counts
        for identity, watched in list(self._watched.items()):
            self._follow(watched, jobs, identity in exited, loss)
        segments.end()

    def _find_exits(self) -> set[Identity]:
        ticks: dict[int, int | None] = {}
        for watched in self._watched.values():
            if (creator := watched.creator) and not watched.has_exited:
                if creator.pid not in ticks:
                    ticks[creator.pid] = start_ticks(creator.pid)
                if ticks[creator.pid] != creator.start_ticks:
                    watched.has_exited, watched.process.ended_at = True, time.time()
        return {identity for identity, watched in self._watched.items() if watched.has_exited}

    def _notice(self, listed: Listed) -> None:
        if listed.key:
            if self._role(listed.key) is None:
                return
        elif listed.size not in CLIENT_SIZES and listed.creator_pid != self._only_pid:
            return  # a 2.6 agent removes running clients, but so many programs remove their own
        root = self.segments.attach(listed)
        role = self._role(root.key) if root else None
        if root is None or role is None or (role[0] and not listed.key):
            self.segments.release(listed.identity)
            if root:
                self._finished.add(listed.identity)
            return
        is_engine, number = role
        process = Process(is_engine, number, self._name(is_engine, number))
        watched = self._watched[listed.identity] = _Watched(process, root)
        if is_engine:
            return
        process.not_before_ns = self._not_before[listed.identity]
        if listed.creator_pid:
            watched.creator = find_creator(listed)
            watched.has_exited = watched.creator is None
        if creator := watched.creator:
            process.not_before_ns = max(process.not_before_ns, creator.began_ns)
            process.command = next(iter(creator.names), None)
        elif watched.has_exited and listed.last_pid == listed.creator_pid:
            process.ended_at = listed.detached_at or None
        watched.is_wanted = self._is_wanted(creator.names if creator else ())

    def _refresh(self, watched: _Watched, problem: Problem) -> None:
        process, segments = watched.process, self.segments
        max_nodes = MAX_ENGINE_NODES if process.is_engine else MAX_CLIENT_NODES
        root = segments.open(watched.root.listed, max_nodes)
        name = f"ID: {process.number}" if process.is_engine else str(process.number)
        watched.is_readable = False
        if root is None or root.root_name != name:
            return
        family = follow_links(segments, root, max_nodes)
        if not process.is_engine:
            add_removed(segments, family, watched.family)
        metrics = sum(len(segment.leaves.items) for _, segment in family)
        limit = MAX_ENGINE_METRICS if process.is_engine else MAX_CLIENT_METRICS
        if len(family) > MAX_LINKED_SEGMENTS or metrics > limit:
            too_many = f"over {MAX_LINKED_SEGMENTS:,} segments or {limit:,} metrics"
            detail = f"skipping segment 0x{root.key:08x}: it links to {too_many}"
            problem("malformed_segment", detail)
            return
        watched.family, watched.is_readable = family, True

    def _follow(
        self, watched: _Watched, jobs: dict[int, list[str]], is_final: bool, loss: Problem
    ) -> None:
        process, creator = watched.process, watched.creator
        listed = self.segments.listed.get(watched.root.listed.identity)
        if process.is_engine:
            if listed is None or not listed.key:
                self._let_go(watched)
                self._forget(process)
            return
        if not watched.is_linked:
            linked = jobs.get(listed.key, []) if listed else []
            own = watched.root.job or (creator.daos_job if creator else None)
            watched.is_linked = bool(linked)
            process.daos_job = linked[-1] if linked and own not in linked else own
            if process.daos_job is None and creator and creator.has_default_job:
                process.daos_job = f"{os.uname().nodename}-{process.number}"
            process.job = watched.root.job or job_of(process.daos_job, process.number, creator)
        if is_final:
            self._finish(watched, loss)
        elif listed is None or (
            # Nobody else can write to it any more, or its creator is hidden and has detached.
            listed.attached <= 1
            and (not listed.key or not listed.creator_pid)
            and listed is not watched.root.listed  # the count from before we attached
        ):
            watched.has_exited, process.ended_at = True, process.ended_at or time.time()

    def _finish(self, watched: _Watched, loss: Problem) -> None:
        process = watched.process
        self._let_go(watched)
        self._finished.add(watched.root.listed.identity)
        # Without the creator's pid there is no proof that it has exited.
        if self.cleaner and watched.root.listed.creator_pid and watched.is_readable:
            if watched.creator is None or _is_gone(watched.creator):
                for _, segment in watched.family:
                    self.cleaner.add(segment.listed.identity)
        if not (watched.is_readable and watched.is_wanted):
            self._forget(process)
            return
        self.exits += 1
        _copied(watched).retained_since = time.monotonic()
        self._retained.append(process)
        if len(self._retained) > MAX_RETAINED:
            oldest = self._retained.pop(0)
            self._forget(oldest)
            if not oldest.is_reported:
                too_many = f"over {MAX_RETAINED:,} clients exited in one interval"
                loss("too_many_exits", f"{too_many}; dropping the last values of {oldest.number}")

    def _let_go(self, watched: _Watched) -> None:
        del self._watched[watched.root.listed.identity]
        for segment in (watched.root, *(segment for _, segment in watched.family)):
            self.segments.release(segment.listed.identity)

    def _name(self, is_engine: bool, number: int) -> str:
        """A pid can be reused while the values of its last holder are still reported."""
        if is_engine:
            return f"engine{number}"
        names = (f"{number}~{n}" if n > 1 else str(number) for n in itertools.count(1))
        name = next(name for name in names if name not in self._instances)
        self._instances.add(name)
        return name

    def _forget(self, process: Process) -> None:
        self._instances.discard(process.instance)

    def _role(self, key: int) -> tuple[bool, int] | None:
        """Whether the key is an engine's, and the engine's index or the client's pid."""
        number = self._number(key)
        if self._only_pid is not None:
            return (False, number) if number == self._only_pid else None
        if 0 < number <= MAX_PID:
            return False, number
        return (True, number - ENGINE_KEY) if 0 <= number - ENGINE_KEY < AGENT_INDEX else None

    def _number(self, key: int) -> int:
        return (key - self._key_offset) % 2**32

    def _key(self, number: int) -> int:
        return (number + self._key_offset) % 2**32


def _is_gone(creator: Creator) -> bool:
    return start_ticks(creator.pid) != creator.start_ticks


def _copied(watched: _Watched) -> Process:
    process = watched.process
    process.shape = [(prefix, segment.leaves) for prefix, segment in watched.family]
    process.words = np.concatenate([segment.values() for _, segment in watched.family])
    return process
