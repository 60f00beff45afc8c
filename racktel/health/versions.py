"""The versions of DAOS's parts, and whether they go together."""

import re
from typing import Any

from racktel.health.results import CheckResult, HealthLevel, text

_BUILD_FIELDS = ("revision", "build_time", "build_host", "build_info", "lib_path")
_DAOS_PARTS = ("client", "libdaos", "agent", "server")
# libdaos's API version, where it is not the release's own number.
_API_OF: dict[tuple[int, ...], tuple[int, ...]] = {(2, 6): (2, 7)}


def release(component: dict[str, Any]) -> tuple[int, ...]:
    """Empty if it is not known."""
    found = re.search(r"(\d{1,4})\.(\d{1,4})(?:\.(\d{1,4}))?", text(component.get("version")))
    return tuple(int(part or 0) for part in found.groups()) if found else ()


def versions_finding(components: dict[str, dict[str, Any]]) -> CheckResult:
    known = {name: one for name, one in components.items() if text(one.get("version"))}
    seen = "; ".join(_described(name, one) for name, one in known.items())
    releases = {name: release(known.get(name, {})) for name in _DAOS_PARTS}
    releases = {name: one for name, one in releases.items() if one}
    # libdaos gives the version of its API, which a patch release leaves as it is.
    client = releases.get("client", ())[:2]
    if releases.get("libdaos", ())[:2] in (client, _API_OF.get(client)):
        releases.pop("libdaos", None)
    if len(set(releases.values())) <= 1:
        return CheckResult("daos.versions", "", HealthLevel.OK, "Matching", seen, details=known)
    local = {one[:2] for name, one in releases.items() if name != "server"}
    if len(local) > 1:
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


def _described(name: str, component: dict[str, Any]) -> str:
    build = [text(component.get(field)) for field in _BUILD_FIELDS]
    details = ", ".join(filter(None, (*build, "modified" if component.get("dirty") else "")))
    return f"{name} {text(component['version'])}" + (f" ({details})" if details else "")
