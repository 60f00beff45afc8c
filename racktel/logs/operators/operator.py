"""What every operator has: a condition, a policy for errors, and where its entries go next."""

from collections.abc import Iterable
from typing import Generic, Literal, TypeVar

from racktel.component.stats import Stats
from racktel.config.settings import Settings, setting
from racktel.errors import BadData
from racktel.logs.operators.entry import LogEntry, ReadFrom
from racktel.logs.operators.expression import condition
from racktel.model.signal import Signal


class OperatorSettings(Settings):
    type: str = setting("Which operator.")
    id: str = setting("Its name, for `output`.", default="")
    output: list[str] = setting("The operators that follow; by default the next.", default=[])
    on_error: Literal["send", "send_quiet", "drop", "drop_quiet"] = setting(
        "What becomes of a record that it cannot handle.", default="send"
    )
    if_: str = setting("Records for which this is false pass unchanged.", default="")

    def check(self) -> None:
        self.build()

    def build(self) -> "Operator[OperatorSettings]":
        """Raises ValueError."""
        raise NotImplementedError


S = TypeVar("S", bound=OperatorSettings, covariant=True)


class Operator(Generic[S]):
    """Override `apply`, or `process` to pass on more or fewer entries than came."""

    stats: Stats  # the receiver's, once it is in a chain

    def __init__(self, settings: S) -> None:
        self.settings = settings
        self.name = settings.id or settings.type
        self.outputs = [settings.output]  # the ids that each of its routes leads to
        self.applies = condition(settings.if_) if settings.if_ else None

    def apply(self, entry: LogEntry) -> None:
        """Raises BadData."""

    def process(self, entries: list[LogEntry]) -> list[LogEntry]:
        passed, applies, apply = [], self.applies, self.apply
        for entry in entries:
            try:
                if applies is None or applies(entry):
                    apply(entry)
            except BadData as error:
                if not self.survives(error):
                    continue
            passed.append(entry)
        return passed

    def survives(self, error: BadData) -> bool:
        """Counts the error, and says whether the entry goes on."""
        action, detail = self.settings.on_error, f"operator `{self.name}`: {error}"
        if action == "send":
            self.stats.error("operator", detail)
        elif action == "drop":
            self.stats.drop("operator", Signal.LOGS, 1, detail)
        elif action == "send_quiet":
            self.stats.errors["operator"] += 1
        else:
            self.count_filtered(1)
        return action.startswith("send")

    def count_filtered(self, entries: int) -> None:
        if entries:
            self.stats.dropped["filtered", Signal.LOGS] += entries

    def release(self, everything: bool) -> list[LogEntry]:
        """The entries that it has held back for long enough."""
        return []

    def held(self) -> Iterable[ReadFrom]:
        return ()
