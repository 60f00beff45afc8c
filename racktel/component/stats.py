"""What one component has done. Nothing is dropped without a counter and a reason."""

import logging
import time
from collections import Counter
from collections.abc import Callable

from racktel.component.senders import SenderLosses, SenderRates, printable
from racktel.model.batch import Batch
from racktel.model.signal import Signal

_REPEAT_SECONDS = 60


class Stats:
    """Reasons become labels, so take them from a small fixed set; details go in `detail`."""

    def __init__(self, log: logging.Logger) -> None:
        self._log = log
        # Events: accepted, refused (receivers); incoming, outgoing (processors); sent (exporters).
        self.items: Counter[tuple[str, Signal]] = Counter()
        self.dropped: Counter[tuple[str, Signal]] = Counter()
        self.errors: Counter[str] = Counter()
        self.last_error = ""
        self.last_error_at = 0.0
        self.losses = SenderLosses()
        self.rates = SenderRates()
        self.taps: list[Callable[[Batch], None]] = []  # of `racktel tap`, while it watches
        self._quiet_until: dict[str, float] = {}

    def count(self, event: str, signal: Signal, items: int) -> None:
        self.items[event, signal] += items

    def show_taps(self, batch: Batch) -> None:
        for tap in self.taps:
            tap(batch)

    def drop(
        self, reason: str, signal: Signal, items: int, detail: str = "", sender: str = ""
    ) -> None:
        """`sender` is whose data it was, as `sender_of` names them."""
        self.dropped[reason, signal] += items
        what = signal.item_name.replace("_", " ")
        if sender:
            self.losses.dropped(sender, reason, items, detail)
            what += f" of {sender}"
        self._report(reason, f"dropped {items:,} {what} ({reason}): {detail}".removesuffix(": "))

    def refuse(self, reason: str, sender: str, detail: str) -> None:
        """A request or connection was turned away, so its sender still has the data."""
        self.losses.refused(sender, reason, detail)
        self.error(reason, f"refused {sender}: {detail}")

    def error(self, reason: str, detail: str) -> None:
        self.errors[reason] += 1
        self._report(reason, detail)

    def inherit(self, earlier: "Stats") -> None:
        """Carry on from the component that a reload replaced with this one."""
        self.items.update(earlier.items)
        self.dropped.update(earlier.dropped)
        self.errors.update(earlier.errors)
        self.losses, self.rates = earlier.losses, earlier.rates
        self.last_error, self.last_error_at = earlier.last_error, earlier.last_error_at

    def _report(self, reason: str, message: str) -> None:
        self.last_error = printable(message, 1000)
        self.last_error_at = time.time()
        now = time.monotonic()
        if now >= self._quiet_until.get(reason, 0.0):
            self._quiet_until[reason] = now + _REPEAT_SECONDS
            self._log.warning("%s", self.last_error)
        else:
            self._log.debug("%s", self.last_error)
