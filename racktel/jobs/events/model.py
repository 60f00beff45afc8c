"""An event, and a search for some. Times are Unix seconds."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import StrEnum

from racktel.jobs.model import Rights, Severity

WHOLE_HOST = "host"  # the part, where nothing narrower is known
KERNEL = "kernel"  # the source of what was read in the kernel's log


class Nature(StrEnum):
    HARDWARE = "hardware"  # a part failed
    WEAR = "wear"  # a part erred and put it right, or warns of itself; nothing was lost
    PROGRAM = "program"  # a program caused it, and the hardware is sound
    UNCLEAR = "unclear"  # something went wrong, and the event alone does not say through what
    RECOVERY = "recovery"
    NOTICE = "notice"  # nothing went wrong


@dataclass(frozen=True)
class Event:
    time: float
    host: str
    part: str  # TYPE:NAME, as in `disk:sda`; just the type if it is not known which
    kind: str
    severity: Severity
    text: str  # as its source put it, so it can name a user's process
    nature: Nature = Nature.UNCLEAR
    summary: str = ""  # in racktel's or the site's words, which anybody may read
    until: float = 0.0  # the last repeat or confirmation; never before `time`
    count: int = 1
    aliases: tuple[str, ...] = ()  # the part's other names, and what it belongs to
    lasting: bool = False  # it holds until a recovery ends it
    ended: float | None = None  # when one did; the store works that out
    ends: tuple[str, ...] = ()  # the kinds that it ends on its part
    job: str = ""  # the raw id of the job whose process it names
    cluster: str = ""
    source: str = ""
    simulated: bool = False
    id: str = ""  # on its host. A later report with the same one updates the event

    def __post_init__(self) -> None:
        object.__setattr__(self, "until", max(self.time, self.until))

    @property
    def part_type(self) -> str:
        return self.part.partition(":")[0]

    @property
    def stands(self) -> bool:
        """Whether it still holds, as far as is known."""
        return self.lasting and self.ended is None

    def concerns(self, part: str) -> bool:
        """Whether that is one of its part's names, such as `gpu:GPU-5f0c…` or `disk:nvme0n1`."""
        return part.lower() in (name.lower() for name in (self.part, *self.aliases))

    def overlaps(self, since: float, until: float) -> bool:
        return self.time <= until and (self.stands or (self.ended or self.until) >= since)

    def for_others(self) -> "Event":
        """Without anything that tells of a process or its job."""
        return replace(self, text=self.summary, job="", id="")


@dataclass(frozen=True)
class EventFilter:
    """Every condition that is given must hold."""

    hosts: Sequence[str] = ()
    cluster: str = ""  # events that name no cluster match any
    since: float | None = None  # events that still held then, or came later
    until: float | None = None  # events that began by then
    kinds: Sequence[str] = ()
    natures: Sequence[Nature] = ()
    part: str = ""  # a type, or any of a part's names
    severity: Severity | None = None  # the least
    standing: bool = False  # only those that still hold
    # Only those of hosts while a job that these cover ran there, and in them nothing that tells
    # of any other job or its processes. None is all.
    rights: Rights | None = None
