"""Whether DAOS clients on this node keep metrics where racktel can read them."""

import os
import shlex
from collections.abc import Iterator, Mapping
from typing import Any

from racktel.config.bind import bind
from racktel.config.document import parse_document
from racktel.config.settings import parse_duration
from racktel.errors import RacktelError
from racktel.health.results import CheckResult, HealthLevel, mapping
from racktel.shm import sysv
from racktel.shm.format import (
    AGENT_KEY,
    CLIENT_SIZES,
    MAX_PID,
    NEEDS_HOST_IPC,
    NEEDS_PRIVILEGE,
    agent_socket,
)
from racktel.system.textfile import read_text

_CHECK = "daos.telemetry"
_PREFIX = "D_CLIENT_METRICS_"
_PROCESS_PATTERNS = "telemetry_enabled_procs", "telemetry_disabled_procs"
_RESTART = "sudo systemctl restart daos_agent"
_SWITCH_ON = "set telemetry_port, telemetry_enabled: true and telemetry_retain: 1m"


def check_telemetry(path: str, release: tuple[int, ...]) -> Iterator[CheckResult]:
    """`release` is the client's, or empty. The environment checked is the caller's."""
    listed = sysv.parse_listing(sysv.read_listing())
    has_root = any(one.key == AGENT_KEY for one in listed)
    clients = [one for one in listed if 0 < one.key <= MAX_PID and one.size in CLIENT_SIZES]
    edit, agent = f"sudoedit {shlex.quote(path)} && {_RESTART}", None
    try:
        agent = _read_agent_config(path) if os.path.exists(path) else None
    except RacktelError as error:
        cause = "this user may not read it, or it is not YAML"
        yield CheckResult(_CHECK, path, HealthLevel.NOTE, "Not Checked", str(error), (cause,), edit)
    faults = [*_agent_faults(agent or {}, release, edit)]
    faults += _environment_faults(os.environ, agent, has_root, release)
    expects_root = agent and _is_on(agent.get("telemetry_port")) and os.path.exists(agent_socket())
    if expects_root and not has_root:
        seen = "the agent has a telemetry_port, but its shared memory is not to be seen"
        if sysv.in_host_namespace():
            cause = "the agent was not restarted since, or has an IPC namespace of its own"
            faults.append(_unreadable("agent", seen, cause, _RESTART))
        else:
            cause = f"this process has an IPC namespace of its own; {NEEDS_HOST_IPC}"
            faults.append(_unreadable("namespace", seen, cause, "lsns --type ipc"))
    yield from faults
    if denied := sum(not _may_read(one) for one in clients):
        seen = f"this user may not read {denied} of {len(clients)} clients' metrics"
        causes = (f"they belong to others; to read all, {NEEDS_PRIVILEGE}",)
        command = "sudo racktel daos metrics"
        yield CheckResult(_CHECK, "", HealthLevel.NOTE, "No Permission", seen, causes, command)
    elif faults:
        return
    elif clients or _is_on((agent or {}).get("telemetry_enabled")) or _switches(os.environ):
        yield CheckResult(
            _CHECK, "", HealthLevel.OK, "On", f"{len(clients)} clients have metrics here"
        )
    else:
        seen = "client telemetry is switched off" if agent is not None else "no client has metrics"
        yield CheckResult(
            _CHECK, "", HealthLevel.NOTE, "Off", seen, (f"in {path}, {_SWITCH_ON}",), edit
        )


def _read_agent_config(path: str) -> dict[str, Any]:
    # `$` means nothing to DAOS, so it must not be expanded.
    document = parse_document(read_text(path, 2**20).replace("$", "$$"), path)
    return mapping(bind(document, dict[str, Any], ""))


