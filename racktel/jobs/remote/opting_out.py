"""The question behind `jobs opt-out`, and the only one that writes."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from racktel.errors import ConfigError
from racktel.jobs.access import uid_name
from racktel.jobs.remote.question import Question

if TYPE_CHECKING:
    from racktel.jobs.store import JobStore


@dataclass(frozen=True, kw_only=True)
class OptOut(Question[None]):
    name = "opt-out"
    user: str
    is_own: bool  # the asker means themselves, whatever the tier calls them
    is_out: bool = True

    def answer(self, store: "JobStore") -> None:
        from racktel.jobs.storage import mailings

        user = self.user
        if rights := self.filter.rights:
            if not (self.is_own or user == rights.user):
                raise ConfigError("only an administrator may decide for another user")
            user = rights.user or uid_name(rights.uid)
        mailings.set_opted_out(store.database, user, self.is_out)
