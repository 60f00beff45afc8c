"""The site's rules: what they can say, and that every part goes by the same ones."""

import asyncio
import re

import pytest

from racktel.errors import ConfigError
from racktel.exporters.job_store import JobStoreExporter
from racktel.jobs.analysis.findings.rule import Rules
from racktel.jobs.analysis.rules_file import parse_rules
from racktel.jobs.model import Severity
from racktel.jobs.storage import kept_rules, schema
from racktel.jobs.store import JobStore
from racktel.model.batch import Batch
from racktel.testing import build
from tests.job_data import codes, job_batches, stored
from tests.jobs.advice.runs import command, ran
from tests.support import ROOT, eventually

RULES = """
findings:
  low_cpu:
    thresholds: {low_share: 0.6}
    severity: critical
    advice: Set OMP_NUM_THREADS=${SLURM_CPUS_PER_TASK}.
    link: https://docs.site.example/cpus
    except: {queues: [debug*], users: user9}
  time_overrequest: off
  memory_overrequest: {only: {accounts: [a1], queues: [bigmem]}}
  long_and_small:
    when: [runtime >= 90m and cpus < 8, max_rss < 8GiB]
    title: A small job ran for long
    severity: note
applications:
  Ours: {executables: ["our_*"], job_names: ["case*"]}
"""


@pytest.fixture
def rules(tmp_path):
    (path := tmp_path / "rules.yaml").write_text(RULES)
    return path


def reanalyse(store, *words):
    return command("jobs", "reanalyse", "--db", store.database.name, *words).stdout


def test_what_the_rules_can_say(store):
    store.kept_rules.replace(parse_rules(RULES, "rules"))
    store.add_records([ran(1, cores=2), ran(2, cores=2, queue="debug2"), ran(3, hours=2)])
    store.add_records([ran(4, cores=2, user="user9"), ran(5, account="a1")])
    store.add_records([ran(6, account="a1", queue="bigmem"), ran(7, hours=2, max_rss=None)])
    found = {job.id: codes(job) for job in store.each() if job.findings}
    assert found == {"1": ["low_cpu"], "3": ["long_and_small"], "6": ["memory_overrequest"]}
    [low], [own] = store.job("1").findings, store.job("3").findings
    assert low.severity is Severity.CRITICAL and low.advice.endswith("${SLURM_CPUS_PER_TASK}.")
    assert own.title == "A small job ran for long" and "Run time: 2 h 00 min" in own.evidence
    assert store.job("1").application == "Ours"
    assert low.link in command("jobs", "show", 1, "--db", store.database.name).stdout


@pytest.mark.parametrize(("size", "is_more"), [("64G", False), ("64GiB", False), ("64GB", True)])
def test_a_size_may_be_written_as_for_sbatch(store, size, is_more):
    store.kept_rules.replace(parse_rules(f"findings: {{big: {{when: memory > {size}}}}}", "rules"))
    store.add_records([ran()])
    assert ("big" in codes(store.job("7"))) == is_more


def test_a_dry_run_tells_what_the_real_one_does_and_changes_nothing(store, rules):
    store.add_records([ran(1, cores=2, name="a", nodelist="n9")])
    stored(store, job_batches(cores=lambda *_: 8))
    before = [*store.each()]
    lines = reanalyse(store, "--rules", rules, "--dry-run").splitlines()
    assert "1 user1: -memory_overrequest, -time_overrequest, +low_cpu (critical)" in lines
    assert "7 user1: +low_cpu (critical)" in lines and "Of 2 jobs, 2 would change" in lines[2]
    assert [*store.each()] == before and "0 would change" in reanalyse(store, "--dry-run")
    assert "2 changed" in reanalyse(store, "--rules", rules)
    assert [codes(job) for job in store.each()] == [["low_cpu"]] * 2
    assert "0 changed" in reanalyse(store)
    assert command("jobs", "rules", "--db", store.database.name).stdout == RULES


def test_a_refused_reanalysis_keeps_the_stores_rules_and_a_real_one_says_whom_it_affects(
    store, rules
):
    store.add_records([ran()])
    where = "--db", store.database.name
    command("jobs", "reanalyse", "99", "--rules", rules, *where, status=1)
    assert command("jobs", "rules", *where).stdout == ""
    assert "all its users" in command("jobs", "reanalyse", "7", "--rules", rules, *where).stderr
    assert command("jobs", "rules", *where).stdout == RULES


def test_rules_can_be_taken_back_after_the_samples_have_gone(store, rules):
    job = stored(store, job_batches(cores=lambda host, _: 15 * (host == "n1")))
    assert codes(job) == ["idle_nodes"]
    store.expire(0, job.end + 100)
    for text, wanted in [
        ("findings: {idle_nodes: off, two: {when: nodes = 2}}", ["two"]),
        ("findings: {idle_nodes: {severity: note, advice: Other}}", ["idle_nodes"]),
        ("", ["idle_nodes"]),
    ]:
        rules.write_text(text)
        reanalyse(store, "--rules", rules)
        assert codes(store.job("7")) == wanted
    assert store.job("7") == job


