"""The question behind `jobs storage`."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from racktel.jobs.file_systems import StorageReport
from racktel.jobs.remote.question import Question

if TYPE_CHECKING:
    from racktel.jobs.store import JobStore


@dataclass(frozen=True, kw_only=True)
class WhoLoadsStorage(Question[StorageReport]):
    name = "storage"
    file_system: str = ""
    limit: int = 10

    def answer(self, store: "JobStore") -> StorageReport:
        return store.storage(self.filter, self.file_system, limit=self.limit)
