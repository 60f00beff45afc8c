"""`python -m racktel.demo.cluster.following`: simulated users paste racktel's advice."""

import sys
import tempfile
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from random import Random

import click

from racktel.demo.cluster.feeding import feed
from racktel.demo.cluster.playing import play
from racktel.demo.cluster.world import campaigns
from racktel.demo.cluster.world.model import NODE_GPUS, SimulatedNode, SimulatedRun, Site
from racktel.jobs.store import JobStore

_START, _DAY = 1_767_225_600, 86400  # 2026-01-01


@dataclass
class WasteTally:
    """By the simulator's books, for the same work under one kind of request."""

    waste: dict[str, float] = field(default_factory=lambda: defaultdict(float))
    ended_at_a_limit: int = 0

    def add(self, run: SimulatedRun) -> None:
        self.ended_at_a_limit += run.state != "COMPLETED"
        for name, amount in campaigns.waste_of(run).items():
            self.waste[name] += amount


@dataclass
class Trial:
    runs: int = 0  # that came after some advice
    stubborn: WasteTally = field(default_factory=WasteTally)
    advised: WasteTally = field(default_factory=WasteTally)
    harmed: list[str] = field(default_factory=list)  # ended at a limit only for following it


def follow_advice(
    store: JobStore, seed: int, users: int, turns: int, sampled: bool, spread: float = 1.0
) -> Trial:
    """Each user runs a job a day, and pastes its advice into the script, from the first on."""
    chance, trial = Random(seed), Trial()
    every = [campaigns.make_campaign(chance, number, spread) for number in range(users)]
    scripts = [campaign.script for campaign in every]
    for turn in range(turns):
        site = Site("sim", f"{seed}/{turn}", 60, "v2", True, True, True, True, False, True)
        for place, (campaign, script) in enumerate(zip(every, scripts, strict=True)):
            work = campaigns.draw_work(campaign, chance, turn)
            run = campaigns.run_work(campaign, work, script)
            run.id, run.name = 1 + turn * users + place, f"{campaign.name}{turn}"
            _place(site, run, _START + turn * _DAY + chance.uniform(0, 60))
            if turn:
                unadvised = campaigns.run_work(campaign, work, campaign.script)
                trial.runs += 1
                trial.advised.add(run)
                trial.stubborn.add(unadvised)
                if run.state != "COMPLETED" and unadvised.state == "COMPLETED":
                    trial.harmed.append(f"job {run.id}, its user's run {turn + 1}: {run.state}")
        feed(store, site, play(site) if sampled else [])
        for place, run in enumerate(site.runs):
            if (job := store.job(str(run.id))) and (advice := store.guidance(job).advice):
                scripts[place] = scripts[place].with_lines(advice.lines)
    return trial


def _place(site: Site, run: SimulatedRun, start: float) -> None:
    run.submit = run.start = start
    for task in run.tasks:
        minors = tuple(range(NODE_GPUS)) if run.gpus else ()
        task.node = SimulatedNode(f"sim-{len(site.nodes) + 1:03}", minors)
        task.gpus = [*range(run.gpus)]
        task.node.work.append((run, task))
        site.nodes.append(task.node)
    site.runs.append(run)


@click.command()
@click.option("--users", type=click.IntRange(1, 10_000), default=100, show_default=True)
@click.option("--runs", type=click.IntRange(2, 60), default=10, help="Of each user.")
@click.option("--seed", type=int, default=1)
@click.option("--samples", is_flag=True, help="Run the nodes' collectors too, not only accounting.")
@click.option("--spread", type=click.FloatRange(0, 5), default=1.0, help="Widens how runs differ.")
@click.option("--keep", type=click.Path(dir_okay=False), help="Leave the job store in this file.")
def main(users: int, runs: int, seed: int, samples: bool, spread: float, keep: str) -> None:
    """Compares the same work with and without advice. Exits 1 if the advice ended a job."""
    if keep and Path(keep).exists():
        raise click.UsageError(f"{keep} exists")
    with tempfile.TemporaryDirectory() as scratch, JobStore(keep or f"{scratch}/jobs.db") as store:
        trial = follow_advice(store, seed, users, runs, samples, spread)
    click.echo(f"{f'{trial.runs:,} simulated runs':32}{'as written':>12}{'as advised':>12}")
    for name, amount in trial.stubborn.waste.items():
        click.echo(f"{f'wasted {name}':32}{amount:12,.0f}{trial.advised.waste[name]:12,.0f}")
    ended = trial.stubborn.ended_at_a_limit, trial.advised.ended_at_a_limit
    click.echo("{:32}{:12,}{:12,}".format("ran out of memory or time", *ended))
    click.echo(f"{'of those, only when advised':44}{len(trial.harmed):12,}")
    for line in trial.harmed:
        click.echo(f"  {line}")
    sys.exit(bool(trial.harmed))


if __name__ == "__main__":
    main()
