"""Removes the segments of clients that have exited, where no agent does."""

import time

from racktel.shm import sysv

from .segments import Identity, Problem

_CROWDED = 0.75  # of the kernel's limit on segments


class Cleaner:
    def __init__(self, retain: float) -> None:
        self.removed = 0
        self._retain = retain
        self._due: dict[Identity, float] = {}

    def add(self, identity: Identity) -> None:
        """A segment that was read as DAOS telemetry, whose creator has exited."""
        self._due.setdefault(identity, time.monotonic() + self._retain)

    def run(self, problem: Problem) -> None:
        if not self._due:
            return
        # Afresh, for attach counts that no longer include ours.
        segments = {one.identity: one for one in sysv.parse_listing(sysv.read_listing())}
        is_crowded = len(segments) >= _CROWDED * sysv.segment_limit()
        now = time.monotonic()
        for identity, due in list(self._due.items()):
            listed = segments.get(identity)
            if listed is None or not listed.key:
                del self._due[identity]
            elif (is_crowded or due <= now) and not listed.attached:  # a child may still use it
                del self._due[identity]
                self._remove(listed, problem)

    def _remove(self, listed: sysv.Listed, problem: Problem) -> None:
        try:
            sysv.remove(listed.shmid)
            self.removed += 1
        except PermissionError:
            needs = "`cleanup` needs to run as its owner or as root, or with CAP_SYS_ADMIN"
            needs += " (systemd: the drop-in daos-cleanup.conf)"
            problem("cleanup", f"may not remove segment 0x{listed.key:08x}; {needs}")
        except OSError:  # someone else was first
            pass
