"""Accounting, raw files and daemon messages, and the commands that load and show them."""

import contextlib
import csv
import gzip
import io
import json
import random
from datetime import UTC, datetime
from zoneinfo import ZoneInfo

import pyarrow.parquet
import pytest
from click.testing import CliRunner

from racktel.caching import shrink_caches
from racktel.cli.main import main
from racktel.errors import BadData
from racktel.jobs.identity import nodelist_of
from racktel.jobs.importers.files import Importer
from racktel.jobs.ingest import tacc_schemas as schemas
from racktel.jobs.ingest.tacc_messages import TaccMessages
from racktel.jobs.store import JobStore
from racktel.model.batch import Batch
from racktel.model.hostlist import expand_hosts
from racktel.model.signal import Signal
from racktel.receivers.slurm import SlurmSource
from racktel.testing import build
from tests.job_data import job_batches, stored

HEADER = "JobID|User|Account|Start|End|Submit|Partition|Timelimit|JobName|State|NNodes|ReqCPUS|"
HEADER += "NodeList\n"
NOON = datetime(2025, 6, 1, 12, tzinfo=UTC).timestamp()
RAW_HEADER = """$tacc_stats 2.3.5
$hostname c1.example.org
!cpu user,E,U=cs nice,E,U=cs system,E,U=cs idle,E,U=cs
!intel_skx CTL0,C CTL1,C CTR0,E,W=48 CTR1,E,W=48 \
FIXED_CTR0,E,W=48 FIXED_CTR1,E,W=48 FIXED_CTR2,E,W=48
!intel_rapl MSR_PKG_ENERGY_STATUS,E,U=mJ,W=32
!net rx_bytes,E,U=B tx_bytes,E,U=B
"""
NEW_JSON = {
    "job_id": 12,
    "cluster": "c",
    "array": {"job_id": 9, "task_id": {"set": True, "infinite": False, "number": 3}},
    "het": {"job_id": 0, "job_offset": {"set": False, "infinite": False, "number": 0}},
    "state": {"current": ["FAILED", "REQUEUE_HOLD"]},
    "exit_code": {"return_code": {"set": True, "number": 2}, "signal": {"id": {"set": False}}},
    "time": {
        "submission": int(NOON),
        "start": int(NOON) + 5,
        "end": {"set": True, "number": int(NOON) + 65},
        "limit": {"set": False, "infinite": True, "number": 0},
        "total": {"seconds": 30, "microseconds": 500000},
    },
    "nodes": "g[1-2]",
    "tres": {"allocated": [{"type": "gres", "name": "gpu", "count": 8}]},
}


def row(id="1", name="x", start="2025-06-01T12:00:00", end="2025-06-01T13:00:00", nodes="c[1-2]"):
    return f"{id}|user1|phys|{start}|{end}|{start}|normal|1-00:00:00|{name}|COMPLETED|2|8|{nodes}\n"


def raw_record(step, host="c1.example.org", job="5", cores=2):
    """Of a job of 11 samples, 600 s apart. Counters wrap, and eth1 is reset half way."""
    seconds, wide = 600 * step, 2**48
    lines = [f"\n{NOON + seconds:.6f} {job} {host}"]
    lines += {0: [f"%begin {job}"], 10: [f"%end {job}"]}.get(step, [])
    for cpu in range(2):
        counts = (rate * 10**9 * seconds + wide - 5 * 10**12 for rate in (1, 3, 6, 3, 2))
        lines.append(f"cpu {cpu} {seconds * 50 * cores} 0 0 0")
        lines.append(
            f"intel_skx {cpu} {0x4301C7} {0x4340C7} " + " ".join(str(c % wide) for c in counts)
        )
    lines.append(f"intel_rapl 0 {seconds * 100 * 2**14 % 2**32}")
    lines.append(f"net eth0 {10**12 + seconds * 2**20} 0")
    lines.append(f"net eth1 {10**9 * (step < 5)} 0")
    return "\n".join(lines) + "\n"


@pytest.fixture
def store(tmp_path):
    with JobStore(str(tmp_path / "jobs.db")) as opened:
        yield opened


@pytest.fixture
def load(store, tmp_path):
    def load(content, zone=UTC, **options):
        path = tmp_path / "input"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        problems = []
        importer = Importer(store, problems.append, zone=zone, **options)
        importer.load(str(path))
        importer.flush()
        store.settle()
        return [problem.removeprefix(str(path)) for problem in problems]

    return load


