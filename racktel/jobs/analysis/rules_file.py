"""Reads the site's rules, and names every mistake in them."""

import re
from collections.abc import Mapping
from dataclasses import replace

from racktel.config.bind import bind, field_types, known_keys, mapping, sequence, suggest
from racktel.config.document import Node, literal, parse_document
from racktel.config.mistakes import Mistakes
from racktel.config.settings import Settings
from racktel.errors import BadData, ConfigError
from racktel.jobs.advice.settings import AdviceSettings
from racktel.jobs.analysis.applications import Applications, ApplicationSettings
from racktel.jobs.analysis.conditions import FigureCondition, parse_conditions
from racktel.jobs.analysis.findings.evidence import ActivitySettings
from racktel.jobs.analysis.findings.rule import Rules, installed_rules
from racktel.jobs.analysis.site import FindingSettings, SiteRules
from racktel.jobs.intervals import IntervalSettings
from racktel.jobs.nodes.model import NodeSettings
from racktel.system.textfile import read_text

RULES_VARIABLE = "RACKTEL_JOB_RULES"
SECTIONS = ("findings", "activity", "applications", "launchers", "advice", "nodes", "intervals")
MAX_FILE_BYTES = 2**18
MAX_OWN_FINDINGS = 200
MAX_PATTERNS = 5000

_CODE = re.compile(r"[a-z][a-z0-9_]{0,39}")
_LONGEST_NAME = 64
_FINDING_KEYS = [name.removesuffix("_") for name in field_types(FindingSettings)]
# These findings have no thresholds but those of `activity`, which other rules go by too.
_OF_ACTIVITY = {
    "idle_nodes": ("idle_cores", "idle_share", "busy_io", "busy_metadata"),
    "idle_gpus": ("idle_gpu",),
}
_ACTIVITY = ""  # in place of a rule's name


def read_rules(path: str) -> Rules:
    """Raises ConfigError, with a line for each mistake."""
    try:
        return parse_rules(read_text(path, MAX_FILE_BYTES), path)
    except BadData as error:
        raise ConfigError(str(error)) from None


def parse_rules(text: str, name: str) -> Rules:
    """`${...}` stays text, or the same rules would differ from one process to the next."""
    reader = _Reader()
    sections = known_keys(literal(parse_document(text, name)), "", SECTIONS, reader.mistakes)
    for section, node in sections.items():
        with reader.mistakes.noting():
            reader.sections[section](node)
    rules = reader.rules()
    rules.text = text
    return rules


