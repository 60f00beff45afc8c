"""The versions of DAOS's parts, and whether they go together."""

import re
from typing import Any

from racktel.health.results import CheckResult, HealthLevel, text

_BUILD_FIELDS = ("revision", "build_time", "build_host", "build_info", "lib_path")
_DAOS_PARTS = ("client", "libdaos", "agent", "server")
# libdaos gives the version of its API, not its release. By the first release to ship each:
_API_FROM = {(2, 7, 102): (2, 8), (2, 3, 101): (2, 7)}
_LAST_KNOWN_RELEASE = (2, 9, 100)


def release(component: dict[str, Any]) -> tuple[int, ...]:
    """Empty if it is not known."""
    found = re.search(r"(\d{1,4})\.(\d{1,4})(?:\.(\d{1,4}))?", text(component.get("version")))
    return tuple(int(part or 0) for part in found.groups()) if found else ()


def versions_finding(components: dict[str, dict[str, Any]]) -> CheckResult:
    known = {name: one for name, one in components.items() if text(one.get("version"))}
    seen = "; ".join(_described(name, one) for name, one in known.items())
    releases = {name: release(known.get(name, {})) for name in _DAOS_PARTS}
    releases = {name: one for name, one in releases.items() if one}
    api = releases.pop("libdaos", ())
    local = [one for name, one in releases.items() if name != "server"]
    other_library = bool(api and local) and not _ships(local[0], api[:2])
    if len(set(releases.values())) <= 1 and not other_library:
        return CheckResult("daos.versions", "", HealthLevel.OK, "Matching", seen, details=known)
    if other_library or len({one[:2] for one in local}) > 1:
        severity, cause = (
            HealthLevel.WARNING,
            "this node is half upgraded, or loads another libdaos",
        )
    elif len({one[:2] for one in releases.values()}) > 1:
        severity, cause = (
            HealthLevel.WARNING,
            "this node and the servers were not upgraded together",
        )
    else:
        severity, cause = HealthLevel.NOTE, "only the patch levels differ, as in a rolling update"
    command = "daos version; daos_agent version; daos server-version"
    return CheckResult("daos.versions", "", severity, "Mismatch", seen, (cause,), command, known)


def _ships(daos: tuple[int, ...], api: tuple[int, ...]) -> bool:
    known = next((one for first, one in _API_FROM.items() if daos >= first), daos[:2])
    return api >= known if daos > _LAST_KNOWN_RELEASE else api == known


def _described(name: str, component: dict[str, Any]) -> str:
    build = [text(component.get(field)) for field in _BUILD_FIELDS]
    details = ", ".join(filter(None, (*build, "modified" if component.get("dirty") else "")))
    return f"{name} {text(component['version'])}" + (f" ({details})" if details else "")