@pytest.fixture
def jobs(store):
    def run(*arguments, status=0):
        result = CliRunner().invoke(
            main, ["jobs", *map(str, arguments), "--db", store.database.name]
        )
        assert result.exit_code == status and not isinstance(result.exception, Exception), (
            result.output
        )
        return result.output if status else result.stdout

    return run


@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.removeprefix(HEADER),
        lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
        lambda text: "June" + "|" * 12 + "\n" + text + "|" * 12 + "\n",
        lambda text: gzip.compress(text.encode()),
        lambda text: "Jobs of June\n\n" + text.replace(HEADER, HEADER.upper() + "\n") + HEADER,
        lambda text: text.replace("NodeList\n", "NodeList|\n").replace("]\n", "]|\n"),
    ],
)
def test_accounting_reads_however_it_was_saved(store, load, save):
    assert load(save(HEADER + row("1", "a|JobID|Start|End") + row("2", "x\n3|y") + row("3"))) == []
    assert [(j.id, j.name) for j in store.each(order="start")] == [
        ("1", "a|JobID|Start|End"),
        ("2", "x\n3|y"),
        ("3", "x"),
    ]
    job = store.job("2")
    assert (job.start, job.node_hours, job.time_limit, job.hosts) == (NOON, 2, 86400, ["c1", "c2"])


def test_bad_lines_are_named_and_the_rest_is_kept(store, load):
    rows = (
        row("1"),
        row("2", start="noon"),
        row("3")[:-20] + "\n",
        row("4"),
        row("5", nodes="c[9-1]"),
    )
    problems = load(HEADER + "".join(rows) + "rubbish\n" + row("6") + "x" * 2**21)
    assert sorted(problem.split(":")[1] for problem in problems) == ["3", "4", "6", "7", "9"]
    assert "`noon` is not a time" in problems[0]
    assert {job.id for job in store.each()} == {"1", "4", "6"}


