"""What one component has done. Nothing is dropped without a counter and a reason."""

import logging
import time
from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

from racktel.component.senders import SenderLosses, SenderPeers, SenderRates, printable
from racktel.model.batch import Batch
from racktel.model.signal import Signal

_REPEAT_SECONDS = 60
_RECENT_SECONDS = 60  # a loss makes the collector degraded for this long
_RECENT_KEPT, _RECENT_OF_ONE_REASON = 8, 3
_INTENDED = ("filtered", "string_field")  # reasons for dropping that are nobody's fault


class _Loss(NamedTuple):
    at: float
    cause: str
    items: int  # since there was last a quiet minute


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
        self.failing = ""  # why it cannot work now, for a component that is not polled
        self.skipped = ""  # likewise, why it has nothing to read on this host
        self._recent: dict[tuple[str, str], _Loss] = {}  # by reason and sender
        self.losses = SenderLosses()
        self.rates = SenderRates()
        self.peers = SenderPeers()  # of an exporter with a queue
        self.siding: Callable[[], dict[str, Any]] | None = None  # of a broker's receiver
        self.taps: list[Callable[[Batch], None]] = []  # of `racktel tap`, while it watches
        self._quiet_until: dict[str, float] = {}
        self._warned: set[str] = set()  # reasons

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
        what = f"{signal.item_name.replace('_', ' ')} ({reason})"
        if sender:
            self.losses.dropped(sender, reason, items, detail)
            what += f" of {sender}"
        self._report(reason, f"dropped {items:,} {what}: {detail}".removesuffix(": "))
        if items and reason not in _INTENDED:
            self.note_loss(reason, sender, items)

    def note_loss(self, reason: str, sender: str = "", items: int = 0) -> None:
        """The error just counted cost data. `items` is 0 if nobody knows how many."""
        now, cause = time.monotonic(), self.last_error
        earlier = self._recent.pop((reason, sender), None)
        if earlier and earlier.items and earlier.at > now - _RECENT_SECONDS:
            items += earlier.items
            cause += f" ({items:,} so far)"
        self._recent[reason, sender] = _Loss(now, cause, items)
        if len(alike := [key for key in self._recent if key[0] == reason]) > _RECENT_OF_ONE_REASON:
            del self._recent[alike[0]]
        if len(self._recent) > _RECENT_KEPT:
            del self._recent[next(iter(self._recent))]

    def recent_losses(self) -> list[dict[str, str]]:
        since = time.monotonic() - _RECENT_SECONDS
        return [
            {"reason": reason, "sender": printable(sender), "cause": cause}
            for (reason, sender), (at, cause, _) in self._recent.items()
            if at > since
        ]

    def refuse(self, reason: str, sender: str, detail: str) -> None:
        """A request or connection was turned away, so its sender still has the data."""
        self.losses.refused(sender, reason, detail)
        self.error(reason, f"refused {sender}: {detail}")

    def error(self, reason: str, detail: str) -> None:
        self.errors[reason] += 1
        self._report(reason, detail)

    def note_recovery(self, reason: str, message: str) -> None:
        """It is logged only after a warning, so a fault that comes and goes cannot fill the log."""
        self._log.log(logging.INFO if reason in self._warned else logging.DEBUG, "%s", message)
        self._warned.discard(reason)

    def inherit(self, earlier: "Stats") -> None:
        """Carry on from the component that a reload replaced with this one."""
        self.items.update(earlier.items)
        self.dropped.update(earlier.dropped)
        self.errors.update(earlier.errors)
        self.losses, self.rates, self.peers = earlier.losses, earlier.rates, earlier.peers
        self._recent = earlier._recent
        self.last_error, self.last_error_at = earlier.last_error, earlier.last_error_at

    def _report(self, reason: str, message: str) -> None:
        self.last_error = printable(message, 1000)
        self.last_error_at = time.time()
        now = time.monotonic()
        if now >= self._quiet_until.get(reason, 0.0):
            self._quiet_until[reason] = now + _REPEAT_SECONDS
            self._warned.add(reason)
            self._log.warning("%s", self.last_error)
        else:
            self._log.debug("%s", self.last_error)
