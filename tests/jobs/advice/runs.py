"""Runs as accounting has them, and the advice that they get."""

from click.testing import CliRunner

from racktel.cli.main import main
from racktel.demo.cluster.world.campaigns import Script
from tests.job_data import GIB, record

HOUR, DAY = 3600, 86400


def ran(id="7", hours=1.0, gib=4.0, cores=3.9, day=0, **fields):
    """One task with 4 CPUs and 64 GiB for a day, unless `fields` say otherwise."""
    usual = {"user": "user1", "name": "case1", "queue": "batch", "cpus": 4, "memory": 64 * GIB}
    usual |= {"time_limit": DAY, "tasks": 1, "cpu_seconds": cores * hours * HOUR}
    usual |= {"max_rss": int(gib * GIB), "used_memory": int(gib * GIB)}
    return record(str(id), day * DAY, day * DAY + hours * HOUR, **usual | fields)


def advice_for(store, id="7"):
    return store.guidance(store.job(id)).advice


def next_script(store, id="7"):
    """What the job would ask for on each node, once its lines are pasted."""
    job = store.job(id)
    each = (total // job.nodes for total in (job.cpus, job.gpus or 0, job.memory))
    return Script(job.nodes, *each, job.time_limit or 0).with_lines(advice_for(store, id).lines)


def command(*words, status=0, **more):
    result = CliRunner().invoke(main, [str(word) for word in words], catch_exceptions=False, **more)
    assert result.exit_code == status, result.output
    return result
