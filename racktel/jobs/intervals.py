"""How often those sample who do not say so: TACC Stats, and nodes of the release 61cba75."""

from typing import NamedTuple

from racktel.config.settings import Duration, Settings, setting

MISSED = 2.5  # a pause of this many intervals is a gap
ALIKE = 0.05  # by which two pauses of one timer may differ
CONVINCING = 8  # equal pauses, which outages are unlikely to make
SLOWEST = 900.0  # that senders are commonly set to
_SHORTEST, _LONGEST = 1, 86400  # that a site may state


class SenderKind(NamedTuple):
    """Of one kind of sender, in seconds."""

    shipped: float
    customary: float  # the longest that is believed after a few pauses
    slowest: float  # that a site is likely to choose


OLDER_NODE, TACC_STATS = SenderKind(10, SLOWEST, 300), SenderKind(300, 600, 1800)
# Two equal pauses can show a timer up to this length. Longer ones need three.
SHOWN_BY_TWO = MISSED * TACC_STATS.shipped


class IntervalSettings(Settings):
    tacc_stats: Duration | None = setting(
        "How often TACC Stats samples during a job: its `freq`, or cron's period.", default=None
    )
    older_nodes: Duration | None = setting(
        "How often nodes report that do not send `job.report.interval`.", default=None
    )
    passed_on: Duration | None = setting(
        "How often a tier on the way passes readings on, if it leaves some out.", default=None
    )

    def check(self) -> None:
        for key in "tacc_stats", "older_nodes", "passed_on":
            interval = getattr(self, key)
            if interval is not None and not _SHORTEST <= interval <= _LONGEST:
                raise ValueError(f"`{key}` must be from 1s to 24h, and is {interval:g}s")


def is_proven(pause: float, repeats: int, kind: SenderKind, known: float | None) -> bool:
    """Outages only lengthen pauses, so one that is longer than expected needs more repeats."""
    if repeats >= CONVINCING:
        return not known or pause <= max(known, kind.slowest) * (1 + ALIKE)
    return pause <= (known or kind.customary) * (1 + ALIKE)
