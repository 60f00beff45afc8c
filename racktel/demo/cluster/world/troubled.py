"""A small site with one episode on its file system, and then some breakdowns."""

from dataclasses import dataclass, field
from random import Random

import numpy as np

from racktel.demo.cluster.world import breakdowns, file_servers, mishaps, workloads
from racktel.demo.cluster.world.breakdowns import Truth
from racktel.demo.cluster.world.file_servers import CAPACITY
from racktel.demo.cluster.world.model import (
    METADATA,
    MIB,
    NODE_CPUS,
    NODE_GPUS,
    READ,
    SLOT,
    Planted,
    SimulatedNode,
    SimulatedRun,
    SimulatedStorage,
    Site,
)

# What each should be put down to. Its number chooses a site's.
EPISODES = {
    "metadata storm": "job",
    "rebuild": "rebuild",
    "bandwidth hog": "job",
    "busy but calm": "",
    "array storm": "job",
    "server's disk fails": "device",
    "storm on a shared node": "job",
    "unlogged trouble": "unknown",
    "unseen storm on a shared node": "unknown",
}
_HARMED, _UNHARMED = 0.6, 0.9  # of a run's speed; between them either verdict is fair
_FIRST_ID = 500_000
_BREAKDOWNS = 3  # of each sort


@dataclass
class TroubledSite:
    site: Site
    episode: str
    since: float = 0.0
    until: float = 0.0
    aggressors: list[SimulatedRun] = field(default_factory=list)
    victims: list[SimulatedRun] = field(default_factory=list)
    touched: list[SimulatedRun] = field(default_factory=list)  # slowed, but only a little
    hung: SimulatedRun | None = None  # by its own fault, during the episode
    truths: dict[SimulatedRun, Truth] = field(default_factory=dict)


def make_troubled_site(seed: int, number: int, start: float) -> TroubledSite:
    chance = Random(f"troubled {seed}/{number}")
    site = Site(
        f"sick{number}",
        f"{seed}/{number}",
        interval=60,
        cgroups=chance.choice(["v2", "v2", "v1"]),
        has_hooks=chance.random() < 0.85,
        constrains_cores=chance.random() < 0.5,
        contains=True,
        detects_gpus=chance.random() < 0.6,
        has_bmcs=False,
        has_accounting=True,
        has_events=True,
    )
    troubled = TroubledSite(site, [*EPISODES][number % len(EPISODES)])
    placer = _Placer(site, chance, _FIRST_ID + 100 * number)
    unfazed = _stage_episode(troubled, placer, chance, start)
    later = max(run.end for run in site.runs) + 1800
    for cases in breakdowns.HARMFUL, breakdowns.LOOK_ALIKES:
        for turn in range(_BREAKDOWNS):
            case = cases[(number * _BREAKDOWNS + turn) % len(cases)]
            run = placer.add(
                breakdowns.run_for(case, chance), later + chance.uniform(0, 600), case.name
            )
            troubled.truths[run] = case.plant(run, chance.choice(run.tasks), chance)
    for run, speed in file_servers.settle(site, chance, unfazed).items():
        times = run.start + SLOT * np.arange(run.slots)
        during = speed[(times >= troubled.since) & (times < troubled.until)]
        if len(during) and run not in troubled.aggressors and during.mean() < _UNHARMED:
            is_clear = during.mean() <= _HARMED and len(during) * SLOT >= 300
            is_clear &= run is not troubled.hung and bool(EPISODES[troubled.episode])
            (troubled.victims if is_clear else troubled.touched).append(run)
    mishaps.add(site, chance)
    return troubled


class _Placer:
    def __init__(self, site: Site, chance: Random, first_id: int) -> None:
        self._site, self._chance, self._next_id = site, chance, first_id

    def add(
        self, run: SimulatedRun, start: float, role: str = "", beside: SimulatedRun | None = None
    ) -> SimulatedRun:
        """A run with a `role` is never out of its collectors' sight."""
        site, chance = self._site, self._chance
        run.id, self._next_id = self._next_id, self._next_id + 1
        run.submit = run.start = start
        run.user, run.program = f"sim-user{run.id % 100 + 1}", "train.py" if run.gpus else "lmp"
        run.fault = Planted(role, ()) if role else None
        for task in run.tasks:
            if beside:
                task.node = beside.tasks[0].node
            else:
                minors = chance.sample(range(NODE_GPUS), NODE_GPUS) if run.gpus else ()
                task.node = SimulatedNode(f"{site.name}-n{len(site.nodes) + 1:02}", tuple(minors))
                site.nodes.append(task.node)
            task.gpus = chance.sample(range(NODE_GPUS), run.gpus)
            task.node.work.append((run, task))
        site.runs.append(run)
        return run


