"""Names a job's application, from the executables that its nodes saw or else from its name."""

import fnmatch
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache

from racktel.config.settings import Settings, setting
from racktel.jobs.analysis.common_applications import COMMON
from racktel.jobs.programs import is_launcher, is_script, language_of

_KEPT_EXECUTABLES = 5
_LONGEST_NAME = 64
_VAGUE = frozenset({"a.out", "main", "run", "app", "test", "exe", "program"})
_WORD = re.compile(r"[a-z0-9]+")


class ApplicationSettings(Settings):
    executables: list[str] = setting("Patterns as in the shell, in any letter case.", default=[])
    job_names: list[str] = setting("Likewise, for a job's name or a word of it.", default=[])


class _Patterns:
    """Patterns under names, as one expression. The first that fits wins."""

    def __init__(self, table: Mapping[str, Iterable[str]]) -> None:
        rows = {name: [fnmatch.translate(p.lower()) for p in own] for name, own in table.items()}
        self._names = {f"n{place}": name for place, name in enumerate(rows) if rows[name]}
        groups = (f"(?P<{group}>{'|'.join(rows[name])})" for group, name in self._names.items())
        self._expression = re.compile("|".join(groups) or "(?!)")

    def find(self, *texts: str) -> str:
        for text in texts:
            if found := self._expression.match(text.lower()):
                return self._names[found.lastgroup or ""]
        return ""


class Applications:
    """The site's own come first, and replace a common one of the same name."""

    def __init__(
        self, own: Mapping[str, ApplicationSettings] = {}, launchers: Sequence[str] = ()
    ) -> None:
        replaced = {name.lower() for name in own}
        self.table = {name: (one.executables, one.job_names) for name, one in own.items()}
        self.table |= {name: row for name, row in COMMON.items() if name.lower() not in replaced}
        self._executables = _Patterns({name: row[0] for name, row in self.table.items()})
        self._own_names = _Patterns({name: one.job_names for name, one in own.items()})
        self._words = _Patterns({name: row[1] for name, row in self.table.items()})
        self._launchers = _Patterns({"launcher": launchers})
        self._by_job_name = lru_cache(4096)(self._look_up_job_name)

    def name(self, executables: Sequence[str], job_name: str) -> str:
        """`executables` has the busiest first. One that the table lacks goes by its own name."""
        seen = [e for e in executables if not (is_launcher(e) or self._launchers.find(e))]
        if not seen:
            return self._by_job_name(job_name)
        if known := self._executables.find(busiest := seen[0]):
            return known
        language = language_of(busiest)
        if language or is_script(busiest) or busiest in _VAGUE:
            return self._by_job_name(job_name) or language.title() or busiest
        return busiest

    def _look_up_job_name(self, name: str) -> str:
        words = _WORD.findall(name.lower())
        return (
            self._own_names.find(name, *words)
            or self._executables.find(name)
            or self._words.find(name, *words)
        )


def busiest_first(cpu_seconds: Counter[str]) -> tuple[str, ...]:
    ranked = sorted(filter(None, cpu_seconds), key=lambda name: (-cpu_seconds[name], name))
    return tuple(name[:_LONGEST_NAME] for name in ranked[:_KEPT_EXECUTABLES])
