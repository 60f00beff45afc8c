"""Regular expressions that meet senders' text.

They are RE2's, as the Collector's are: the same syntax, and linear time on any input.
"""

import re
from collections.abc import Callable
from functools import cache
from importlib import import_module
from typing import Any, TypeAlias

Pattern: TypeAlias = Any  # RE2's, with the methods of `re.Pattern`

_REFERENCE = re.compile(r"\$(?:\{(\w+)\}|(\w+)|\$)", re.ASCII)


@cache
def pattern(text: str) -> Pattern:
    """For patterns from the configuration only, as all are kept. Raises ValueError."""
    re2 = import_module("re2")
    options = re2.Options()
    options.log_errors = False
    try:
        return re2.compile(text, options)
    except re2.error as error:
        reason = error.args[0]
        reason = reason.decode(errors="replace") if isinstance(reason, bytes) else reason
        raise ValueError(f"`{text[:100]}` is not a regular expression: {reason}") from None


def filled_in(template: str, found: Any) -> str:
    """As in Go: `$1`, `$name` and `${name}` are groups, empty if unknown, and `$$` is `$`."""

    def group(reference: re.Match[str]) -> str:
        name = reference[1] or reference[2]
        if not name:
            return "$"
        number = int(name) if name.isdigit() else found.re.groupindex.get(name, found.re.groups + 1)
        return found[number] or "" if number <= found.re.groups else ""

    return _REFERENCE.sub(group, template) if "$" in template else template


def replaced(regex: Pattern, text: str, replacement: Callable[[Any], str]) -> str:
    """As in Go, an empty match right after another match does not count."""
    pieces: list[str] = []
    end, previous = 0, -1
    for found in regex.finditer(text):
        if found.end() != previous:
            pieces += text[end : found.start()], replacement(found)
            end = previous = found.end()
    return "".join(pieces) + text[end:]
