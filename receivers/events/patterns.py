"""A table that says which lines of a log are events, and a site's additions to it."""

import re
from collections.abc import Sequence
from typing import Literal, NamedTuple

from racktel.api import ConfigError, Settings, setting
from racktel.config.bind import bind, sequence, suggest
from racktel.config.document import read_document
from racktel.jobs.events.kinds import KINDS, EventKind
from racktel.jobs.events.model import WHOLE_HOST, Event, Nature
from racktel.jobs.events.records import KIND_NAME, MAX_NAMES
from racktel.jobs.identity import storable
from racktel.jobs.model import Severity
from racktel.model.patterns import Pattern, filled_in, pattern

IGNORE = "ignore"
MAX_PATTERNS = 500
MAX_PATTERN_LENGTH = 2000
_GROUP = re.compile(r"\$\{?(\w+)")
_PART = re.compile(r"[a-z][a-z0-9_]*(:.+)?")


class LinePattern(NamedTuple):
    """`part`, `aliases` and the summary may name the expression's groups, as in `disk:$name`."""

    expression: Pattern
    kind: str
    part: str
    aliases: Sequence[str]
    traits: EventKind | None  # None: the line is no event

    def event(self, found: re.Match[str], time: float, host: str, source: str) -> Event | None:
        if not (traits := self.traits):
            return None
        names = (storable(filled_in(name, found)) for name in (self.part, *self.aliases))
        part, *aliases = names
        return Event(
            time,
            host,
            part.removesuffix(":"),
            self.kind,
            traits.severity,
            storable(found.string),
            traits.nature,
            storable(filled_in(traits.summary, found)),
            aliases=tuple(name for name in aliases if not name.endswith(":")),
            lasting=traits.lasting,
            ends=traits.ends,
            source=source,
        )


def first_match(
    table: Sequence[LinePattern], line: str
) -> tuple[LinePattern, re.Match[str]] | None:
    """From the line's beginning: further on it may quote a name that a user chose."""
    for one in table:
        if found := one.expression.match(line):
            return one, found
    return None


class SitePatternSettings(Settings):
    match: str = setting("An RE2 expression for the beginning of the line.")
    kind: str = setting("A built-in kind, a new one, or `ignore`.")
    log: Literal["kernel", "bmc"] = setting("Whose lines it is for.", default="kernel")
    part: str = setting("TYPE or TYPE:NAME.", default=WHOLE_HOST)
    aliases: list[str] = setting("The part's other names.", default=[])
    nature: Literal["hardware", "wear", "program", "unclear", "recovery", "notice"] | None = (
        setting("A new kind needs one.", default=None)
    )
    severity: Literal["note", "warning", "critical"] | None = setting("How grave.", default=None)
    summary: str = setting("What users are shown.", default="")
    lasting: bool | None = setting("It holds until a recovery or a reboot.", default=None)
    ends: list[str] = setting("The kinds that it ends on its part.", default=[])

    def check(self) -> None:
        if not 0 < len(self.match) <= MAX_PATTERN_LENGTH:
            raise ValueError(f"`match` has from 1 to {MAX_PATTERN_LENGTH:,} characters")
        expression = pattern(self.match)
        if expression.match(""):
            raise ValueError("`match` fits every line")
        if not KIND_NAME.fullmatch(self.kind):
            raise ValueError("`kind` has up to 64 lower-case letters, digits and _")
        if self.kind not in (*KINDS, IGNORE) and not self.nature:
            raise ValueError(f"a new kind needs `nature`; or {suggest(self.kind, KINDS)}")
        if max(len(self.aliases), len(self.ends)) > MAX_NAMES:
            raise ValueError(f"`aliases` and `ends` have at most {MAX_NAMES} entries")
        if not all(map(_PART.fullmatch, (self.part, *self.aliases))):
            raise ValueError("a part is a type in lower case, or TYPE:NAME, as in `disk:$name`")
        groups = {*expression.groupindex, *map(str, range(expression.groups + 1))}
        for name in _GROUP.findall(" ".join((self.part, self.summary, *self.aliases))):
            if name not in groups:
                raise ValueError(f"`match` has no group `{name}`; write it as (?P<{name}>...)")
        traits = self.traits()
        if traits and traits.nature is Nature.RECOVERY and not traits.ends:
            raise ValueError("a recovery needs `ends`, the kinds that it ends")

    def traits(self) -> EventKind | None:
        if self.kind == IGNORE:
            return None
        words = self.kind.replace("_", " ").capitalize()
        usual = KINDS.get(self.kind) or EventKind(Nature.UNCLEAR, Severity.WARNING, words)
        return EventKind(
            Nature(self.nature or usual.nature),
            Severity[self.severity.upper()] if self.severity else usual.severity,
            self.summary or usual.summary,
            usual.lasting if self.lasting is None else self.lasting,
            tuple(self.ends) or usual.ends,
        )


def read_patterns(path: str) -> dict[str, list[LinePattern]]:
    """By log. Raises ConfigError."""
    tables: dict[str, list[LinePattern]] = {"kernel": [], "bmc": []}
    nodes = sequence(read_document(path), "patterns") if path else []
    if len(nodes) > MAX_PATTERNS:
        raise ConfigError(f"{path} has more than {MAX_PATTERNS} patterns")
    given = [bind(node, SitePatternSettings, f"pattern {n}") for n, node in enumerate(nodes, 1)]
    lasting = {kind for kind, traits in KINDS.items() if traits.lasting}
    lasting |= {one.kind for one in given if one.lasting}
    for number, (node, one) in enumerate(zip(nodes, given, strict=True), 1):
        for kind in set(one.ends) - lasting:
            problem = f"`ends` names `{kind}`, which is no lasting kind; {suggest(kind, lasting)}"
            raise node.error(f"pattern {number}", problem)
        row = LinePattern(pattern(one.match), one.kind, one.part, one.aliases, one.traits())
        tables[one.log].append(row)
    return tables
