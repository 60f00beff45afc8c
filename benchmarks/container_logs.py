"""CPU a line for tailing and parsing log files, beside the Go Collector. The lines are made up."""

import json
import os
import random
import tempfile
from pathlib import Path

from benchmarks.rig import RACKTEL, Result, Sink, go_collector, started

_FILES, _LINES_A_ROUND = 10, 200_000
_CONTAINER = [{"type": "container"}]
_JSON = {"type": "json_parser", "severity": {"parse_from": "attributes.level"}}
_REGEX = {
    "type": "regex_parser",
    "regex": r"^(?P<time>\S+) (?P<level>\w+) (?P<message>.*)$",
    "timestamp": {"parse_from": "attributes.time", "layout": "%Y-%m-%dT%H:%M:%S.%sZ"},
    "severity": {"parse_from": "attributes.level"},
}


def _cri(stamp, stream, text):
    return f"{stamp} {stream} F {text}"


def _docker(stamp, stream, text):
    return json.dumps({"log": f"{text}\n", "stream": stream, "time": stamp}, separators=(",", ":"))


def _cri_json(stamp, stream, text):
    return _cri(stamp, stream, json.dumps({"level": "info", "msg": text, "rank": len(text)}))


CASES = {
    "Container logs, containerd": (_cri, _CONTAINER, 1),
    "Container logs, Docker": (_docker, _CONTAINER, 1),
    "Container logs with JSON and severity": (_cri_json, [*_CONTAINER, _JSON], 1),
    "Log files with a regex, time and severity": (lambda t, _, x: f"{t} INFO {x}", [_REGEX], None),
}


def _lines(form, count):
    """A hundred a second, of 60 to 200 bytes, a tenth of them on stderr."""
    dice = random.Random(1)
    for number in range(count):
        second = number // 100
        fraction = f"{number % 100:02}{dice.randrange(1, 10**7):07}".rstrip("0")
        stamp = f"2026-03-01T10:{second // 60 % 60:02}:{second % 60:02}.{fraction}Z"
        words = " ".join(f"step{dice.randrange(10**5)}" for _ in range(dice.randrange(6, 20)))
        yield form(stamp, "stderr" if dice.random() < 0.1 else "stdout", words) + "\n"


def _config(folder, operators, sink, is_peer):
    """Both keep their positions on disk, and send compressed requests of thousands of lines."""
    receiver = {"include": [f"{folder}/*/*/*.log"], "start_at": "beginning"}
    receiver |= {"include_file_path": True, "include_file_name": False}
    receiver |= {"operators": operators, "storage": "file_storage"}
    exporter = {"endpoint": f"http://{sink.http}", "compression": "zstd"}
    config = {
        "extensions": {"file_storage": {"directory": "."}},
        "receivers": {"file_log": receiver},
        "exporters": {"otlp_http": exporter},
    }
    pipeline = {"receivers": ["file_log"], "exporters": ["otlp_http"]}
    if is_peer:  # by itself it would send a request for each 100 lines
        queue = {"sizer": "items", "queue_size": 100_000, "block_on_overflow": True}
        exporter["sending_queue"] = queue | {"batch": {"flush_timeout": "100ms", "min_size": 8192}}
    config["service"] = {"extensions": ["file_storage"], "pipelines": {"logs": pipeline}}
    config["service"]["telemetry"] = {"metrics": {"level": "none"}}
    return config


async def _microseconds(command, text, operators, rounds):
    with tempfile.TemporaryDirectory(dir="/var/tmp") as folder:
        paths = [Path(folder, f"hpc_solver-{n}_49cc7c1f-{n}/main/0.log") for n in range(_FILES)]
        async with (
            Sink() as sink,
            started(command, _config(folder, operators, sink, command != RACKTEL)) as subject,
        ):
            await subject.ready()
            costs = []
            for done in range(1, rounds + 2):
                before = subject.cpu()
                for number, path in enumerate(paths):
                    path.parent.mkdir(parents=True, exist_ok=True)
                    with path.open("a") as file:  # the peer skips a file that begins like another
                        file.write(text.replace("step", f"st{number:02}", 1))
                await subject.until(lambda done=done: sink.items >= done * _LINES_A_ROUND)
                costs.append((subject.cpu() - before) / _LINES_A_ROUND * 1e6)
            assert sink.items == (rounds + 1) * _LINES_A_ROUND
    return costs[1:]


async def tail(rounds, wanted):
    """Only if OTELCOL names a Collector: the one that is built on first use lacks `file_log`."""
    for work, (form, operators, goal) in CASES.items():
        if wanted(work) and os.environ.get("OTELCOL"):
            text = "".join(_lines(form, _LINES_A_ROUND // _FILES))
            ours = await _microseconds(RACKTEL, text, operators, rounds)
            peer = await _microseconds(go_collector(), text, operators, rounds)
            yield Result.of_rounds(work, "µs of CPU a line", ours, peer, goal)