def _stage_episode(
    troubled: TroubledSite, placer: _Placer, chance: Random, start: float
) -> list[SimulatedRun]:
    """Returns the runs that keep their pace however slow the file system is."""
    site, episode = troubled.site, troubled.episode
    kinds = {"rebuild": ["daos"], "server's disk fails": ["lustre", "nfs"]}
    kinds |= {
        "storm on a shared node": ["lustre"],
        "unseen storm on a shared node": ["lustre", "nfs"],
    }
    kind = chance.choice(kinds.get(episode, ["lustre", "lustre", "nfs", "daos"]))
    site.storage = storage = SimulatedStorage(kind, f"{site.name}-server", start)
    needs_stats = episode in ("storm on a shared node", "server's disk fails")
    storage.has_job_stats = kind == "lustre" and (needs_stats or chance.random() < 0.3)
    storage.has_job_stats &= not episode.startswith("unseen")
    since = troubled.since = start + 60 * chance.uniform(14, 20)
    until = troubled.until = since + 60 * (minutes := chance.uniform(6, 14))

    def spanning(
        role: str, nodes: int = 1, cpus: int = NODE_CPUS, beside: SimulatedRun | None = None
    ) -> SimulatedRun:
        began = start + chance.uniform(0, 300)
        length = (until - began) / 60 + chance.uniform(5, 10)
        return placer.add(workloads.steady(chance, nodes, cpus, 0, length), began, role, beside)

    def load(
        run: SimulatedRun, column: int, rate: float, first: float = 0, last: float = 1e18
    ) -> None:
        times = run.start + SLOT * np.arange(run.slots)
        for task in run.tasks:
            task.rates[(times >= first) & (times < last), column] += rate / len(run.tasks)

    computing = spanning("computes beside a reader", cpus=8)
    for reader in spanning("reader", 2), spanning("reader"), spanning("reader", 1, 8, computing):
        load(reader, METADATA, chance.uniform(150, 500) * len(reader.tasks))
        load(reader, READ, chance.uniform(20, 60) * MIB * len(reader.tasks))
    workloads.vary(spanning(""), chance)
    troubled.hung = hung = spanning("hangs by itself")
    hung.tasks[0].rates[int((since - hung.start + chance.uniform(-60, 200)) / SLOT) :] *= 0.001
    # The heaviest job of all on most days. It begins at any time, even with the episode.
    column = chance.choice([METADATA, READ])
    busy = spanning("busy")
    rate = chance.uniform(0.2, 0.45) * CAPACITY[int(column == READ)]
    load(busy, column, rate, chance.choice([0, 0, chance.uniform(start, until)]))
    column = READ if episode == "bandwidth hog" else METADATA
    rate = chance.uniform(1.3, 2.2) * CAPACITY[int(column == READ)]
    if episode == "array storm":
        for _ in range(3):
            task = workloads.steady(chance, 1, NODE_CPUS, 0, minutes)
            troubled.aggressors.append(placer.add(task, since + chance.uniform(0, 30), episode))
            load(task, column, rate / 3)
            task.user = "sim-user99"
    elif episode.endswith("shared node"):
        troubled.aggressors = [spanning(episode, 1, 8, spanning("computes beside it", cpus=8))]
        load(troubled.aggressors[0], column, rate, since, until)
    elif EPISODES[episode] == "job":
        troubled.aggressors = [spanning(episode, chance.randint(1, 2))]
        load(troubled.aggressors[0], column, rate, since, until)
    elif EPISODES[episode]:
        storage.troubles.append((since, until, chance.uniform(8, 25)))
        if episode == "rebuild":
            storage.rebuild = since - chance.uniform(0, 120), until
        elif episode == "server's disk fails":
            line = "md/raid:md0: Disk failure on sdk, disabling device."
            storage.kernel_lines.append((since - chance.uniform(0, 120), line))
    return [busy, *troubled.aggressors]