def test_a_new_finding_rests_on_no_thin_figure(store):
    store.kept_rules.replace(parse_rules("findings: {calm: {when: cpu_efficiency < 99%}}", "r"))
    batches = job_batches(hosts=["n1"])
    assert "calm" not in codes(stored(store, batches[:10] + batches[-2:]))
    assert codes(stored(store, batches)) == ["calm"]


async def test_the_tier_its_replica_and_an_import_agree(tmp_path, rules, monkeypatch):
    monkeypatch.setattr(kept_rules, "_FRESH_SECONDS", 0)
    url = str(tmp_path / "jobs.db")
    first = build(JobStoreExporter, {"url": url, "rules": str(rules)})
    replica = build(JobStoreExporter, {"url": url})
    await first.start()
    await replica.start()
    try:
        with JobStore(url) as store:
            await replica.send(Batch.join(job_batches(cores=lambda *_: 8)))
            job = await asyncio.to_thread(eventually, lambda: store.job("7"))
            assert codes(job) == ["low_cpu"]
            text = "JobID|JobName|Start|End\n8|case2|1767225600|1767229600\n"
            command("jobs", "import", "-", "--db", url, input=text)
            assert store.job("8").application == "Ours"
            rules.write_text("findings: {low_cpu: {severity: grave}}")
            with pytest.raises(ConfigError, match=r"rules\.yaml:1"):
                first.validate()
            assert store.rules.text == RULES
            rules.write_text("findings: {low_cpu: off}")
            first.validate()  # as at a reload
            await asyncio.to_thread(eventually, lambda: "off}" in replica.store.rules.text)
    finally:
        await first.stop()
        await replica.stop()


def test_rules_that_name_a_missing_plugin_stop_a_reanalysis_but_no_reader(store):
    store.add_records([ran()])
    with store.database.writing() as connection:
        connection.execute(schema.site_rules.insert().values(key=1, text="findings: {swaps: off}"))
    db = "--db", store.database.name
    assert "swaps" in command("jobs", "reanalyse", *db, status=2).stderr
    assert "#SBATCH" in command("jobs", "show", 7, *db).stdout


def test_validate_takes_the_file_alone_or_with_the_tier(rules):
    assert "rules are valid" in command("validate", rules).stdout
    variables = {"RACKTEL_JOB_RULES": str(rules)}
    command("validate", "cluster", env=variables)
    rules.write_text("findings:\n  lowcpu: off\n  stall: {severity: bad}\n")
    for words, more in ((rules,), {}), (("cluster",), {"env": variables}):
        said = command("validate", *words, status=2, **more).stderr
        assert "rules.yaml:2" in said and "`low_cpu`" in said and "rules.yaml:3" in said


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("finding: {}", "did you mean `findings`"),
        ("findings: {low_cpu: {thresholds: {low_shar: 1}}}", "did you mean `low_share`"),
        ("findings: {low_cpu: {thresholds: {low_share: 25}}}", "from 0 to 1"),
        ("findings: {low_cpu: {link: 'javascript:alert(1)'}}", "https://"),
        ("findings: {low_cpu: {when: nodes > 1}}", "another code"),
        ("findings: {x: {when: node > 1}}", "did you mean `nodes`"),
        ("findings: {x: {when: nodes > 1 or cpus > 1}}", "not a condition"),
        ("findings: {x: {when: runtime > long}}", "is in s"),
        ("findings: {x: {when: cpu_efficiency < 0.2}}", "write 20%, or 0.2%"),
        ("findings: {x: {when: []}}", "expected a condition"),
        ("findings: {'a,b': {when: nodes > 1}}", "small letters"),
        ("{activity: {idle_gpu: 0.1}, findings: {idle_gpus: {thresholds: {idle_gpu: 0}}}}", "also"),
        ("applications: {A: {executables: /opt/a}}", "without its folder"),
        ("advice: {time_margin: 0.5}", "from 1 to 100"),
        ("advice: {least_users: 1}", "give a user away"),
    ],
)
def test_a_mistake_is_named(text, message):
    with pytest.raises(ConfigError, match=f"rules:1: .*{message}"):
        parse_rules(text, "rules")


def test_the_listed_defaults_and_the_manuals_examples_are_valid_rules(store):
    store.database.open()
    text = command("jobs", "rules", "--thresholds", "--applications", "--db", store.database.name)
    listed, usual = parse_rules(text.stdout, "listed"), Rules()
    assert listed.activity == usual.activity
    assert all(
        listed.by_name[name].settings == rule.settings for name, rule in usual.by_name.items()
    )
    assert listed.site.applications.table == usual.site.applications.table
    examples = re.findall(
        r"(?s)```yaml\n(# rules.*?)```", (ROOT / "docs/site-rules.md").read_text()
    )
    assert examples and all(parse_rules(example, "manual") for example in examples)
