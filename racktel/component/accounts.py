"""Which of the names that senders claim are known to be real.

A real job and a real host each have an account. All that cannot be told apart share one.
"""

from typing import Protocol

from racktel.component.holdings import Author

UNCONFIRMED = ""


class NameWitness(Protocol):
    @property
    def is_on_node(self) -> bool:
        """Whether it knows this host's own jobs, so that those who call are their users."""

    def account_of(self, author: Author) -> str:
        """`host/job` for a job that runs there, `host` for another name on a real host."""


WITNESSES: list[NameWitness] = []  # the components that run now


def account_of(author: Author) -> str:
    return max((one.account_of(author) for one in WITNESSES), key=len, default=UNCONFIRMED)


def is_node() -> bool:
    return any(one.is_on_node for one in WITNESSES)


def is_real_job(sender: str) -> bool:
    host, _, job = sender.partition("/")
    return bool(job) and "/" in account_of((host, job))
