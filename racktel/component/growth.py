"""Who has made the process grow. Growth is measured, and shared out among those at work."""

from collections import Counter
from typing import NamedTuple, TypeVar

from racktel.model.resource import Resource

K = TypeVar("K")

MOST_KEPT = 256
_NEARLY_ALL = 3 / 4
_HALF_LIFE_SECONDS = 300  # series expire in that time


class Owner(NamedTuple):
    """Who answers for a sender's growth together with others', such as for a job's many ranks."""

    name: str = ""
    is_shared: bool = True  # its senders may be strangers to each other
    kin: str = ""  # if so, what the one at work runs, which is all that tells them apart

    @staticmethod
    def of(resource: Resource, user: int | None, peer: str, kin: str = "") -> "Owner":
        host, job, _, _ = resource.names
        if user is not None or job:
            return Owner(f"job {job}" if user is None else f"uid {user}", is_shared=False)
        return Owner(host or peer, kin=kin)


NOBODY = Owner()


class Growth:
    """In bytes, of the largest senders and owners."""

    def __init__(self) -> None:
        self.by_sender: Counter[str] = Counter()
        self.by_owner: Counter[str] = Counter()
        self._by_kin: Counter[Owner] = Counter()
        self._owners: dict[str, str] = {}  # by sender
        # What may stay, since the last measurement.
        self._working: dict[tuple[str, Owner], int] = {}

    @property
    def expected(self) -> int:
        return sum(self._working.values())

    @property
    def is_crowded(self) -> bool:
        return max(len(self.by_sender), len(self._by_kin)) > 2 * MOST_KEPT

    def expect(self, sender: str, owner: Owner, cost: int) -> None:
        key = sender, owner
        self._working[key] = self._working.get(key, 0) + cost

    def share_out(self, growth: int) -> None:
        expected, working, self._working = self.expected, self._working, {}
        if (growth := min(growth, 2 * expected)) > 0:
            for (sender, owner), cost in working.items():
                self.by_sender[sender] += growth * cost // expected
                if owner.name:
                    self.by_owner[owner.name] += growth * cost // expected
                    self._owners[sender] = owner.name
                if owner.kin:
                    self._by_kin[owner] += growth * cost // expected

    def is_of_another_program(self, owner: Owner) -> bool:
        """Whether a shared owner's growth is nearly all of one program, and not of this one."""
        sizes = {one.kin: size for one, size in self._by_kin.items() if one.name == owner.name}
        others = (size for kin, size in sizes.items() if kin != owner.kin)
        return bool(owner.kin) and max(others, default=0) > _NEARLY_ALL * sum(sizes.values())

    def of_lesser_senders(self, owner: Owner, most: float) -> int:
        """Its growth without that of its senders that have more each, and answer for themselves."""
        greater = (who for who, size in self.by_sender.items() if size > most)
        own = (self.by_sender[who] for who in greater if self._owners.get(who) == owner.name)
        return self.by_owner[owner.name] - sum(own)

    def forgive(self, seconds: float, still_there: int) -> None:
        """Growth fades, and is never more than the process still has."""

        def faded(sizes: Counter[K]) -> Counter[K]:
            share = min(0.5 ** (seconds / _HALF_LIFE_SECONDS), still_there / max(sizes.total(), 1))
            return +Counter({who: int(size * share) for who, size in sizes.most_common(MOST_KEPT)})

        self.by_sender, self.by_owner = faded(self.by_sender), faded(self.by_owner)
        self._by_kin = faded(self._by_kin)
        self._owners = {who: self._owners[who] for who in self.by_sender if who in self._owners}
