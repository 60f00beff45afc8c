"""LIKWID's performance group files."""

import re
from dataclasses import dataclass, field
from pathlib import Path

from racktel.api import BadData, ConfigError
from racktel.config.bind import suggest
from racktel.system.textfile import read_text

from .formula import Formula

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
    left_out: list[str] = field(default_factory=list)  # why, for each such line


def read_group(path: str | Path) -> EventGroup:
    try:
        return parse_group(read_text(path, MAX_FILE_BYTES), str(path))
    except BadData as error:
        raise ConfigError(str(error)) from None


def parse_group(text: str, path: str) -> EventGroup:
    """A wrong line is left out. Raises ConfigError, naming one, if nothing usable remains."""
    group, section = EventGroup(Path(path).stem), ""
    formulas, doubtful = [], set()
    for number, line in enumerate(text.split("\n"), 1):
        words, where = line.split(), f"{path}:{number}"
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
            formulas.append((number, " ".join(words[:-1]), words[-1]))
        elif len(words) != 2 or not (COUNTER.fullmatch(words[0]) and EVENT.fullmatch(words[1])):
            group.left_out.append(f"{where}: expected a counter and an event, or METRICS")
        elif group.events.setdefault(words[0], words[1]) != words[1]:
            group.left_out.append(f"{where}: the counter {words[0]} already has an event")
            doubtful.add(words[0])
    if max(len(group.events), len(group.left_out)) > MAX_EVENTS or len(formulas) > MAX_METRICS:
        raise ConfigError(f"{path}: more than {MAX_EVENTS:,} events or {MAX_METRICS:,} metrics")
    group.events = {name: event for name, event in group.events.items() if name not in doubtful}
    known = {*counter_names(list(group.events)), *CONSTANTS}
    for number, title, formula in formulas:
        try:
            compiled = _compile(title, formula, known)
        except ValueError as error:
            group.left_out.append(f"{path}:{number}: `{(title or formula)[:80]}`: {error}")
            continue
        # A few of LIKWID's own groups use a title twice.
        group.metrics[f"{title} (line {number})" if title in group.metrics else title] = compiled
    if group.left_out and not (group.events and group.metrics):
        raise ConfigError(group.left_out[0])
    if not group.events:
        raise ConfigError(f"{path}: this is no performance group: it has no EVENTSET with events")
    return group


def _compile(title: str, formula: str, known: set[str]) -> Formula:
    """LIKWID takes a line's last word for its formula, so a blank in one cuts it in two."""
    if not title:
        raise ValueError("expected a metric's name, then its formula")
    last = title.split()[-1]
    is_cut = last[-1] in "+-*/(,?"
    names_counter = not known.isdisjoint(re.findall(r"\w+", last))
    if is_cut or (formula[0] in "+-*/" and (names_counter or re.fullmatch(r"[0-9.E+-]+", last))):
        raise ValueError("write the formula without blanks")
    return Formula(formula, known)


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
