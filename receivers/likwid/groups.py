"""LIKWID's performance group files."""

import re
from dataclasses import dataclass, field
from os.path import abspath
from pathlib import Path

from racktel.api import BadData, ConfigError
from racktel.config.bind import suggest
from racktel.system.textfile import read_text

from .formula import Formula, UnknownName

MAX_FILE_BYTES = 2**20
MAX_EVENTS = 1000  # in one set
MAX_METRICS = 1000
CONSTANTS = ("time", "inverseClock", "num_sockets", "num_numadomains")
COUNTER = re.compile(r"[A-Za-z]\w*(:\w+(=\w+)?)*", re.ASCII)
EVENT = re.compile(r"[\w.]+(:\w+(=\w+)?)*", re.ASCII)


def counter_names(counters: list[str]) -> dict[str, int]:
    """What a formula may call each counter: `PMC3:EDGEDETECT`, or plain `PMC3`."""
    return {name: i for i, own in enumerate(counters) for name in (own.partition(":")[0], own)}


@dataclass
class EventGroup:
    name: str
    needs_smt_off: bool = False
    events: dict[str, str] = field(default_factory=dict)  # counter: event
    metrics: dict[str, Formula] = field(default_factory=dict)  # by title, as in `Clock [MHz]`
    left_out: list[str] = field(default_factory=list)  # why, for each such metric


def read_group(path: str | Path) -> EventGroup:
    try:
        return parse_group(read_text(path, MAX_FILE_BYTES), str(path))
    except BadData as error:
        raise ConfigError(str(error)) from None


def parse_group(text: str, path: str) -> EventGroup:
    """Raises ConfigError with the line that is wrong."""
    group, section = EventGroup(Path(path).stem), ""
    formulas = []
    for number, line in enumerate(text.split("\n"), 1):
        words = line.split()
        if not words or words[0].startswith("#"):
            continue
        # `Long latency loads PMC0` is a metric: only in capitals may text follow a keyword.
        keyword = words[0].upper() if len(words) == 1 or not section else words[0]
        if keyword == "LONG":
            break
        if keyword in ("EVENTSET", "METRICS"):
            section = keyword
        elif keyword == "REQUIRE_NOHT":
            group.needs_smt_off = True
        elif keyword == "SHORT" or not section:
            continue
        elif section == "METRICS":
            if len(words) < 2:
                raise ConfigError(f"{path}:{number}: expected a metric's name, then its formula")
            formulas.append((number, " ".join(words[:-1]), words[-1]))
        elif len(words) != 2 or not (COUNTER.fullmatch(words[0]) and EVENT.fullmatch(words[1])):
            raise ConfigError(f"{path}:{number}: expected a counter and an event, or METRICS")
        elif group.events.setdefault(words[0], words[1]) != words[1]:
            raise ConfigError(f"{path}:{number}: the counter {words[0]} already has an event")
    if not group.events:
        raise ConfigError(f"{path}: this is no performance group: it has no EVENTSET with events")
    if len(group.events) > MAX_EVENTS or len(formulas) > MAX_METRICS:
        raise ConfigError(f"{path}: more than {MAX_EVENTS:,} events or {MAX_METRICS:,} metrics")
    known = {*counter_names(list(group.events)), *CONSTANTS}
    for number, title, formula in formulas:
        try:
            compiled = Formula(formula, known)
        except ValueError as error:
            message = f"{path}:{number}: `{title[:80]}`: {error}"
            # A few groups that LIKWID ships use a counter that they do not measure.
            if not (isinstance(error, UnknownName) and "/likwid/perfgroups/" in abspath(path)):
                raise ConfigError(message) from None
            group.left_out.append(message)
            continue
        last = title.split()[-1]
        if last[-1] in "+-*/" or (formula[0] in "+-" and last in known):
            raise ConfigError(f"{path}:{number}: `{title[:80]}`: write the formula without blanks")
        # A few of LIKWID's own groups use a title twice.
        group.metrics[f"{title} (line {number})" if title in group.metrics else title] = compiled
    return group


def find_group(name: str, architecture: str, folders: list[Path]) -> Path:
    """Each of `folders` has a folder of groups for each architecture."""
    found: dict[str, Path] = {}
    for folder in folders:
        for path in sorted((folder / architecture).glob("*.txt")):
            found.setdefault(path.stem.upper(), path)
    if name.upper() not in found:
        where = ", ".join(str(folder / architecture) for folder in folders)
        hint = suggest(name, found) if found else f"there are none in {where}"
        raise ConfigError(f"LIKWID has no group `{name}` for this CPU ({architecture}); {hint}")
    return found[name.upper()]
