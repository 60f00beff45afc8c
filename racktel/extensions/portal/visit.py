"""A request as the routes see it, and their reply."""

from collections.abc import Mapping
from typing import NamedTuple

from racktel.jobs.access import Visitor
from racktel.jobs.store import JobStore


class Visit(NamedTuple):
    store: JobStore  # holds everyone's jobs: give each filter the visitor's `rights`
    visitor: Visitor
    path: list[str]  # its parts, decoded; without the `api` of a JSON route
    query: dict[str, str]
    body: bytes = b""  # only a question has one
    sign_out: str = ""  # where this visitor can: a URL, or a path from the front page

    @property
    def route(self) -> list[str]:
        """A slash at the end changes nothing."""
        return self.path[:-1] if self.path[-1:] == [""] else self.path


class RouteReply(NamedTuple):
    status: int
    content_type: str
    body: bytes
    headers: Mapping[str, str] = {}
