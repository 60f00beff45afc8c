"""The kinds of component, and the contract between them."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple, Protocol, Self, TypeVar

from racktel.component.stats import Stats
from racktel.config.settings import Configurable, Settings
from racktel.errors import ConfigError
from racktel.model.batch import Batch
from racktel.model.series import Metric
from racktel.model.signal import ALL_SIGNALS, Signal

S = TypeVar("S", bound=Settings)
T = TypeVar("T")


class Rejected(NamedTuple):
    """OTLP's partial success: the rest was taken, and nothing should be sent again."""

    items: int
    message: str


class Outlet(Protocol):
    """Where a receiver, or a processor that makes data of its own, hands batches on."""

    def accepts(self, signal: Signal) -> bool:
        """Whether any pipeline of that signal uses this component."""

    async def deliver(self, batch: Batch, timeout: float) -> Rejected | None:
        """Return once the data is safe; only then may the sender be acknowledged.

        Raises TryAgain within `timeout` seconds if it is not, or BadData if it never will be.
        """

    def offer(self, batch: Batch) -> None:
        """For data with no sender to refuse. It is queued; a full queue drops its oldest."""

    async def offer_foreign(self, batch: Batch, sender: str) -> None:
        """As `offer`, for polled data of a size that somebody else chooses, such as a scraped page.

        It gets a sender's share of memory and of the loop, and what is over that is dropped.
        """


@dataclass
class Context:
    """A component's place in the running collector."""

    section: str
    id: str
    outlet: Outlet
    # All components of the collector. The list is complete by the time `start` is called.
    components: "Sequence[Component[Any]]" = field(default_factory=list)
    stats: Stats | None = None  # the component's own, for the helpers that it uses
    status: Callable[[], dict[str, Any]] = dict  # of the whole collector, as /status shows it
    # The extensions that it has asked for. A reload that restarts one restarts this component too.
    uses: set[str] = field(default_factory=set)
    # For an exporter: the headers that all its pipelines of a signal vouch for.
    vouched: dict[Signal, dict[str, str]] = field(default_factory=dict)

    def extension(self, name: str, kind: type[T]) -> T:
        for other in self.components:
            if other.context.section == "extensions" and other.id == name:
                if isinstance(other, kind):
                    self.uses.add(name)
                    return other
                raise ConfigError(f"{self.id}: the extension `{name}` is of the wrong kind")
        raise ConfigError(f"{self.id}: `{name}` is not listed under service.extensions")


class Component(Configurable[S]):
    """`__init__` and `validate` do no I/O beyond reading files; `start` opens what is needed."""

    signals: ClassVar[frozenset[Signal]] = ALL_SIGNALS
    takes_any_keys: ClassVar[bool] = False  # its keys are neither checked nor read
    metrics: ClassVar[Sequence[Metric]] = ()  # what it reports, for the reference
    reads_items = True  # False if it passes scopes on unread, which spares decoding them
    reads_steadily = False  # True if it reads metrics through `model.varying`, whose layouts last
    folds_exponentials = True  # False if such a histogram stays one series in what it exports

    def __init__(self, settings: S, context: Context) -> None:
        self.settings = settings
        self.context = context
        self.id = context.id
        self.log = logging.getLogger(f"racktel.{context.section}.{context.id}")
        self.stats = context.stats = Stats(self.log)

    def validate(self) -> None:
        """Check what involves other components. Raises ConfigError."""

    def carry_on_from(self, earlier: Self) -> None:
        """Called before `start`, with the component that a reload has replaced with this one."""
        self.stats.inherit(earlier.stats)

    async def start(self) -> None:
        pass

    async def stop(self) -> None:
        """Also called when `start` failed half way."""


class Receiver(Component[S]):
    """Brings data in, through `context.outlet`. One that polls is a `Source`."""


class Processor(Component[S]):
    """Changes batches on their way. Each pipeline has its own instance."""

    max_batch_items = 0  # above 0, its pipeline's exporters send no more in one request
    rejected: Rejected | None = None  # set in `process`, it reaches the sender of that batch
    # Headers and values, with which OTLP exporters tell the next tier what it has checked.
    vouches: ClassVar[Sequence[tuple[str, str]]] = ()
    merges_series = False  # True if it needs all points of a metric in one frame, however many
    default_host = ""  # the `host.name` that it gives data with none

    def process(self, batch: Batch) -> Batch | None:
        """The batch to pass on, if any. It may raise TryAgain or BadData, and must not block."""
        raise NotImplementedError


class Sink(Component[S]):
    """A pull or debug exporter: it takes a batch at once and never holds up an acknowledgement."""

    def consume(self, batch: Batch) -> Rejected | None:
        """Returns what it had no room for, which it has counted, so that the sender is told."""
        raise NotImplementedError


class Extension(Component[S]):
    """Stands outside the pipelines. It starts before all else and stops after."""
