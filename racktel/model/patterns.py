"""Regular expressions that meet senders' text.

They are RE2's, as the Collector's are: the same syntax, and linear time on any input.
"""

from functools import cache
from importlib import import_module
from typing import Any, TypeAlias

Pattern: TypeAlias = Any  # RE2's, with the methods of `re.Pattern`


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