def _agent_faults(
    agent: dict[str, Any], release: tuple[int, ...], edit: str
) -> Iterator[CheckResult]:
    enabled, port = _is_on(agent.get("telemetry_enabled")), _is_on(agent.get("telemetry_port"))
    retains, is_old = _retains(agent), bool(release) and release < (2, 7)
    patterns = [key for key in _PROCESS_PATTERNS if agent.get(key)]
    if (enabled or retains) and not port:
        seen = "telemetry is configured without telemetry_port"
        yield _unreadable("agent", seen, "the agent needs the port to keep any metrics", edit)
    elif enabled and is_old and not retains:
        seen = "telemetry_enabled is set without telemetry_retain"
        cause = "2.6 clients then do not register, and their metrics vanish at exit; set it to 1m"
        yield _unreadable("agent", seen, cause, edit)
    elif retains and not enabled and release >= (2, 7):
        seen = "telemetry_retain is set without telemetry_enabled"
        yield _unreadable("agent", seen, "2.8 needs telemetry_enabled: true with it", edit)
    elif patterns and (is_old or not enabled):
        seen = f"{patterns[0]} is set " + ("on 2.6" if is_old else "without telemetry_enabled")
        cause = "it needs 2.8 and telemetry_enabled: true; the agent refuses to start otherwise"
        yield _unreadable("agent", seen, cause, edit)
    elif len(patterns) > 1:
        seen = "both telemetry_enabled_procs and telemetry_disabled_procs are set"
        yield _unreadable("agent", seen, "the agent accepts only one of them", edit)


def _environment_faults(
    environment: Mapping[str, str],
    agent: dict[str, Any] | None,
    has_root: bool,
    release: tuple[int, ...],
) -> Iterator[CheckResult]:
    on, is_new = _switches(environment), release >= (2, 7)
    agent_is_on = _is_on((agent or {}).get("telemetry_enabled"))
    registers = "REGISTER" in on if is_new else bool(release) and {"ENABLE", "RETAIN"} <= on
    if is_new and "DUMP_DIR" in on:
        seen = f"{_PREFIX}DUMP_DIR is set, so 2.8 clients keep nothing in shared memory"
        causes = ("metrics come only at exit, and only if the folder is in `dump_folders`",)
        command = f'racktel daos metrics --dump "${_PREFIX}DUMP_DIR"'
        yield CheckResult(
            _CHECK, "environment", HealthLevel.NOTE, "Dumps Only", seen, causes, command
        )
    elif is_new and on == {"ENABLE"} and not agent_is_on:
        seen = f"only {_PREFIX}ENABLE is set"
        cause = "2.8 clients then keep their metrics in private memory"
        yield _unreadable("environment", seen, cause, f"export {_PREFIX}RETAIN=1")
    elif registers and agent is not None and not has_root and not agent.get("telemetry_port"):
        seen = "clients are told to register with an agent that has no telemetry_port"
        cause = f"their telemetry then fails to start; in daos_agent.yml, {_SWITCH_ON}"
        yield _unreadable("environment", seen, cause, f"env | grep {_PREFIX}")


def _unreadable(subject: str, seen: str, cause: str, command: str) -> CheckResult:
    return CheckResult(_CHECK, subject, HealthLevel.WARNING, "Unreadable", seen, (cause,), command)


def _switches(environment: Mapping[str, str]) -> set[str]:
    names = "ENABLE", "RETAIN", "REGISTER", "DUMP_DIR"
    return {name for name in names if _is_on(environment.get(_PREFIX + name))}


def _is_on(value: object) -> bool:
    return str(value or "").strip().lower() not in ("", "0", "false", "no", "off")


def _retains(agent: dict[str, Any]) -> bool:
    try:
        return parse_duration(str(agent.get("telemetry_retain") or 0)) > 0
    except ValueError:
        return _is_on(agent["telemetry_retain"])


def _may_read(listed: sysv.Listed) -> bool:
    try:
        sysv.attach(listed.shmid, listed.size)
    except OSError as error:
        return not isinstance(error, PermissionError)
    return True
