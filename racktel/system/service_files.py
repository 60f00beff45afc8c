"""The settings that the systemd unit runs with, for commands that must see the same."""

import os
import re
from dataclasses import dataclass, field
from pathlib import Path

from racktel.errors import ConfigError

MAX_FILE_BYTES = 2**20

# The grammar of systemd.exec(5), EnvironmentFile=. Quotes count only before any plain text.
_QUOTED = r"""'([^']*)'?|"((?:[^"\\]|\\.)*)"?"""
_ENTRY = re.compile(
    rf"""\s*(?:[#;][^\r\n]*|(?P<name>[^=\r\n]*)
    (?:=[ \t]*(?P<quoted>(?:(?:{_QUOTED})[ \t]*)*)(?P<plain>(?:[^\\\r\n]|\\.)*))?)""",
    re.VERBOSE | re.DOTALL | re.ASCII,
)


@dataclass
class ServiceFiles:
    folder: Path
    variables: dict[str, str] = field(default_factory=dict)
    ignored_lines: list[int] = field(default_factory=list)  # systemd passes over these
    unreadable: str = ""  # why `variables` is empty

    @property
    def environment(self) -> Path:
        return self.folder / "environment"

    @property
    def site(self) -> Path:
        return self.folder / "site.yaml"

    @property
    def tier(self) -> str:
        return self.variables.get("RACKTEL_TIER", "node")

    def adopt(self) -> list[str]:
        """Sets the variables that the caller has not set. Returns those that it set otherwise."""
        wanted = self.variables.items()
        return [name for name, value in wanted if os.environ.setdefault(name, value) != value]


def installed_service() -> ServiceFiles | None:
    """None where the unit's files are not installed, or RACKTEL_CONFIG_DIR is empty."""
    folder = os.environ.get("RACKTEL_CONFIG_DIR", "/etc/racktel")
    service = ServiceFiles(Path(folder))
    if not folder or not any(map(os.path.exists, (service.environment, service.site))):
        return None
    try:
        with service.environment.open("rb") as file:
            raw = file.read(MAX_FILE_BYTES + 1)
        if len(raw) > MAX_FILE_BYTES:
            raise ConfigError(f"{service.environment} is over {MAX_FILE_BYTES:,} bytes")
        # Not read as forgivingly as other files: systemd's reading is the one that runs.
        service.variables, service.ignored_lines = parse_environment(raw.decode())
    except FileNotFoundError:
        pass
    except OSError as error:
        service.unreadable = f"cannot read {service.environment}: {error.strerror}; try sudo"
    except UnicodeDecodeError:
        service.unreadable = f"{service.environment} is not UTF-8, which systemd needs"
    return service


def parse_environment(text: str) -> tuple[dict[str, str], list[int]]:
    """The variables, and the numbers of the lines that set none although they are no comment."""
    found, ignored, line, counted = {}, [], 1, 0
    for entry in _ENTRY.finditer(text):
        name = (entry["name"] or "").strip(" \t")
        if entry["plain"] is not None and re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII):
            found[name] = _value(entry["quoted"], entry["plain"]).replace("\0", "")
        elif name and not re.match("\ufeff([#;]|$)", name):
            line += text.count("\n", counted, counted := entry.start("name"))
            ignored.append(line)
    return found, ignored


def _value(quoted: str, plain: str) -> str:
    pieces = [
        single + re.sub(r'\\\n|\\([\\"`$])', r"\1", double)
        for single, double in re.findall(_QUOTED, quoted, re.DOTALL)
    ]
    trimmed = plain.rstrip(" \t")
    if (len(trimmed) - len(trimmed.rstrip("\\"))) % 2:  # the first space was escaped
        trimmed = plain[: len(trimmed) + 1]
    return "".join(pieces) + re.sub(r"\\[\r\n]|\\(.)", r"\1", trimmed)
