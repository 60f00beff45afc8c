"""Finds the script or module in an interpreter's command line, and never anything else of it.

Only options that are known here are passed over. After any other, the next word could be code or
a value, so the search ends with no name.
"""

import os
import re
from collections.abc import Sequence
from typing import NamedTuple

from racktel.jobs.programs import is_script

COMM_LENGTH = 15  # the kernel cuts a process's name to this


class _Options(NamedTuple):
    """Patterns for the options that may stand before a script."""

    whole: str  # a flag, or one with its value attached
    before_a_value: str = "(?!)"


_OPTIONS = {
    "python": _Options(r"-[bBdEiIOPqRsSuvx]*([WX].+|[bBdEiIOPqRsSuvx])", "-[WX]"),
    "perl": _Options(r"-[tTwWX]+|-[IM].+", "-I"),
    "ruby": _Options(r"-w|-W\d?|-[Ir].+|--y?jit", "-[Ir]"),
    "julia": _Options(
        r"-[CJOgpt].+|-q|--(?!ev|pr[i=])[\w-]{3,}=.*|--project", "-[Jpt]|--threads|--procs"
    ),
    "node": _Options(r"--(?!eval|print)[\w-]+=.*", "-r|--require"),
    "r": _Options(r"--no-[\w-]+|--(slave|vanilla|quiet|save|restore)|--[\w-]+=.*"),
    "java": _Options(r"-[DX].+|-[ed]s?a|-server|--?[\w-]+[:=].*"),
}
_PYTHON_MODULE = re.compile(r"-[bBdEiIOPqRsSuvx]*m(.*)", re.DOTALL)
_PACKAGE = re.compile(r"([A-Za-z_]\w*)(\.\w+)*", re.ASCII)
_FILE_NAME = re.compile(r"[\w.+@-]+")


def script_of(language: str, arguments: Sequence[str], comm: str) -> str:
    """A file's name without its folder, or a module's top package; empty if that is not plain."""
    options, words = _OPTIONS[language], iter(arguments)
    for word in words:
        if language == "python" and (module := _PYTHON_MODULE.fullmatch(word)):
            package = _PACKAGE.fullmatch(module[1] or next(words, ""))
            return package[1] if package else ""
        if (language, word) in (("java", "-jar"), ("r", "-f")):
            return _file_name(next(words, ""))
        if language == "r" and word.startswith("--file="):
            return _file_name(word.removeprefix("--file="))
        if re.fullmatch(options.before_a_value, word):
            next(words, "")
        elif not re.fullmatch(options.whole, word):
            name = "" if word.startswith("-") or language == "java" else _file_name(word)
            # A script that was started by its #! line has given the process its name.
            return name if is_script(name, language) or name[:COMM_LENGTH] == comm else ""
    return ""


def _file_name(path: str) -> str:
    name = os.path.basename(path)
    return name if _FILE_NAME.fullmatch(name) else ""
