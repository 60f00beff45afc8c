"""What a route answers with, before it is written as HTML or JSON."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from racktel.errors import RacktelError
from racktel.jobs.portal.plots import Plot


class NotFound(RacktelError):
    pass


class FoundElsewhere(NotFound):
    """A browser is sent to `link`, which is from the front page."""

    def __init__(self, message: str, link: str) -> None:
        super().__init__(message)
        self.link = link


class View(NamedTuple):
    template: str
    data: dict[str, Any]  # for the template, and as JSON
    extra: Mapping[str, Any] = {}  # for the template alone
    plots: Sequence[Plot] = ()  # likewise; and each as CSV, at the page's address with `csv=ID`
    tables: Mapping[str, Callable[[], str]] = {}  # further CSV, by ID
    moved_to: str = ""  # a browser is sent there instead; a link from the front page