def test_files_that_cannot_be_read_say_why(store, load):
    assert "not recognised" in load("a,b\n1,2\n")[0]
    assert "no list of `jobs`" in load('{"a": 1}')[0]
    assert "nests too deeply" in load('{"jobs": ' + "[" * 100_000)[0]
    assert "unpacks to more" in load(gzip.compress(HEADER.encode() + b" " * 2**26))[-1]
    packed = gzip.compress("".join(row(str(n + 1)) for n in range(400)).encode())
    assert "cut short" in load(packed[: len(packed) // 2])[0]
    assert 50 < store.overview().jobs < 400


def test_the_hour_that_comes_twice_and_a_corrected_zone(store, load):
    text = row(start="2025-11-02T01:50:00", end="2025-11-02T01:10:00") + row("2")
    load(row("2"))
    assert load(text, ZoneInfo("America/Chicago")) == []
    assert [(job.id, job.runtime) for job in store.each()] == [("1", 1200), ("2", 3600)]
    assert store.job("2").start == NOON + 5 * 3600


def test_a_corrected_zone_keeps_one_run_of_a_job_that_spans_summer_time(store, load):
    text = row(start="2025-03-08T12:00:00", end="2025-03-09T12:00:00")
    load(text)
    load(text, ZoneInfo("America/Chicago"))
    assert [job.runtime for job in store.each()] == [23 * 3600]


def test_the_zero_cpu_time_of_sacct_allocations_is_no_reading(store, load):
    text = f"JobID|State|NCPUS|Start|Elapsed|TotalCPU\n8|COMPLETED|4|{NOON:.0f}|10:00|"
    load(text + "00:00:00\n")
    assert (store.job("8").metrics, store.job("8").findings) == ({}, ())
    load(text + "39:00\n")
    load(text + "00:00:00\n")
    assert store.job("8").metrics["cpu_seconds"] == 2340


@pytest.mark.parametrize("asked", ["1M", f"{2**64}.00M", "0n"])
def test_a_cluster_that_does_not_schedule_memory_sets_no_limit(store, load, asked):
    assert load(f"JobID|State|NCPUS|Start|ReqMem|MaxRSS\n8|FAILED|1|{NOON:.0f}|{asked}|1G\n") == []
    assert (store.job("8").memory, store.job("8").metrics) == (None, {"max_rss": 1})


def test_a_spreadsheets_quotes_keep_cells_together(store, load):
    text = f'JobID,Start,JobName,State,NodeList\n8,{NOON:.0f},"a,""b",FAILED,"c[1,3]"\n'
    assert load(text) == []
    assert (store.job("8").name, store.job("8").hosts) == ('a,"b', ["c1", "c3"])


def test_a_stray_line_is_no_part_of_a_batch_steps_name(store, load):
    text = f"JobID|Start|State|JobName\n8|{NOON:.0f}|FAILED|a\nb\n8.batch|||batch\nrubbish\n"
    assert load(text) == [":5: expected 4 columns, found 1"]
    assert store.job("8").name == "a\nb"


def test_any_columns_with_steps(store, load):
    text = f"""State|JobIDRaw|NCPUS|Start|Elapsed|ReqMem|MaxRSS|TotalCPU|AllocTRES
OUT_OF_MEMORY|8|4|{NOON:.0f}|10:00|1Gc||20:00.500|gres/gpu=2
FAILED|8.0|4|{NOON:.0f}|10:00||512M|20:00|
"""
    assert load(text) == []
    job = store.job("8")
    assert (job.runtime, job.memory, job.gpus) == (600, 4 * 2**30, 2)
    assert (job.metrics["max_rss"], job.metrics["cpu_seconds"]) == (0.5, 1200.5)


def test_json_of_newer_slurm_is_read_a_job_at_a_time(store, load):
    many = [NEW_JSON | {"job_id": n, "array": {}, "comment": "x" * 999} for n in range(100, 300)]
    text = json.dumps({"jobs": [NEW_JSON, {"job_id": "x"}, *many], "meta": {}}, indent=0)
    bad_line = text[: text.index('"job_id": "x"')].count("\n")
    problems = load(text[:-200])
    assert problems[0] == f":{bad_line}: `job_id` is not a number" and "too early" in problems[1]
    job = store.job("9_3")
    assert (job.raw_id, job.state, job.exit_code, job.time_limit) == ("12", "FAILED", "2:0", None)
    assert (job.runtime, job.gpus, job.metrics["cpu_seconds"]) == (60, 8, 30.5)
    assert store.overview().jobs == 200


RAW_METRICS = {
    "avg_cpuusage": 2,
    "avg_cpi": 0.5,
    "avg_flops_64b": 50,
    "vecpercent_64b": 96,
    "avg_vector_width_64b": 6.25,
    "avg_ethbw": 1,
    "energy_kwh": 100 * 6000 / 3.6e6,
}


def test_raw_files_in_any_order_with_wraps_and_resets(store, load):
    for steps in (range(6, 11), range(6), range(6)):
        assert load(RAW_HEADER + "".join(map(raw_record, steps)), nominal_ghz=3.0) == []
    load(RAW_HEADER + raw_record(0), nominal_ghz=2.0)
    (job,) = store.each()
    assert (job.hosts, job.runtime) == (["c1"], 6000)
    expected = RAW_METRICS | {"avg_freq": 3}
    assert {name: job.metrics[name] for name in expected} == pytest.approx(expected)
    load(RAW_HEADER + "".join(raw_record(step, "c2", cores=1) for step in range(11)))
    assert store.job("5").metrics["node_imbalance"] == pytest.approx(0.5)


def test_a_bad_raw_line_costs_only_itself(store, load):
    records = [raw_record(step) for step in range(11)]
    for step in 2, 8:
        records[step] = records[step].replace("cpu 1 ", "cpu 1 x")
    records[6] = records[6].replace(".000000", ".0.0")
    problems = load(RAW_HEADER + "".join(records))
    assert len(problems) == 3 and "not a whole number" in problems[0]
    assert store.job("5").metrics["avg_cpuusage"] == pytest.approx(2)


def test_a_second_begin_loses_event_counts_but_not_energy(store, load):
    load(RAW_HEADER + raw_record(0) + raw_record(1).replace("org\n", "org\n%begin 5\n"))
    metrics = store.job("5").metrics
    assert metrics["energy_kwh"] == pytest.approx(100 * 600 / 3.6e6)
    assert "avg_flops_64b" not in metrics


def test_energy_was_in_millijoules_before_version_2_3_5(store):
    messages = TaccMessages()
    messages.decode(RAW_HEADER.replace("2.3.5", "2.3.3").encode())
    wrap = 1000 * 2**32 // 2**14
    counts = (0, wrap - 10**6), (600, 26 * 10**5)
    bodies = (f"{NOON + t:.0f} 5 c1\nintel_rapl 0 {count}\n".encode() for t, count in counts)
    job = stored(store, [*map(messages.decode, bodies)], "5")
    assert job.metrics["energy_kwh"] == pytest.approx(0.001)


def test_a_counter_may_pass_64_bits_once_it_is_scaled(store, load):
    text = "$hostname c1\n!block rd_sectors,E,U=512B\n"
    text += "".join(f"{NOON + t:.0f} 5\nblock sda {2**60 + 2048 * t}\n" for t in (0, 600))
    assert load(text) == []
    assert store.job("5").metrics["avg_blockbw"] == pytest.approx(1)


def test_samples_from_one_node_of_two_do_not_say_what_the_job_was_given(store, load):
    load(RAW_HEADER + "".join(map(raw_record, range(11))))
    load(row("5"))
    assert (store.job("5").nodes, store.job("5").cpus) == (2, 8)


def test_daemon_messages_give_what_the_file_gives(store):
    messages = TaccMessages()
    with pytest.raises(BadData, match="no schemas have come from c1"):
        messages.decode(raw_record(1).encode())
    bodies = [RAW_HEADER + raw_record(0), *map(raw_record, (7, 8, 9, 10, 1, 2, 3, 4, 5, 6, 6))]
    sent = Batch.join([messages.decode(body.encode()) for body in bodies]).encode()
    job = stored(store, [Batch.decode(Signal.METRICS, sent)], "5")
    assert {name: job.metrics[name] for name in RAW_METRICS} == pytest.approx(RAW_METRICS)
    assert (job.start, job.end) == (NOON, NOON + 6000)


def test_each_daemons_schemas_outlive_caches_and_a_restart(monkeypatch):
    other = "$hostname c2\n!cpu user,E,U=cs\n", f"\n{NOON:.0f} 5 c2\ncpu 0 700\n"
    messages = TaccMessages()
    expected = [
        messages.decode(b.encode()).encode() for b in (RAW_HEADER + raw_record(1), "".join(other))
    ]
    shrink_caches(0)
    for reader in messages, TaccMessages():
        assert [reader.decode(b.encode()).encode() for b in (raw_record(1), other[1])] == expected
    monkeypatch.setattr(schemas, "MAX_CHARACTERS", len(RAW_HEADER) - 40)
    messages.decode(b"$hostname c3\n!net rx_bytes,E\n")
    with pytest.raises(BadData, match="no schema line for `cpu`"):
        TaccMessages().decode(raw_record(1).encode())


def test_damaged_input_never_crashes(store, load):
    chance = random.Random(7)
    raw = RAW_HEADER + "".join(map(raw_record, (0, 1, 10)))
    pieces = [*'|\n -0[{"\0²', "9" * 19, "9" * 25, "%end 5", ",W=0", ",U=999999999KB", "null"]
    for text in (HEADER + row() + row("2"), raw, json.dumps({"jobs": [NEW_JSON]})):
        for _ in range(60):
            damaged = text
            for _ in range(3):
                at = chance.randrange(len(damaged))
                damaged = damaged[:at] + chance.choice(pieces) + damaged[at + chance.randrange(4) :]
            load(damaged)
            with contextlib.suppress(BadData):
                store.add_batch(TaccMessages().decode(damaged.encode()))
    assert store.job("1") and store.job("5")


def test_host_lists_round_trip():
    hosts = ["login", "n08", "n09", "n10", "n9", "c4-901", "c4-903", "10.0.0.1"]
    assert nodelist_of(hosts) == "10.0.0.1,c4-[901,903],login,n9,n[08-10]"
    assert sorted(expand_hosts(nodelist_of(hosts))) == sorted(hosts)


def test_import_list_and_show(jobs, tmp_path):
    archive = tmp_path / "archive"
    archive.mkdir()
    (archive / "current").write_text("not read")
    (archive / "1").write_text(RAW_HEADER + "".join(map(raw_record, range(11))))
    (archive / "2").write_text(row("5", "\x1b[2Jred") + row("6", end="2025-06-01T12:00:09"))
    assert "no job store" in jobs("list", status=1)
    assert "2 accounting records (2 new), and 11 samples of 1 job" in jobs(
        "import", archive, "--timezone", "UTC"
    )
    assert "(0 new)" in jobs("import", archive, "--timezone", "UTC")
    assert "\\x1b[2Jred" in jobs("list") and "\x1b" not in jobs("show", 5)
    assert json.loads(jobs("show", 5, "--json"))["metrics"]["avg_cpi"] == 0.5

    def listed(*options):
        return [job["id"] for job in json.loads(jobs("list", "--json", *options))]

    assert listed("-w", "runtime<1m") == ["6"]
    assert listed("-w", "avg_flops_64b=40..60", "--host", "c1", "--until", "2025-06-02") == ["5"]
    assert listed("--since", "2025-06-03") == listed("--user", "user2") == []
    assert listed("--sort", "-runtime", "-n", 1) == ["5"]
    assert "no job '9'" in jobs("show", 9, status=1)
    assert "not a date" in jobs("list", "--since", "1/2/3", status=2)
    assert "not a time zone" in jobs("import", archive, "--timezone", "Mars", status=2)
    (archive / "3").write_text(row("7") + "junk\n")
    assert f"{archive}/3:2: expected 13 columns" in jobs("import", archive, status=1)


def test_export_gives_the_same_rows_in_each_format(store, jobs, tmp_path):
    stored(store, job_batches(steps=4) + job_batches("=1+1", steps=4))
    rows = json.loads(jobs("export", 7, "--format", "json"))
    assert len(rows) == 2 * 2 * 4
    assert [rows[0][key] for key in ("job", "host", "signal", "value")] == ["7", "n1", "cpu", 15.5]
    jobs("export", 7, "-o", tmp_path / "job.parquet")
    assert pyarrow.parquet.read_table(tmp_path / "job.parquet").to_pylist() == rows
    as_text = [{key: str(value) for key, value in one.items()} for one in rows]
    assert list(csv.DictReader(io.StringIO(jobs("export", 7)))) == as_text
    assert "\n'=1+1,n1,memory" in jobs("export", "--user", "user1", "--signal", "memory")


async def test_the_slurm_source_feeds_the_store(store, tmp_path):
    then, later = int(NOON), int(NOON) + 10
    name = f"a\n6|6|c|user2|FAILED|{then}|{then}|{later}|n1|00:01|forged"
    (tmp_path / "output").write_text(
        "JobID~JobIDRaw~Cluster~User~State~Submit~Start~End~NodeList~TotalCPU~JobName\n"
        f"4_1~7~c~user1~REQUEUED~{then}~{then}~{later}~n1~00:09~a\n"
        f"4_1~7~c~user1~RUNNING~{later}~{later}~Unknown~n2~00:00~{name}\n"
        f"8~8~c~user1~PENDING~{later}~Unknown~Unknown~None assigned~00:00~a\n"
        f"9~9~c~user1~FAILED~{later}~soon~Unknown~n1~00:00~a\n"
    )
    sacct = tmp_path / "sacct"
    sacct.write_text(
        "#!/bin/sh\nfor word; do case $word in --delimiter=*) d=${word#*=};; esac; done\n"
        f'[ "$SLURM_TIME_FORMAT" = %s ] && sed "s/~/$d/g" {tmp_path}/output\n'
    )
    sacct.chmod(0o755)
    source = build(SlurmSource, {"sacct": str(sacct)})
    stored(store, [Batch.decode(Signal.METRICS, (await source.poll_now()).encode())])
    found = [(j.id, j.raw_id, j.cluster, j.state, j.nodelist) for j in store.each()]
    assert found == [("4_1", "7", "c", "RUNNING", "n2"), ("4_1", "7", "c", "REQUEUED", "n1")]
    assert store.job("7").name == name
    assert "line 6 of sacct" in source.stats.last_error
    sacct.write_text("#!/bin/sh\necho slurmdbd is down >&2; exit 1\n")
    stored(store, [await source.poll_now()])
    assert "status 1: slurmdbd is down" in source.stats.last_error
    assert store.overview().jobs == 2


def test_a_tacc_record_too_long_to_read_in_one_step_is_refused():
    header = "$tacc_stats 2.3.5\n$hostname c1\n!cpu user,E,U=cs\n!proc Uid\n"

    def record(time, cpus):
        lines = [f"cpu {n} 1\n" for n in range(cpus)] + ["proc sh 1\n"] * 5000
        return f"{time} 7 c1\n{''.join(lines)}"

    large = header + record(1_700_000_000, 4000) + record(1_700_000_600, 4000)
    assert len(TaccMessages().decode(large.encode()).parts) == 2
    with pytest.raises(BadData, match="over 4,000 lines"):
        TaccMessages().decode((header + record(1_700_000_000, 4001)).encode())
