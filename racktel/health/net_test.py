"""Sends each server messages that touch no storage, and names the slow ones."""

import re
import shutil
import statistics
from dataclasses import replace
from typing import NamedTuple

from racktel.health.commands import UNREADABLE, Answer, Commands
from racktel.health.daos import DaosCheck
from racktel.health.diagnosis import diagnose
from racktel.health.results import CheckResult, HealthLevel, Report, mapping, mappings, number, text
from racktel.health.settings import NetTest

_CHECK = "daos.network"
_IN_FLIGHT = "16"
_OUTLIER = 2.0  # times worse than the median of the other servers
_SILENT_IN_A_ROW = 5


class NetTestResult(NamedTuple):
    bytes_per_second: float  # both directions together
    rpcs_per_second: float
    latency_seconds: float  # the mean
    failures: int


async def net_test(daos: DaosCheck, test: NetTest, seconds_each: float, report: Report) -> None:
    """One server at a time, or they would share this node's link and measure that."""
    uris, is_old = daos.ranks(), daos.client_release < (2, 7)
    ranks, program = test.ranks or sorted(uris), "self_test" if is_old else "daos"
    if not ranks or not shutil.which(program):
        seen = f"there is no `{program}` on the PATH" if ranks else "no server is known"
        causes = "DAOS or its test tools are not installed", "the agent does not answer"
        command = "racktel health --net-test --ranks 0-3"
        report(CheckResult(_CHECK, "", HealthLevel.WARNING, "Not Checked", seen, causes, command))
        return
    system = text(daos.system.get("system_name")) or "daos_server"
    results: dict[int, tuple[NetTestResult, str]] = {}
    silent = 0
    for rank in ranks:
        answer, result = await _measure(Commands(seconds_each), test, rank, system, is_old)
        if result:
            results[rank] = result, answer.command
            continue
        if not answer.status:
            answer = answer._replace(status=UNREADABLE, error="its output holds no result")
        report(replace(diagnose(answer), check=_CHECK, subject=f"rank {rank}", state="Unreachable"))
        silent += 1
        if silent >= _SILENT_IN_A_ROW and not results and rank != ranks[-1]:
            seen = (
                f"the first {silent} servers failed, so the other {len(ranks) - silent} were left"
            )
            cause, command = "this node's own link is down", "daos_agent net-scan"
            report(
                CheckResult(_CHECK, "", HealthLevel.WARNING, "Not Checked", seen, (cause,), command)
            )
            break
    for rank, (result, command) in results.items():
        others = [other for one, (other, _) in results.items() if one != rank]
        report(_judged(rank, uris.get(rank, ""), result, others, test, command))


async def _measure(
    commands: Commands, test: NetTest, rank: int, system: str, is_old: bool
) -> tuple[Answer, NetTestResult | None]:
    size, count = str(test.size), str(test.repetitions)
    if is_old:
        answer = await commands.run(
            *("self_test", "--use-daos-agent-env", "--group-name", system),
            *("--endpoint", f"{rank}:0", "--message-sizes", size),
            *("--repetitions-per-size", count, "--max-inflight-rpcs", _IN_FLIGHT),
        )
        return answer, None if answer.status else _from_text(answer.stdout, test.repetitions)
    answer = await commands.json(
        *("daos", "health", "net-test", "--ranks", str(rank), "--tags", "0", "--size", size),
        *("--rep-count", count, "--max-inflight", _IN_FLIGHT),
    )
    return answer, None if answer.status else _from_json(answer.response, rank)


def _from_json(response: object, rank: int) -> NetTestResult | None:
    for result in mappings(mapping(response).get("results")):
        own = mapping(result.get("target_latencies")).get(f"{rank}:0")
        latency = mapping(own or result.get("master_latency"))
        return NetTestResult(
            number(result.get("rpc_bytes_per_second")),
            number(result.get("rpc_count_per_second")),
            number(latency.get("avg")) / 1e9,
            int(number(latency.get("fail_count"))),
        )
    return None


def _from_text(output: str, repetitions: int) -> NetTestResult | None:
    def figure(label: str) -> float | None:
        found = re.search(re.escape(label) + r" *: *([0-9]{1,15}(\.[0-9]{1,15})?)", output)
        return float(found[1]) if found else None

    mebibytes = figure("RPC Bandwidth (MB/sec)")
    if mebibytes is None:
        return None
    failures = repetitions if "All RPCs" in output else int(figure("RPC Failures") or 0)
    latency = (figure("Average") or figure("Median") or 0) / 1e6
    return NetTestResult(
        mebibytes * 2**20, figure("RPC Throughput (RPCs/sec)") or 0, latency, failures
    )


def _judged(
    rank: int,
    uri: str,
    own: NetTestResult,
    others: list[NetTestResult],
    test: NetTest,
    command: str,
) -> CheckResult:
    faults, state, severity = [], "Slow", HealthLevel.WARNING
    cause = "this node's link, the fabric or the provider is slower than expected, or busy"
    if own.bytes_per_second < test.min_bandwidth:
        faults.append(f"expected at least {_speed(test.min_bandwidth)}")
    if own.latency_seconds > test.max_latency:
        faults.append(f"expected at most {test.max_latency * 1e6:,.0f} us")
    if others:
        speed = statistics.median(other.bytes_per_second for other in others)
        latency = statistics.median(other.latency_seconds for other in others)
        if own.bytes_per_second * _OUTLIER < speed or 0 < latency * _OUTLIER < own.latency_seconds:
            faults.append(f"the other servers give {_speed(speed)} and {latency * 1e6:,.0f} us")
            state, cause = "Outlier", "this server is overloaded, or its cable or port is bad"
    if own.failures:
        faults.append(f"{own.failures:,} RPCs failed")
        state, severity, cause = (
            "Failing",
            HealthLevel.CRITICAL,
            "its engine or its link is failing",
        )
    figures = f"{_speed(own.bytes_per_second)}, {own.latency_seconds * 1e6:,.0f} us"
    seen = "; ".join((figures + (f" to {uri}" if uri else ""), *faults))
    if not faults:
        return CheckResult(
            _CHECK, f"rank {rank}", HealthLevel.OK, "Healthy", seen, details=own._asdict()
        )
    return CheckResult(
        _CHECK, f"rank {rank}", severity, state, seen, (cause,), command, own._asdict()
    )


def _speed(bytes_per_second: float) -> str:
    return f"{bytes_per_second / 2**20:,.0f} MiB/s"
