"""Reads Telegraf's TOML, and remembers which of its keys were used."""

import re
import tomllib
from collections.abc import Iterator
from typing import Any, NamedTuple

from racktel.errors import ConfigError

# Telegraf substitutes variables before it parses, so they may stand outside quotes.
_STRING_COMMENT_OR_VARIABLE = re.compile(
    r'"""(?:[^"\\]++|\\.|"(?!""))*+(?:"{3,5})?'
    r"|'''(?:[^']++|'(?!''))*+(?:'{3,5})?"
    r'|"(?:[^"\\\n]++|\\.)*+"?'
    r"|'[^'\n]*+'?|#[^\n]*+"
    r"|(\$\{[^}\n'$]*+\}|\$[A-Za-z_]\w*+)|(\xa0)",
    re.DOTALL,
)
# Inside a longer text, `$name` in small letters is far more often part of a password.
_DOLLAR = re.compile(
    r"\$\{(?P<braced>[A-Za-z_]\w*)(?::?-(?P<default>[^{}$]*)|:?\?[^{}$]*)?\}"
    r"|\$(?P<bare>[A-Z_][A-Z0-9_]*\b|(?<=\A\$)[A-Za-z_]\w*\Z)"
    r"|(?P<nested>\$(?=\{[A-Za-z_]\w*:?[-?+]))|\$\$?",
    re.ASCII,
)


class Unsupported(Exception):
    """A whole plugin cannot be carried over."""


class Converted(NamedTuple):
    kind: str
    settings: dict[str, Any]


def parse_toml(text: str, name: str, notes: list[str]) -> dict[str, Any]:
    """Variables become racktel's references. What is doubtful about them is added to `notes`."""
    plain = _STRING_COMMENT_OR_VARIABLE.sub(
        lambda found: f"'{found[1]}'" if found[1] else " " if found[2] else found[0], text
    )
    try:
        parsed: dict[str, Any] = _with_our_references(tomllib.loads(plain), "", notes)
    except ValueError as error:
        hint = "; remove the ``` lines around it" if text.lstrip().startswith("```") else ""
        raise ConfigError(f"{name} is not Telegraf's TOML: {error}{hint}") from None
    except RecursionError:
        raise ConfigError(f"{name} is nested too deeply") from None
    return parsed


def _with_our_references(value: Any, path: str, notes: list[str]) -> Any:
    if isinstance(value, dict):
        return {
            key: _with_our_references(item, f"{path}.{key}" if path else key, notes)
            for key, item in value.items()
        }
    if isinstance(value, list):
        return [_with_our_references(item, path, notes) for item in value]
    if not isinstance(value, str):
        return value
    dollars = list(_DOLLAR.finditer(value))
    if any(found[0] == "$$" for found in dollars):
        notes.append(f"{path}: `$$` is taken for one `$`, as by Telegraf from 1.27")
    if any(found["nested"] for found in dollars):
        notes.append(f"{path}: a variable of this form is kept as text; write ${{env:NAME:-text}}")
    return _DOLLAR.sub(_reference, value)


def _reference(found: re.Match[str]) -> str:
    if name := found["bare"]:  # Telegraf leaves $NAME as it is unless that variable is set
        return f"${{env:{name}:-${name}}}"
    if name := found["braced"]:
        default = found["default"]
        return f"${{env:{name}}}" if default is None else f"${{env:{name}:-{default}}}"
    return "$$"


class PluginTable:
    """One plugin's keys. Each is taken once; what is left over was not carried."""

    def __init__(self, name: str, keys: dict[str, Any]) -> None:
        self.name = name
        self.keys = dict(keys)
        self.notes: list[str] = []

    def take(self, key: str, default: Any = None) -> Any:
        return self.keys.pop(key, default)

    def renamed(self, *same: str, **ours: str) -> dict[str, Any]:
        """Those of the keys that are given: `same` as they are, the others as `ours=theirs`."""
        names = dict(zip(same, same, strict=True)) | ours
        found = {our: self.take(their) for our, their in names.items()}
        return {key: value for key, value in found.items() if value not in (None, "")}

    def texts(self, key: str) -> list[str]:
        given = self.take(key, [])
        return [str(item) for item in (given if isinstance(given, list) else [given])]

    def duration(self, key: str, ours: str = "") -> dict[str, str]:
        """Telegraf also takes a bare number of seconds."""
        given = str(self.take(key, ""))
        if re.fullmatch(r"0*\.?0*[a-z]*", given):
            return {}
        return {ours or key: f"{given}s" if re.fullmatch(r"[0-9.]+", given) else given}

    def agrees(self, **behaviour: Any) -> None:
        """Takes the keys whose values say what racktel does anyway."""
        for key, value in behaviour.items():
            if self.keys.get(key) == value:
                del self.keys[key]

    def client_tls(self) -> dict[str, Any]:
        tls = self.renamed(
            "insecure_skip_verify",
            ca_file="tls_ca",
            cert_file="tls_cert",
            key_file="tls_key",
            server_name_override="tls_server_name",
        )
        tls = {key: value for key, value in tls.items() if value}
        return {"tls": tls} if tls else {}

    def server_tls(self) -> dict[str, Any]:
        tls = self.renamed(cert_file="tls_cert", key_file="tls_key")
        authorities = self.texts("tls_allowed_cacerts")
        if len(authorities) > 1:
            self.note("only the first of `tls_allowed_cacerts` is used; join them in one file")
        if authorities:
            tls["client_ca_file"] = authorities[0]
        return {"tls": tls} if tls else {}

    def note(self, text: str) -> None:
        self.notes.append(text)

    def report(self) -> Iterator[str]:
        """It names keys, never values: those can be secrets."""
        yield from (f"{self.name}: {note}" for note in self.notes)
        if left := [key for key, value in self.keys.items() if value not in ("", [], {})]:
            yield f"{self.name}: not carried over: {', '.join(f'`{key}`' for key in left)}"