class _Reader:
    def __init__(self) -> None:
        self.mistakes = Mistakes()
        self.sections = {
            "findings": self._read_findings,
            "activity": self._read_activity,
            "applications": self._read_applications,
            "launchers": self._read_launchers,
            "advice": self._read_advice,
            "nodes": self._read_nodes,
            "intervals": self._read_intervals,
        }
        kinds = installed_rules()
        self._rule_of = {code: n for n, kind in kinds.items() for code in kind.codes or [n]}
        self._classes: dict[str, type[Settings]] = {_ACTIVITY: ActivitySettings}
        self._classes |= {name: kind.settings_class for name, kind in kinds.items()}
        self._thresholds: dict[str, dict[str, Node]] = {}  # by rule; two codes may share one
        self._findings: dict[str, FindingSettings] = {}
        self._conditions: dict[str, list[FigureCondition]] = {}
        self._applications: dict[str, ApplicationSettings] = {}
        self._launchers: list[str] = []
        self._advice = AdviceSettings()
        self._nodes = NodeSettings()
        self._intervals = IntervalSettings()

    def rules(self) -> Rules:
        settings: dict[str, Settings] = {}
        for rule, given in self._thresholds.items():
            with self.mistakes.noting():
                node = Node(given, next(iter(given.values())).where)
                settings[rule] = bind(node, self._classes[rule], "thresholds")
        self.mistakes.raise_any()
        activity = settings.pop(_ACTIVITY, None)
        applications = Applications(self._applications, self._launchers)
        site = SiteRules(
            self._findings,
            self._conditions,
            applications,
            self._advice,
            self._nodes,
            self._intervals,
        )
        return Rules(settings, activity if isinstance(activity, ActivitySettings) else None, site)

    def _read_findings(self, node: Node) -> None:
        for code, child in mapping(node, "findings").items():
            with self.mistakes.noting():
                self._read_finding(code, child, f"findings.{code[:60]}")
        if len(self._conditions) > MAX_OWN_FINDINGS:
            raise node.error("findings", f"a site can add at most {MAX_OWN_FINDINGS} findings")

    def _read_finding(self, code: str, node: Node, path: str) -> None:
        rule = self._rule_of.get(code)
        if isinstance(node.content, str):  # as in `low_cpu: off`
            node = replace(node, content={"enabled": node})
        written = mapping(node, path)
        if rule is None and "when" not in written:
            hint = suggest(code, self._rule_of)
            raise node.error(path, f"there is no such finding, and a new one needs `when`; {hint}")
        if rule is not None and "when" in written:
            raise written["when"].error(path, "`when` is for a new finding; give it another code")
        allowed = [*_FINDING_KEYS, "when" if rule is None else "thresholds"]
        given = known_keys(node, path, allowed, self.mistakes)
        when, thresholds = given.pop("when", None), given.pop("thresholds", None)
        with self.mistakes.noting():
            self._findings[code] = bind(replace(node, content=given), FindingSettings, path)
        if when:
            if not _CODE.fullmatch(code):
                raise node.error(path, "a code has up to 40 small letters, digits and _")
            self._conditions[code] = self._read_conditions(when, f"{path}.when")
        elif thresholds and rule:
            shared = dict.fromkeys(_OF_ACTIVITY.get(code, ()), _ACTIVITY)
            homes = shared | dict.fromkeys(field_types(self._classes[rule]), rule)
            self._read_thresholds(thresholds, f"{path}.thresholds", homes)

    def _read_conditions(self, node: Node, path: str) -> list[FigureCondition]:
        conditions = []
        if not (items := sequence(node, path)):
            raise node.error(path, "expected a condition such as `nodes >= 4`, or a list of them")
        for item in items:
            try:
                conditions += parse_conditions(bind(item, str, path))
            except ValueError as error:
                self.mistakes.add(item.error(path, str(error)))
        return conditions

    def _read_activity(self, node: Node) -> None:
        homes = dict.fromkeys(field_types(ActivitySettings), _ACTIVITY)
        self._read_thresholds(node, "activity", homes)

    def _read_thresholds(self, node: Node, path: str, homes: Mapping[str, str]) -> None:
        """`homes` names the rule that each key belongs to."""
        for key, child in known_keys(node, path, homes, self.mistakes).items():
            with self.mistakes.noting():
                place, kind = f"{path}.{key}", field_types(self._classes[homes[key]])[key]
                value = bind(child, kind, place)
                if isinstance(value, int | float) and value < 0:
                    raise child.error(place, "it cannot be negative")
                if isinstance(value, float) and "share" in key and value > 1:
                    raise child.error(place, "a share is from 0 to 1, such as 0.25 for 25%")
                first = self._thresholds.setdefault(homes[key], {}).setdefault(key, child)
                if bind(first, kind, place) != value:
                    raise child.error(place, f"this one threshold is also set at {first.where}")

    def _read_applications(self, node: Node) -> None:
        for name, child in mapping(node, "applications").items():
            with self.mistakes.noting():
                path = f"applications.{name[:_LONGEST_NAME]}"
                if not (0 < len(name) <= _LONGEST_NAME and name.isprintable()):
                    raise child.error(path, f"a name has 1 to {_LONGEST_NAME} printable characters")
                own = self._applications[name] = bind(child, ApplicationSettings, path)
                if any("/" in pattern for pattern in own.executables):
                    raise child.error(path, "name an executable without its folder")
        every = self._applications.values()
        _limit_patterns(node, sum(len(one.executables) + len(one.job_names) for one in every))

    def _read_launchers(self, node: Node) -> None:
        self._launchers = bind(node, list[str], "launchers")
        _limit_patterns(node, len(self._launchers))

    def _read_advice(self, node: Node) -> None:
        self._advice = bind(node, AdviceSettings, "advice")

    def _read_nodes(self, node: Node) -> None:
        self._nodes = bind(node, NodeSettings, "nodes")

    def _read_intervals(self, node: Node) -> None:
        self._intervals = bind(node, IntervalSettings, "intervals")


def _limit_patterns(node: Node, count: int) -> None:
    if count > MAX_PATTERNS:
        raise node.error("", f"there are {count:,} patterns, and the limit is {MAX_PATTERNS:,}")
