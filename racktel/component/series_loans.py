"""How many new series are let in past the limiter's marks. They stay, so that is rationed."""

import time
from collections.abc import Hashable

from racktel.caching import BoundedCache
from racktel.component.growth import MOST_KEPT, Owner

_SERIES_SECONDS = 300  # in which those that were let in expire
_FOR_STRANGERS = 1 / 2  # as much as for known senders
_FOR_ONE_BORROWER = 1 / 2  # of either allowance, so that a flood leaves some for a new job


class SeriesLoans:
    def __init__(self, allowance: int) -> None:
        self._allowance = allowance
        self._repaid_at = {True: 0.0, False: 0.0}  # of known senders, and of strangers
        self._repaid_by: BoundedCache[Hashable, float] = BoundedCache(MOST_KEPT)

    def lend(self, size: int, sender: str, owner: Owner, is_known: bool) -> bool:
        """Strangers go by their program or their owner, since a flood has many names."""
        borrower = is_known, sender if is_known else owner.kin or owner.name
        now, allowance = time.monotonic(), self._allowance * (1 if is_known else _FOR_STRANGERS)
        seconds = _SERIES_SECONDS * size / allowance
        by_all = max(self._repaid_at[is_known] - now, 0) + seconds
        by_it = max((self._repaid_by.get(borrower) or 0) - now, 0) + seconds
        if by_all > _SERIES_SECONDS or by_it > _FOR_ONE_BORROWER * _SERIES_SECONDS:
            return False
        self._repaid_at[is_known] = now + by_all
        self._repaid_by.put(borrower, now + by_it)
        return True
