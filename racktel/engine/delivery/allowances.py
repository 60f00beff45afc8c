"""Behind other users' long backlog, a large job would stay in the costly line for good.

So a user with no part in that backlog may bring some costly data through the ordinary line.
"""

import time
from collections import Counter

MOST_WORK = 60_000  # of one user in a period, in new series
_USERS_IN_ALL = 3
_BACKLOG_NS, _PERIOD_NS = 5 * 10**9, 300 * 10**9
_MOST_USERS = 100_000


class Allowances:
    def __init__(self) -> None:
        self._used: Counter[int] = Counter()
        self._period_ends = 0
        self._last_costly: dict[int, int] = {}  # when each user's data last went the costly way

    def take(self, user: int, work: int, oldest_ns: int) -> bool:
        """`oldest_ns` is when the first in the costly line came."""
        if (now := time.time_ns()) > self._period_ends:
            self._used, self._period_ends = Counter(), now + _PERIOD_NS
            self._last_costly = {u: at for u, at in self._last_costly.items() if at >= oldest_ns}
        if not self._last_costly.get(user, 0) + _BACKLOG_NS < oldest_ns < now - _BACKLOG_NS:
            return False
        if work > min(MOST_WORK - self._used[user], _USERS_IN_ALL * MOST_WORK - self._used.total()):
            return False
        self._used[user] += work
        return True

    def note_costly(self, user: int) -> None:
        if user in self._last_costly or len(self._last_costly) < _MOST_USERS:
            self._last_costly[user] = time.time_ns()
