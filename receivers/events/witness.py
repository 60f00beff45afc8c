"""How other receivers show the `events` receiver what they saw.

They call it directly. Whatever has passed through a pipeline may be a sender's invention.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, TypeVar

from racktel.api import Batch, Context, Source, SourceSettings, Target
from racktel.model.logs import LogRecord

if TYPE_CHECKING:
    from racktel.health.results import CheckResult

S = TypeVar("S", bound=SourceSettings)


class Witness:
    """This one takes no notice; it stands in where there is no `events` receiver."""

    def see_kernel_line(self, text: str, time: float, sequence: int) -> None:
        """Only for a whole line that the kernel itself began."""

    def see_bmc_entry(self, host: str, bmc: str, entry: LogRecord, time: float) -> None:
        pass

    def see_poll(self, source: Source[Any], target: Target, batch: Batch, host: str = "") -> None:
        """`host` is whose parts they are, if not the resource's."""

    def see_checks(self, results: "Sequence[CheckResult]") -> None:
        pass


def witness(context: Context) -> Witness:
    """Ask each time: a reload can replace it."""
    return next((one for one in context.components if isinstance(one, Witness)), Witness())


class WitnessedSource(Source[S]):
    """A source whose readings can make events; readings.py says which."""

    def host_of(self, target: Target) -> str:
        """Whose parts a target's are. Empty is the host of its readings."""
        return ""

    async def hand_on(self, target: Target, batch: Batch) -> None:
        await super().hand_on(target, batch)
        witness(self.context).see_poll(self, target, batch, self.host_of(target))
