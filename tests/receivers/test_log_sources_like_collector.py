"""The same files and journal entries give the records that the Go Collector makes of them."""

import gzip
import json
import time
from pathlib import Path

import pytest

from racktel.model.signal import Signal
from tests import collector
from tests.support import eventually

EXPECTED = Path(__file__).parent / "expected/log_sources.json"
POD = "pods/hpc_solver-0_49cc7c1f-d3702c40/main/2.log"
T = "2026-03-01T10:20:30"


def op(kind, **keys):
    return {"type": kind} | {key.removesuffix("_"): value for key, value in keys.items()}


def times(kind, layout, *texts, **keys):
    parser = op("time_parser", parse_from="body", layout_type=kind, layout=layout, **keys)
    return "\n".join(texts) + "\n", {"operators": [parser]}


def docker(text, **more):
    return json.dumps({"log": text, "stream": "stdout", "time": f"{T}.25Z"} | more) + "\n"


CONTAINER = {"include_file_path": True, "operators": [op("container")]}
EVENT = (
    '{"n": 3, "ok": true, "a": {"b": [1.5, "x", null], "c": {"d": 1}}, "msg": "hé", "lvl": 40}\n'
)
TRACE = "stack top\n2026 first\n  at a\n  at b\n2026 second\n\n2026 third\n  at c\n"
# Each case is a file's content and the receiver's keys.
CASES = {
    "lines": (b"  one \r\n\n\ttwo\xff\xfe three\n \nno newline", {"attributes": {"site": "a"}}),
    "spaces": (
        "  one \r\n\ttwo\t\n",
        {"preserve_leading_whitespaces": True, "preserve_trailing_whitespaces": True},
    ),
    "file": (
        "a\n\nbb\nc\n",
        {
            f"include_file_{key}": True
            for key in "path path_resolved name_resolved permissions record_number".split()
        }
        | {"include_file_record_offset": True, "attributes": {"x": "is EXPR(upper(body))!"}},
    ),
    "split": ("short\n" + "0123456789" * 3 + "xyz\nlast\n", {"max_log_size": 16}),
    "truncate": (
        "short\n" + "0123456789" * 5 + "xyz\nlast\n",
        {"max_log_size": 16, "max_log_size_behavior": "truncate"},
    ),
    "utf16": ("héllo\r\nwörld\n".encode("utf-16-le"), {"encoding": "utf-16le"}),
    "latin": ("héllo\n".encode("latin-1"), {"encoding": "ISO-8859-1"}),
    "bytes": (b"a\xff\nb\n", {"encoding": "nop"}),
    "gzip": (gzip.compress(b"packed\nlines\n", mtime=0), {"compression": "gzip"}),
    "start": (TRACE, {"multiline": {"line_start_pattern": r"^\d{4} "}}),
    "start_omitted": (
        "2026 a\n b\n2026 c\n2026 d\n",
        {"multiline": {"line_start_pattern": r"^\d{4} ", "omit_pattern": True}},
    ),
    "end": ("a\nb;\nc;\nd\ne", {"multiline": {"line_end_pattern": ";$"}}),
    "end_omitted": (
        "a\nbEND\ncEND\n\n",
        {"multiline": {"line_end_pattern": "END", "omit_pattern": True}},
    ),
    "cri": (
        f"{T}.123456789Z stdout F plain  text\n{T}.5Z stderr F short fraction\n{T}Z stdout F none\n"
        f"{T}.000000001-05:30 stdout F offset\n{T}.1Z stdout P one \n{T}.2Z stdout P two\n"
        f"{T}.3Z stdout F three\n{T}.4Z stdout F\nnot a container's line\n"
        f'yesterday stdout F bad time\n{T}.7Z stdout F {{"json": 1}}\n',
        CONTAINER,
    ),
    "docker": (
        docker("one\n")
        + docker('"é"\n', stream="stderr")
        + docker("x", attrs={"tag": 1})
        + "{no\n",
        CONTAINER,
    ),
    "container_cut": (
        "".join(f"{T}.{n}Z stdout {tag} 0123456789\n" for n, tag in enumerate("PPPF")),
        {"operators": [op("container", add_metadata_from_filepath=False, max_log_size=15)]},
    ),
    "regex": (
        f"{T}Z WARNING disk slow\n{T}Z odd é\nnever Error x\nno-match\n",
        {
            "operators": [
                op(
                    "regex_parser",
                    regex=r"^(?P<time>\S+) (?P<sev>\w+) (?P<msg>.*?)(?P<rest> slow)?$",
                    timestamp={"parse_from": "attributes.time", "layout": "%Y-%m-%dT%H:%M:%SZ"},
                    severity={"parse_from": "attributes.sev"},
                    body="attributes.msg",
                )
            ]
        },
    ),
    "json": (EVENT + "[1]\nbroken{\n", {"operators": [op("json_parser")]}),
    "json_body": (
        EVENT + "dropped\n",
        {"operators": [op("json_parser", parse_to="body", parse_ints=True, on_error="drop")]},
    ),
    "pairs": (
        'a=1  b="x y" c=\'it"s\' d=e=f\nlonely\nq="open\n',
        {"operators": [op("key_value_parser", parse_to="attributes.kv")]},
    ),
    "severity": (
        "404\n503\nOops\n7\nerr2\nloud\n",
        {
            "operators": [
                op(
                    "severity_parser",
                    parse_from="body",
                    overwrite_text=True,
                    mapping={
                        "warn": "4xx",
                        "error": [{"min": 500, "max": 510}, "oops"],
                        "info3": 7,
                    },
                )
            ]
        },
    ),
    "fields": (
        EVENT,
        {
            "operators": [
                op("json_parser", severity={"parse_from": "attributes.lvl"}),
                op("move", from_="attributes.msg", to="body"),
                op("copy", from_="attributes.n", to='resource["my.n"]'),
                op("flatten", field="attributes.a.c"),
                op("add", field="attributes.a", value={"merged": True, "k": 2}),
                op(
                    "add",
                    field="attributes.sum",
                    value="EXPR(attributes.n * 2 + len(attributes.a.b))",
                ),
                op("add", field="attributes.no", value="x", if_='body startsWith "z"'),
                op(
                    "add", field="attributes.yes", value=1, if_="attributes.x?.y == nil && !(1 > 2)"
                ),
                op(
                    "add",
                    field="attributes.e",
                    value='EXPR(attributes.x ?? (attributes.ok ? "y" : "n"))',
                ),
                op("remove", field="attributes.ok"),
                op("remove", field="attributes.absent"),
                op("regex_replace", field="body", regex="(h)(?P<v>.)", replace_with="${v}-$1"),
            ]
        },
    ),
    "retain": (
        EVENT,
        {
            "operators": [
                op("json_parser", parse_to="body"),
                op("retain", fields=["body.a.c", "body.msg", "body.absent"]),
                op("scope_name_parser", parse_from="body.msg"),
                op("remove", field="attributes"),
            ]
        },
    ),
    "trace": (
        json.dumps({"trace_id": "48" * 16, "span_id": "92" * 8, "trace_flags": "01"}) + "\n",
        {"operators": [op("json_parser", parse_to="body", trace={"trace_id": {}})]},
    ),
    "routes": (
        '{"a": 1}\nlevel=info\nnoise here\nother\n',
        {
            "operators": [
                op("filter", expr='body contains "noise" or body in ["x", "y"]'),
                op(
                    "router",
                    routes=[
                        {"expr": 'body matches "^\\\\{"', "output": "j", "attributes": {"f": "j"}},
                        {"expr": "body not matches `^oth`", "output": "key_value_parser"},
                    ],
                    default="end",
                ),
                op("json_parser", id="j", output="end"),
                op("key_value_parser"),
                op("noop", id="end"),
            ]
        },
    ),
    "recombine": (
        TRACE,
        {
            "include_file_path": True,
            "preserve_leading_whitespaces": True,
            "operators": [
                op(
                    "recombine",
                    combine_field="body",
                    is_first_entry='body matches "^[0-9]"',
                    force_flush_period="500ms",
                )
            ],
        },
    ),
    "nginx": times(
        "strptime", "%d/%b/%Y:%H:%M:%S %z", "01/Mar/2026:10:20:30 +0530", "1/mar/2026:1:2:3.5 Z"
    ),
    "comma": times(
        "strptime",
        "%F %T,%L",
        "2026-07-01 10:20:30,123",
        "2026-02-30 10:20:30,1",
        location="Europe/Rome",
    ),
    "half": times(
        "strptime",
        "%D %I:%M %p %Z",
        "03/01/26 12:05 AM UTC",
        "7/1/2026 1:05 PM CEST",
        "7/1/2026 1:05 PM EST",
        location="Europe/Rome",
    ),
    "go": times("gotime", "2006-01-02T15:04:05.000Z07:00", f"{T}.120+01:00", f"{T}.12Z"),
    "ansic": times(
        "gotime", "Mon Jan _2 15:04:05 2006", "Sun Mar  1 10:20:30 2026", location="UTC"
    ),
    "millis": times("epoch", "ms", "1772360430123", "1.5"),
    "dotted": times("epoch", "s.us", "1772360430.000123", "1772360430"),
}
JOURNAL = [
    {"MESSAGE": "started", "PRIORITY": "5", "_PID": "41", "_EXE": "/usr/sbin/slurmd"}
    | {"_HOSTNAME": "n1", "CODE_LINE": "x", "SYSLOG_FACILITY": "3", "_SYSTEMD_UNIT": "a.service"},
    {"MESSAGE": [104, 27, 105], "PRIORITY": "3", "TWICE": ["a", "b"], "HUGE": None},
]
JOURNAL_CASES = {
    "journal": {},
    "journal_conventions": {"convert_to_semantic_conventions": True, "convert_message_bytes": True},
    "journal_operators": {
        "include_log_record_original": True,
        "operators": [
            op("severity_parser", parse_from="body.PRIORITY", mapping={"error": [2, 3], "info": 5})
        ],
    },
}


