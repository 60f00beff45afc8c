"""How often those sample who do not say so: TACC Stats, and nodes of the release 61cba75."""

from typing import NamedTuple

from racktel.config.settings import Duration, Settings, setting

MISSED = 2.5  # a pause of this many intervals is a gap
ALIKE = 0.05  # by which two pauses of one timer may differ
CONVINCING = 8  # equal pauses, which are a timer's however long they are
SLOWEST = 900.0  # that senders are commonly set to
_SHORTEST, _LONGEST = 1, 86400  # that a site may state


class SenderKind(NamedTuple):
    """Of one kind of sender, in seconds."""

    shipped: float
    slowest: float  # that a site might choose


OLDER_NODE, TACC_STATS = SenderKind(10.0, 300.0), SenderKind(300.0, 1800.0)
# Two equal pauses can show a timer up to this length. Longer ones need three.
SHOWN_BY_TWO = MISSED * TACC_STATS.shipped


class IntervalSettings(Settings):
    tacc_stats: Duration | None = setting(
        "How often TACC Stats samples during a job: its `freq`, or cron's period.", default=None
    )
    older_nodes: Duration | None = setting(
        "How often nodes report that do not send `job.report.interval`.", default=None
    )

    def check(self) -> None:
        for interval in self.tacc_stats, self.older_nodes:
            if interval is not None and not _SHORTEST <= interval <= _LONGEST:
                raise ValueError("an interval is from 1s to 24h")


def is_proven(pause: float, repeats: int, known: float | None) -> bool:
    """Outages only lengthen pauses, so one that is longer than expected needs more repeats."""
    return repeats >= CONVINCING or pause <= (known or SLOWEST) * (1 + ALIKE)
