"""The state of a pool, and of a container, from DAOS's answer about it."""

import shlex
from dataclasses import replace
from typing import Any

from racktel.health.commands import NOT_RUN, Answer
from racktel.health.diagnosis import LOST_REDUNDANCY, NO_PERM, NONEXIST, diagnose
from racktel.health.results import (
    CheckResult,
    HealthLevel,
    listing,
    mapping,
    mappings,
    number,
    text,
)

_FULL_PERCENT = 1
_NOT_READY = {
    "creating": "it is still being created, or its creation was interrupted",
    "destroying": "it is being destroyed",
    "unknown": "its pool service does not answer",
}


def pool_finding(name: str, answer: Answer, low_percent: float) -> CheckResult:
    quoted = shlex.quote(name)
    if answer.status:
        return _failed("daos.pool", name, answer, f"dmg pool get-acl {quoted}", "Unreachable")
    pool = mapping(answer.response)
    state, rebuild = text(pool.get("state")).lower(), mapping(pool.get("rebuild"))
    if state in _NOT_READY or not pool:
        is_unknown = state in ("unknown", "")
        severity = HealthLevel.CRITICAL if is_unknown else HealthLevel.WARNING
        seen, cause = f"its state is {state or 'missing'}", _NOT_READY[state or "unknown"]
        command = "dmg pool list --verbose"
        return CheckResult(
            "daos.pool", name, severity, "Unreachable", seen, (cause,), command, pool
        )
    faults = [
        fault
        for fault in (
            _rebuild(rebuild, quoted),
            _exclusions(pool),
            _space(pool, low_percent, quoted),
        )
        if fault
    ]
    space = [f"{tier} {percent:.0f}% free" for tier, percent, _ in _tiers(pool)]
    if not faults:
        active, total = number(pool.get("active_targets")), number(pool.get("total_targets"))
        seen = ", ".join((f"{active}/{total} targets up", *space))
        return CheckResult("daos.pool", name, HealthLevel.OK, "Healthy", seen, details=pool)
    worst = max(faults, key=lambda fault: fault.severity)
    return replace(
        worst,
        subject=name,
        seen="; ".join(fault.seen for fault in faults),
        causes=tuple(cause for fault in faults for cause in fault.causes),
        details=pool,
    )


def container_finding(pool: str, container: str, health: str | Answer) -> CheckResult:
    """`health` is the word that a listing gave, or the answer of `get-prop`."""
    name, both = f"{pool}/{container}", shlex.join((pool, container))
    if isinstance(health, Answer) and health.status == LOST_REDUNDANCY:
        health = "UNCLEAN"
    elif isinstance(health, Answer) and health.status:
        return _failed(
            "daos.container", name, health, f"daos container get-acl {both}", "Unhealthy"
        )
    elif isinstance(health, Answer):
        values = (
            one.get("value") for one in mappings(health.response) if one.get("name") == "status"
        )
        health = text(next(values, ""))
    if health.upper() == "HEALTHY":
        return CheckResult(
            "daos.container", name, HealthLevel.OK, "Healthy", "its status is HEALTHY"
        )
    lost = "more engines failed at once than its redundancy factor allows, so data may be lost"
    cause = lost if health.upper() == "UNCLEAN" else "DAOS gave no status that racktel knows"
    seen, command = f"its status is {health or 'missing'}", f"daos pool query {shlex.quote(pool)}"
    return CheckResult(
        "daos.container", name, HealthLevel.CRITICAL, "Unhealthy", seen, (cause,), command
    )


def _failed(check: str, name: str, answer: Answer, acl_command: str, state: str) -> CheckResult:
    fault = replace(diagnose(answer), check=check, subject=name)
    if answer.status == NO_PERM:
        return replace(
            fault,
            severity=HealthLevel.WARNING,
            state="No Permission",
            seen=f"this user may not open it ({answer.error})",
            causes=("its access control list does not admit this user or group",),
            next=acl_command,
        )
    return fault if answer.status in (NONEXIST, NOT_RUN) else replace(fault, state=state)


def _fault(severity: HealthLevel, state: str, seen: str, cause: str, command: str) -> CheckResult:
    return CheckResult("daos.pool", "", severity, state, seen, (cause,), command)


def _rebuild(rebuild: dict[str, Any], pool: str) -> CheckResult | None:
    state = (text(rebuild.get("derived_state")) or text(rebuild.get("state"))).lower()
    status, query = number(rebuild.get("status")), f"daos pool query {pool}"
    if state in ("stopping", "stopped"):
        cause = "an administrator stopped it, so redundancy is not being restored"
        command = f"dmg pool rebuild start {pool}"
        return _fault(HealthLevel.WARNING, "Degraded", f"its rebuild is {state}", cause, command)
    if status or state in ("failing", "failed"):
        cause = "space ran out, or another engine failed, during the rebuild"
        seen = f"its rebuild failed with status {status}"
        return _fault(HealthLevel.CRITICAL, "Degraded", seen, cause, "dmg system query --verbose")
    if state == "busy":
        seen = f"rebuilding, {number(rebuild.get('objects')):,} objects so far"
        cause = "targets were excluded, drained or added; I/O is slower until it is done"
        return _fault(HealthLevel.WARNING, "Rebuilding", seen, cause, query)
    return None


def _exclusions(pool: dict[str, Any]) -> CheckResult | None:
    seen = []
    if disabled := number(pool.get("disabled_targets")):
        seen.append(f"{disabled} of {number(pool.get('total_targets'))} targets are excluded")
    for kind in "disabled", "dead":
        if (ranks := pool.get(f"{kind}_ranks")) and isinstance(ranks, list):
            seen.append(f"{kind} ranks: {listing(list(map(str, ranks)))}")
    is_marked = text(pool.get("state")).lower() in ("degraded", "targetsexcluded")
    if not seen and (is_marked or mapping(pool.get("rebuild")).get("degraded") is True):
        seen.append("DAOS marks it as degraded")
    if not seen:
        return None
    cause = "an engine or drive failed, and has not been reintegrated"
    return _fault(
        HealthLevel.WARNING, "Degraded", ", ".join(seen), cause, "dmg system query --verbose"
    )


def _space(pool: dict[str, Any], low_percent: float, name: str) -> CheckResult | None:
    low = [tier for tier in _tiers(pool) if tier[2] < low_percent]
    if not low:
        return None
    seen = ", ".join(
        f"{tier} has {free:.1f}% free"
        + (f", its fullest target {least:.1f}%" if free - least >= 0.1 else "")
        for tier, free, least in low
    )
    is_full = any(least < _FULL_PERCENT for _, _, least in low)
    cause = "data or snapshots fill it; writes fail as soon as any one target is full"
    severity = HealthLevel.CRITICAL if is_full else HealthLevel.WARNING
    return _fault(severity, "Low Space", seen, cause, f"daos container list {name}")


def _tiers(pool: dict[str, Any]) -> list[tuple[str, float, float]]:
    """Each tier's percentage free: in all, and on its fullest target."""
    tiers = []
    for tier in mappings(pool.get("tier_stats")) or mappings(pool.get("usage")):
        if (total := number(tier.get("total", tier.get("size")))) > 0:
            free = 100 * number(tier.get("free")) / total
            mean = number(tier.get("mean"))
            least = free * number(tier.get("min", mean)) / mean if mean > 0 else free
            name = text(tier.get("media_type", tier.get("tier_name"))).upper() or "a tier"
            tiers.append((name, free, min(free, least)))
    return tiers
