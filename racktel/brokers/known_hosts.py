"""The hosts that have reported for a while, so that their backlogs are told from invented ones."""

import contextlib
import math
import time
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import msgspec

from racktel.caching import LASTING_SECONDS, BoundedCache
from racktel.system.state_files import make_folder, write_atomically

from .data_times import NO_TIME
from .unsettled import Author, Portion

_FORMAT = 1
_MOST_HOSTS, _MOST_FILE_BYTES = 100_000, 64 * 2**20
_RENEWED_SECONDS, _FORGOTTEN_SECONDS = 86400, 30 * 86400
_LOOK_SECONDS = 5  # between two looks at the messages of a host that is not known
_SAVE_SECONDS = 10
_MOST_NEWCOMERS, _IDLE_SECONDS = 2**15, 7200  # an idle TACC Stats daemon samples once an hour
_STEADY_LAG_SECONDS = 20


class _Saved(msgspec.Struct):
    format: int
    hosts: dict[str, int]  # when each was last confirmed


@dataclass(slots=True)
class _Newcomer:
    looked_at: float = -math.inf
    steady_since: float = math.inf
    lag: float = math.inf  # of its data, then


class KnownHosts:
    """A host is confirmed by data that keeps pace with the clock, unless a node's user sent it."""

    def __init__(self) -> None:
        self._confirmed: dict[str, int] = {}  # the oldest first
        self._newcomers: BoundedCache[int, _Newcomer]
        self._newcomers = BoundedCache(_MOST_NEWCOMERS, idle_seconds=_IDLE_SECONDS)
        self._is_changed, self._save_at = False, 0.0

    def __contains__(self, host: str) -> bool:
        return host in self._confirmed

    def wants_to_see(self, senders: Iterable[Author]) -> bool:
        """Whether to `note` this message of theirs."""
        now, stale, is_wanted = time.monotonic(), time.time() - _RENEWED_SECONDS, False
        for _, (host, _) in senders:
            if host and self._confirmed.get(host, 0) < stale:
                if now >= (newcomer := self._newcomer(host)).looked_at + _LOOK_SECONDS:
                    newcomer.looked_at, is_wanted = now, True
        return is_wanted

    def _newcomer(self, host: str) -> _Newcomer:
        return self._newcomers.get(hash(host)) or self._newcomers.put(hash(host), _Newcomer())

    def note(self, portions: Iterable[Portion]) -> None:
        now, today = time.monotonic(), time.time()
        for portion in portions:
            _, (host, _) = portion.author
            made = today if portion.is_live or portion.time == NO_TIME else portion.time
            is_fresh = self._confirmed.get(host, 0) >= today - _RENEWED_SECONDS
            if is_fresh or not host or made is None or portion.user is not None:
                continue
            newcomer = self._newcomer(host)
            if abs(today - made - newcomer.lag) > _STEADY_LAG_SECONDS:
                newcomer.steady_since, newcomer.lag = now, today - made
            if now >= newcomer.steady_since + LASTING_SECONDS:
                self._confirmed.pop(host, None)
                self._confirmed[host], self._is_changed = int(today), True
        for oldest in list(islice(self._confirmed, max(len(self._confirmed) - _MOST_HOSTS, 0))):
            del self._confirmed[oldest]

    def take_update(self, at_once: bool = False) -> dict[str, int] | None:
        """For `save_hosts`, if that is due."""
        if not self._is_changed or not (at_once or time.monotonic() >= self._save_at):
            return None
        self._is_changed, self._save_at = False, time.monotonic() + _SAVE_SECONDS
        return dict(self._confirmed)

    def load(self, path: Path) -> None:
        """Without a sound file, hosts become known anew."""
        with contextlib.suppress(OSError, ValueError, RecursionError), path.open("rb") as file:
            saved = msgspec.json.decode(file.read(_MOST_FILE_BYTES), type=_Saved)
            if saved.format == _FORMAT:
                since = max(saved.hosts.values(), default=0) - _FORGOTTEN_SECONDS
                self._confirmed = {host: at for host, at in saved.hosts.items() if at >= since}


def save_hosts(path: Path, hosts: dict[str, int]) -> None:
    """Raises OSError."""
    make_folder(path.parent)
    write_atomically(path, msgspec.json.encode(_Saved(_FORMAT, hosts)), mode=0o600)
