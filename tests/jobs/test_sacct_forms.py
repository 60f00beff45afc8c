"""What sacct can print, and what terminals and spreadsheets make of it."""

import csv
import io
import json
import random
from datetime import UTC

import pytest

from racktel.jobs.importers.files import Importer

TEN = 1772618400  # 2026-03-04T10:00:00Z
TIMES = "2026-03-04T10:00:00|2026-03-04T11:00:00"
GIB = 2**30
TABLE = [
    "JobID|User|Start|End|State|ExitCode|NCPUS|NTasks|MaxRSS|AllocTRES|JobName".split("|"),
    f"7|user1|{TIMES}|FAILED|3:0|2048|||cpu=2048,mem=16G|fit".split("|"),
    f"7.0||{TIMES}|FAILED|3:0|2048|8|1536M|cpu=2048,mem=16G|solve".split("|"),
    f"8|user2|{TIMES}|OUT_OF_MEMORY|0:9|1|||cpu=1,mem=1G|plot".split("|"),
]


class Sink(list):
    def add_records(self, records):
        self.extend(records)
        return len(records)

    def add_samples(self, samples):
        pass


@pytest.fixture
def read(tmp_path):
    def read(text):
        (tmp_path / "f").write_text(text)
        records, problems = Sink(), []
        importer = Importer(records, problems.append, zone=UTC)
        importer.load(str(tmp_path / "f"))
        importer.flush()
        return records, [problem.removeprefix(f"{tmp_path}/f:") for problem in problems]

    return read


def joined(delimiter="|", table=TABLE, before="", after=""):
    return "".join(f"{before}{delimiter.join(row)}{after}\n" for row in table)


def saved(table, **dialect):
    out = io.StringIO()
    csv.writer(out, **dialect).writerows(table)
    return out.getvalue()


def padded(widths, rule):
    def cell(text, width):
        return (text if len(text) <= abs(width) else text[: abs(width) - 1] + "+").rjust(width)

    rows = [[cell(t, w).ljust(-w) for t, w in zip(row, widths, strict=True)] for row in TABLE]
    return joined(" ", rows[:1] + [["-" * abs(w) for w in widths]] * rule + rows[1:])


