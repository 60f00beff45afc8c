"""OpenTelemetry's severities by name, and syslog's."""

LEVELS = ("trace", "debug", "info", "warn", "error", "fatal")
# By severity number; 0 is unspecified.
NAMES = ("", *(level.upper() + step for level in LEVELS for step in ("", "2", "3", "4")))
NUMBERS = {text: n for n, name in enumerate(NAMES) if name for text in (name.lower(), str(n))}
ALIASES = {
    alias + step: NUMBERS[level + step]
    for alias, level in (("warning", "warn"), ("err", "error"))
    for step in ("", "2", "3", "4")
}
# By syslog's priority.
SYSLOG = (
    (21, "emerg"), (19, "alert"), (18, "crit"), (17, "err"), (13, "warning"), (10, "notice"),
    (9, "info"), (5, "debug"),
)  # fmt: skip
_BY_WORD = NUMBERS | ALIASES | {name: n for n, name in SYSLOG} | {"critical": 18}


def severity_named(word: str) -> int:
    """0 for a word that is none."""
    return _BY_WORD.get(word.strip().lower(), 0)
