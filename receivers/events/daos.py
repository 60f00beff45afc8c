"""DAOS's ranks and rebuilds, from the results of the `health` receiver's checks."""

import re
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from racktel.jobs.events.kinds import event_of
from racktel.jobs.events.model import Event
from racktel.jobs.identity import short_host, storable

if TYPE_CHECKING:
    from racktel.health.results import CheckResult

SOURCE = "daos"
_MEMBER = re.compile(r"rank (\d+) on (.*?)(?::\d+)?")
_OUT = {"stopped", "excluded", "adminexcluded", "errored", "unresponsive"}


def daos_states(
    results: "Sequence[CheckResult]", standing: Sequence[Event], host: str, now: float
) -> Iterator[Event]:
    """A check that failed says nothing, and so ends nothing."""
    for result in results:
        if result.check == "daos.system" and result.state in ("Healthy", "Degraded"):
            yield from _ranks(result, standing, host, now)
        elif result.check == "daos.pool" and isinstance(result.details.get("rebuild"), dict):
            rebuild, uuid = result.details["rebuild"], storable(result.details.get("uuid", ""))
            is_busy = str(rebuild.get("derived_state") or rebuild.get("state")).lower() == "busy"
            yield event_of(
                "rebuild" if is_busy else "rebuild_ended",
                now,
                host,
                storable(f"daos_pool:{result.subject}"),
                storable(result.seen),
                aliases=(f"daos_pool:{uuid}",) if uuid else (),
                source=SOURCE,
            )


def _ranks(
    result: "CheckResult", standing: Sequence[Event], own_host: str, now: float
) -> Iterator[Event]:
    """A rank's event is its server's."""
    not_joined = set()
    for state, members in result.details.items():
        for found in filter(None, map(_MEMBER.fullmatch, members)):
            not_joined.add(part := f"daos_rank:{found[1]}")
            if state in _OUT:
                host, text = short_host(found[2]) or own_host, f"Rank {found[1]} is {state}"
                yield event_of("rank_down", now, host, part, text, source=SOURCE)
    for fault in standing:
        if fault.kind == "rank_down" and fault.part not in not_joined:
            yield event_of("rank_up", now, fault.host, fault.part, source=SOURCE)