FORMS = {
    **{f"delimiter {d}": joined(d) for d in ("^|^", "||", "@@", "\t", "\x1f", " ", "<q>", "§")},
    "parsable": joined("~", after="~"),
    "fence": f"See here:\n```console\n$ sacct -P -o User,JobID,End,State\n{joined()}```\nThanks\n",
    "prompts": f"[me@login1 ~]$ sacct -P | tee f\n{joined()}(base) me@login1:~/x$ \n",
    "warnings": joined().replace("\n8|", "\nsacct: error: slurmdbd: timed out\n8|"),
    "colour": joined().replace("FAILED", "\x1b[01;31m\x1b[KFAILED\x1b[m\x1b[K"),
    "indented": joined(before="    ", after="  "),
    "markdown": joined(" | ", [TABLE[0], ["---"] * 11, *TABLE[1:]], "| ", " |"),
    "terminal": padded([-12, 9, 19, 19, 10, 8, 10, 8, 10, 20, 10], rule=True),
    "column -t": padded([-6, -6, -20, -20, -14, -9, -6, -7, -7, -17, -8], rule=False),
    "csv": "sep=,\n" + saved(TABLE),
    "all quoted": saved(TABLE, delimiter=";", quoting=csv.QUOTE_ALL),
    "one cell a line": saved([["|".join(row), "", ""] for row in TABLE]),
    "numbers retyped": joined(";")
    .replace("7.0;", "7;")
    .replace(";2048;", ";2.048;")
    .replace("3:0", "03:00:00")
    .replace("2026-03-04T", "04.03.2026 "),
    "renamed": joined().replace("JobID", "Job ID").replace("MaxRSS", "max_rss"),
    "sorted": joined(table=[TABLE[0], TABLE[2], TABLE[3], TABLE[1]]),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_jobs(read, form):
    records, problems = read(FORMS[form])
    found = [
        (r.id, r.user, r.name, r.start, r.state, r.exit_code, r.cpus, r.memory, r.used_memory)
        for r in records
    ]
    assert sorted(found) == [
        ("7", "user1", "fit", TEN, "FAILED", "3:0", 2048, 16 * GIB, 12 * GIB),
        ("8", "user2", "plot", TEN, "OUT_OF_MEMORY", "0:9", 1, GIB, None),
    ]
    assert problems == (["9: expected 11 columns, found 1"] if form == "fence" else [])


def test_what_the_terminals_table_cuts_short_is_not_believed(read):
    (job,), problems = read(
        "JobID          User    Elapsed               Start      State \n"
        "--------- --------- ---------- ------------------- ---------- \n"
        "7         alexandr+ 12-00:00:00 2026-03-04T10:00:00 CANCELLED+ \n"
        "1234567_+     user1   00:00:01 2026-03-04T10:00:00  COMPLETED \n"
    )
    assert (job.user, job.end - job.start, job.state) == ("", 12 * 86400, "CANCELLED")
    assert "cut user short" in problems[0] and "cut the id" in problems[1]


def test_no_text_moves_into_another_column(read):
    """A row is read as it was written, or reported."""
    dice, kept = random.Random(1), 0
    texts = {
        "JobName": ["fit", "a|b", "|", "x|user2|chem", "two\nlines"],
        "WorkDir": ["/scratch", "/scratch/a|b"],
        "Constraints": ["", "zen3|zen4"],
        "Comment": ["", "a | b"],
        "SubmitLine": ["sbatch x", "sbatch --wrap sort in | uniq", "sbatch --wrap a\nb | c\nd"],
        "WCKey": ["", "k|1"],
    }
    for _ in range(300):
        job = {name: dice.choice(texts[name]) for name in ["JobName", *dice.sample([*texts], 2)]}
        job |= {"User": "user1", "Account": "phys", "Start": str(TEN), "State": "RUNNING"}
        names = ["JobID", *dice.sample([*job], len(job))]
        plain = {name: texts.get(name, [job.get(name)])[0] for name in names} | {"JobID": "8"}
        rows = [names, *([one[name] for name in names] for one in (job | {"JobID": "7"}, plain))]
        records, problems = read(joined(table=rows))
        found = {r.id: (r.name, r.user, r.account, r.start) for r in records}
        assert found.pop("8") == ("fit", "user1", "phys", TEN)
        right = {"7": (job["JobName"], "user1", "phys", TEN)}
        assert found == right or (not found and "more than one way" in problems[0]), rows
        kept += bool(found)
    assert kept > 100


def test_a_row_of_totals_costs_no_job(read):
    (job,), problems = read(f"JobID|JobName|Start|End|NCPUS\n7|fit|{TIMES}|4\nTotal||||4\n")
    assert (job.name, problems) == ("fit", ["3: `Total` is not a job id"])


def test_a_row_with_two_readings_names_the_remedy(read):
    header = "JobID|JobName|User|Account|Constraints|Start|End\n"
    records, (problem,) = read(f"{header}2|fit|user1|physics|zen3|zen4|{TIMES}\n")
    assert not records and "jobname, user, account" in problem and "--delimiter" in problem


@pytest.mark.parametrize(
    "columns, cells, right",
    [
        ("ConsumedEnergy", "3.60M", {"energy_joules": 3_600_000}),
        ("ConsumedEnergy", "18446.74P", {"energy_joules": None}),
        ("ConsumedEnergy|AllocTRES", "3.60M|energy=3604321", {"energy_joules": 3_604_321}),
        (
            "AllocTRES",
            f"cpu=8,energy={2**64 - 2},node=2",
            {"energy_joules": None, "nodes": 2, "gpus": 0},
        ),
        ("AllocTRES", "gres/gpu:h100=2,gres/gpu=2,gres/gpumem=80G", {"gpus": 2}),
        ("AllocTRES", "gres/gpu:b=2,gres/gpu:a=1", {"gpus": 3, "gpu_types": "a=1,b=2"}),
        ("AllocGRES", "gpu:k80:4,mic:1", {"gpus": 4}),
        ("Elapsed", "00:15:00", {"suspended": 2700}),
        ("Elapsed|Suspended", "00:59:30|00:00:30", {"suspended": 30}),
        ("UserCPU|SystemCPU", "1-00:00:00|00:01.500", {"cpu_seconds": 86401.5}),
        ("NNodes|ReqMem", "1.50K|2Gn", {"nodes": 1536, "memory": 3072 * GIB}),
        ("Timelimit|UID", "Partition_Limit|0", {"time_limit": None, "uid": 0}),
        ("State|FailedNode", "NODE_FAIL|n3", {"failed_node": "n3"}),
        ("State|NCPUS", "CANCELLED by 12|16.0", {"cancelled_by": "12", "cpus": 16}),
        ("Submit", "Wed Mar  4 09:00:00 2026", {"submit": TEN - 3600}),
        ("Submit", "2026-03-04T10:00:00+0100", {"submit": TEN - 3600}),
        ("Submit", "3/3/2026 10:00 PM", {"submit": TEN - 12 * 3600}),
        ("Submit", "2/28/2026 10:00", {"submit": TEN - 4 * 86400}),
    ],
)
def test_values(read, columns, cells, right):
    (job,), problems = read(f"JobID|Start|End|{columns}\n7|{TIMES}|{cells}\n")
    assert not problems and {name: getattr(job, name) for name in right} == right


@pytest.mark.parametrize(
    "column, cell, cause",
    [
        ("Submit", "3/4/2026 09:00", "its day or its month first"),
        ("Submit", "2026-03-04", "is not a time"),
        ("Submit", "20260304", "is not a time"),
        ("Submit", "Ystday 09:00", "SLURM_TIME_FORMAT"),
        ("NCPUS", "2.000", "may be 2 or 2000"),
        ("NCPUS", "2.5", "not a whole number"),
        ("NCPUS", "1.02E+03", "lost its last digits"),
        ("Timelimit", "1-02:03", "not a duration"),
    ],
)
def test_doubtful_values_are_reported(read, column, cell, cause):
    records, (problem,) = read(f"JobID|Start|End|{column}\n7|{TIMES}|{cell}\n8|{TIMES}|\n")
    assert [job.id for job in records] == ["8"] and problem.startswith("2: ") and cause in problem


@pytest.mark.parametrize(
    "step, used",
    [
        ("8|1536M||", 12 * GIB),
        ("8|4G|1G|", 8 * GIB),
        ("8|4G|1G|cpu=00:01:00,mem=9G", 9 * GIB),
        ("8|1M||", 2 * GIB),
        ("|1G||", None),
    ],
)
def test_used_memory_is_that_of_the_largest_step(read, step, used):
    header = "JobID|Start|End|NTasks|MaxRSS|AveRSS|TRESUsageInTot\n"
    text = f"{header}7|{TIMES}||||\n7.batch|{TIMES}||2G||\n7.0|{TIMES}|{step}\n"
    assert read(text)[0][0].used_memory == used


def test_the_same_in_json_pasted_from_a_terminal(read):
    def memory(count):
        return [{"type": "mem", "name": "", "count": count}]

    used = {"max": memory(2 * GIB), "total": memory(9 * GIB)}
    job = {
        "job_id": 7,
        "time": {"start": TEN, "end": TEN + 3600, "elapsed": 600, "suspended": 3000},
        "tres": {"allocated": [{"type": "gres", "name": "gpu:h100", "count": 2}]},
        "steps": [{"step": {"id": "7.0"}, "tasks": {"count": 8}, "tres": {"requested": used}}],
    }
    (found,), problems = read(f"```\n$ sacct --json\n{json.dumps({'jobs': [job]})}\n$ \n```\n")
    assert (found.suspended, found.used_memory, found.tasks) == (3000, 9 * GIB, 8)
    assert (found.gpus, found.gpu_types, problems) == (2, "h100=2", [])