def run(binary, folder, count=None):
    """Each case's records, with what differs from run to run taken out."""
    receivers = {}
    for name, (content, keys) in CASES.items():
        path = folder / name / (POD if keys is CONTAINER else "a.log")
        path.parent.mkdir(parents=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        path.chmod(0o640)
        receivers[f"file_log/{name}"] = keys | {"include": [f"{folder}/{name}/**/*.{{log,txt}}"]}
    lines = "\n".join(
        json.dumps(
            fields | {"__CURSOR": f"s=a;i={n}", "__REALTIME_TIMESTAMP": f"17723604301234{n}0"}
        )
        for n, fields in enumerate(JOURNAL)
    )
    journalctl = folder / "journalctl"
    journalctl.write_text(f"#!/bin/sh\ncat <<'END'\n{lines}\nEND\nexec sleep 100\n")
    journalctl.chmod(0o755)
    for name, keys in JOURNAL_CASES.items():
        receivers[f"journald/{name}"] = keys | {"journalctl_path": str(journalctl)}
    for name, keys in receivers.items():
        keys |= {"start_at": "beginning", "resource": {"case": name.partition("/")[2]}}
    with collector.collecting(binary, Signal.LOGS, receivers, env={"TZ": "UTC"}) as requests:
        if count:
            eventually(lambda: len(collector.items(Signal.LOGS, requests)) >= count, 20)
        else:
            time.sleep(5)
    found = json.loads(json.dumps(collector.items(Signal.LOGS, requests)).replace(str(folder), ""))
    for record in found:
        assert int(record.pop("observedTimeUnixNano"))
        record["scope"].pop("version", None)
    return sorted(found, key=lambda record: json.dumps(record, sort_keys=True))


@pytest.fixture(scope="module")
def records(tmp_path_factory):
    theirs = collector.expected(EXPECTED, lambda path: run(path, tmp_path_factory.mktemp("go")))
    return run(None, tmp_path_factory.mktemp("ours"), len(theirs)), theirs


@pytest.mark.parametrize("case", [*CASES, *JOURNAL_CASES])
def test_records_are_the_collectors(records, case):
    ours, theirs = (
        [r for r in all if r["resource"]["attributes"]["case"] == case] for all in records
    )
    assert theirs
    assert ours == theirs
