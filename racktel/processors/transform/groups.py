"""A group of statements: its settings, and its run on one item."""

from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any, Literal, TypeVar

from racktel.api import Resource, Scope, Settings, setting
from racktel.model.attributes import encode_attributes
from racktel.processors.ottl_paths import VISIBLE, Level

from .parser import OttlParser, Statement
from .paths import Focus
from .values import StatementError, frozen_pairs, thawed_pairs

T = TypeVar("T")
ErrorMode = Literal["ignore", "silent", "propagate"]

# What Python's own functions raise for senders' values that make no sense to them.
_FAILURES = StatementError, ValueError, ArithmeticError, LookupError, RecursionError, TypeError


def each(make: Callable[[Any], T], items: Iterable[Any]) -> list[T]:
    """Raises one ValueError, with a line for every item that is wrong."""
    made, wrong = [], []
    for item in items:
        try:
            made.append(make(item))
        except ValueError as error:
            wrong.append(str(error))
    if wrong:
        raise ValueError("\n  ".join(wrong))
    return made


class StatementGroup(Settings):
    statements: list[str] = setting("Run in order on each item.")
    context: Level | None = setting(
        "The items, and what paths with no prefix refer to. By default the deepest that is named.",
        default=None,
    )
    conditions: list[str] = setting("Only items that meet one of these.", default=[])
    error_mode: ErrorMode | None = setting("Instead of the processor's.", default=None)


class Program:
    """A compiled group. `deepest` is the lowest level of its signal. Raises ValueError."""

    def __init__(self, group: StatementGroup, deepest: Level, error_mode: ErrorMode) -> None:
        if group.context and group.context not in VISIBLE[deepest]:
            raise ValueError(f"`context` must be one of: {', '.join(VISIBLE[deepest])}")
        parser = OttlParser(group.context or deepest, bare_paths=bool(group.context))
        self.conditions, self.statements = each(
            lambda job: each(*job),
            [(parser.condition, group.conditions), (parser.statement, group.statements)],
        )
        self.uses = parser.uses
        named = (level for level in VISIBLE[deepest] if level in self.uses.levels)
        self.level: Level = group.context or next(named, "resource")
        if other := self.uses.function_levels - {self.level}:
            raise ValueError(f"editors of a whole {other.pop()} need a group of their own")
        self.error_mode = group.error_mode or error_mode

    def run(self, at: Focus, failures: Counter[str], deferred: Any = None) -> None:
        """Statements that can work on arrays go to the function `deferred`, if there is one."""
        at.cache = {}
        if self.conditions and not any(self._holds(test, at, failures) for test in self.conditions):
            return
        for statement in self.statements:
            try:
                if statement.applies is None or statement.applies(at):
                    if deferred and statement.on_arrays:
                        deferred(statement, at)
                    else:
                        statement.run(at)
            except _FAILURES as error:
                failures[_described(error, statement)] += 1

    def _holds(self, test: Any, at: Focus, failures: Counter[str]) -> bool:
        try:
            return bool(test(at))
        except _FAILURES as error:
            failures[_described(error, None)] += 1
            return False


def _described(error: Exception, statement: Statement | None) -> str:
    """Python's own messages quote the data, which can hold secrets."""
    why = str(error) if isinstance(error, StatementError) else "a value cannot be read as needed"
    return f"`{statement.text}`: {why}" if statement else f"a condition: {why}"


class ResourceDraft:
    def __init__(self, resource: Resource) -> None:
        self._original = resource
        self.attributes = thawed_pairs(resource.attributes.items())
        self.schema_url = resource.schema_url

    def finished(self) -> Resource:
        original, pairs = self._original, frozen_pairs(self.attributes)
        if encode_attributes(1, pairs) != original.encoded:
            original = original.with_attributes(dict(pairs))
        return Resource.parse(original.encoded, self.schema_url)


class ScopeDraft:
    def __init__(self, scope: Scope) -> None:
        self.name, self.version, pairs, self.schema_url = scope
        self.attributes = thawed_pairs(pairs)

    def finished(self) -> Scope:
        return Scope(self.name, self.version, frozen_pairs(self.attributes), self.schema_url)
