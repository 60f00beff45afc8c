"""A receiver's operators, joined by their `output` keys."""

import copy
import graphlib
import itertools
from collections.abc import Hashable, Sequence
from operator import attrgetter
from typing import TypeAlias

from racktel.component.stats import Stats
from racktel.logs.operators import parsers, transformers
from racktel.logs.operators.container import ContainerLogSettings
from racktel.logs.operators.entry import LogEntry, ReadFrom
from racktel.logs.operators.operator import OperatorSettings
from racktel.logs.operators.recombine import RecombineSettings

MAX_OPERATORS = 256
MAX_COPIES = 64  # of one record, where operators have several outputs

AnyOperatorSettings: TypeAlias = (
    ContainerLogSettings
    | RecombineSettings
    | parsers.JsonParserSettings
    | parsers.KeyValueParserSettings
    | parsers.RegexParserSettings
    | parsers.ScopeNameParserSettings
    | parsers.SeverityParserSettings
    | parsers.TimeParserSettings
    | parsers.TraceParserSettings
    | transformers.AddSettings
    | transformers.EntryFilterSettings
    | transformers.EntryRouterSettings
    | transformers.FlattenSettings
    | transformers.MoveSettings
    | transformers.NoopSettings
    | transformers.RegexReplaceSettings
    | transformers.RemoveSettings
    | transformers.RetainSettings
)


class OperatorChain:
    """Raises ValueError. Operators go by their place in the list; the place after it is the end."""

    def __init__(self, settings: Sequence[OperatorSettings], stats: Stats | None = None) -> None:
        if len(settings) > MAX_OPERATORS:
            raise ValueError(f"there are more than {MAX_OPERATORS} `operators`")
        self._operators = [one.build() for one in settings]
        places = _places(settings)
        self._outputs: list[list[list[int]]] = []  # for each operator and each of its routes
        for place, operator in enumerate(self._operators):
            if stats:
                operator.stats = stats
            routes = operator.outputs
            for name in {name for route in routes for name in route} - places.keys():
                raise ValueError(f"`{operator.name}` sends to `{name}`, which is no operator's id")
            self._outputs.append([[places[name] for name in r] or [place + 1] for r in routes])
        self._order = self._sorted()
        self._branches = any(len(r) > 1 or len(r[0]) > 1 for r in self._outputs if r)
        self._numbers = itertools.count()

    def _sorted(self) -> list[int]:
        following = {place: sum(routes, []) for place, routes in enumerate(self._outputs)}
        try:
            last_first = list(graphlib.TopologicalSorter(following).static_order())
        except graphlib.CycleError as error:
            names = " and ".join(f"`{self._operators[p].name}`" for p in error.args[1][1:])
            raise ValueError(f"the outputs of {names} make a circle") from None
        copies = {len(self._operators): 1}
        for place in filter(following.__contains__, last_first):
            routes = self._outputs[place]
            copies[place] = max((sum(copies[p] for p in route) for route in routes), default=0)
        if copies[0] > MAX_COPIES:
            raise ValueError(f"the operators make more than {MAX_COPIES} copies of a record")
        return [place for place in reversed(last_first) if place in following]

    def process(self, entries: list[LogEntry]) -> list[LogEntry]:
        if self._branches:
            for entry in entries:
                entry.number = next(self._numbers)
        return self._run(entries, None)

    def release(self, everything: bool = False) -> list[LogEntry]:
        """What operators have held back for long enough."""
        return self._run([], everything)

    def _run(self, entries: list[LogEntry], everything: bool | None) -> list[LogEntry]:
        waiting = {0: entries}
        for place in self._order:
            operator, arrived = self._operators[place], self._in_order(waiting.pop(place, []))
            if isinstance(operator, transformers.EntryRouter):
                shares = operator.divide(arrived)
            else:
                shares = [operator.process(arrived) if arrived else []]
                if everything is not None:
                    shares[0] += operator.release(everything)
            for share, (first, *others) in zip(shares, self._outputs[place], strict=True):
                for other in others:
                    waiting.setdefault(other, []).extend(map(copy.copy, share))
                waiting[first] = waiting[first] + share if first in waiting else share
        return self._in_order(waiting.get(len(self._operators), []))

    def _in_order(self, entries: list[LogEntry]) -> list[LogEntry]:
        return sorted(entries, key=attrgetter("number")) if self._branches else entries

    def held(self) -> dict[Hashable, ReadFrom]:
        """For each source, the start of its earliest entry that has not come out yet."""
        starts = [start for operator in self._operators for start in operator.held()]
        return {start.source: start for start in sorted(starts, key=lambda one: -one.order)}


def _places(settings: Sequence[OperatorSettings]) -> dict[str, int]:
    """Operators without an id go by their type: `add`, then `add1`, `add2`."""
    places: dict[str, int] = {}
    for place, one in enumerate(settings):
        if one.id not in ("", one.type) and places.setdefault(one.id, place) != place:
            raise ValueError(f"two operators have the id `{one.id}`")
    for place, one in enumerate(settings):
        if one.id in ("", one.type):
            names = (f"{one.type}{number or ''}" for number in range(MAX_OPERATORS + 1))
            places[next(name for name in names if name not in places)] = place
    return places
