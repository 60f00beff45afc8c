"""A site with slow and faulty nodes among others that only look so.

Its jobs come in rounds, and a node has at most one job in each.
"""

from dataclasses import dataclass, field
from random import Random
from typing import NamedTuple

from racktel.demo.cluster.world import lockstep, mishaps, workloads
from racktel.demo.cluster.world.lockstep import NodeCondition, ParallelProgram
from racktel.demo.cluster.world.model import (
    NODE_CPUS,
    NODE_GPUS,
    SimulatedNode,
    SimulatedProcessor,
    SimulatedRun,
    Site,
)

ROUNDS, ROUND_SECONDS = 20, 480
_NODES, _OLDER_NODES, _USERS = 16, 3, 8
_SLOWER = 0.9
_REPAIRED_AFTER = 12  # rounds
_PROGRAMS = "gmx_mpi", "lmp", "vasp_std", "wrf.exe", "a.out", "solver"
_MEMORY_ERROR = "EDAC MC1: 1 UE memory read error on CPU_SrcID#1_MC#0_Chan#2_DIMM#0"
_CORRECTED = "EDAC MC0: 1 CE memory read error on CPU_SrcID#0_MC#0_Chan#1_DIMM#0"
_PROGRAMS_XID = "NVRM: Xid (PCI:0000:10:00): 31, pid=77, name=python3, Ch 00000008"
_GPU_ERROR = "NVRM: Xid (PCI:0000:10:00): 48, pid='<unknown>', An uncorrectable double bit error"


class Ailment(NamedTuple):
    name: str
    verdict: str  # slow or faulty, while it lasts; empty for a look-alike
    since: float = 0.0
    until: float = float("inf")


@dataclass
class Fleet:
    site: Site
    start: float
    ailments: dict[SimulatedNode, Ailment] = field(default_factory=dict)

    def after(self, rounds: float) -> float:
        return self.start + rounds * ROUND_SECONDS


def make_fleet(seed: int, number: int, start: float, has_events: bool = True) -> Fleet:
    chance = Random(f"fleet/{seed}/{number}")
    site = Site(
        f"fleet{number}",
        f"fleet/{seed}/{number}",
        interval=60,
        cgroups=chance.choice(["v2", "v2", "v1"]),
        has_hooks=True,
        constrains_cores=chance.random() < 0.5,
        contains=True,
        detects_gpus=True,
        has_bmcs=False,
        has_accounting=True,
    )
    fleet = Fleet(site, start)
    maker = _Maker(fleet, chance, first_id=(number + 1) * 10_000)
    maker.plant_slowness()
    for round_number in range(ROUNDS):
        maker.add_round(round_number)
    maker.add_single_node_jobs()
    mishaps.add(site, chance)
    if has_events:
        site.has_events = True
        maker.plant_events()
    return fleet


class _Maker:
    def __init__(self, fleet: Fleet, chance: Random, first_id: int) -> None:
        self._fleet, self._site, self._chance, self._next_id = fleet, fleet.site, chance, first_id
        self._gpus = NODE_GPUS * (chance.random() < 0.2)
        self._has_counters = chance.random() < 0.5
        has_cpufreq = not self._has_counters or chance.random() < 0.7
        newer = SimulatedProcessor("Simulated CPU 2", 3.4e9, has_cpufreq, self._has_counters)
        older = newer._replace(model="Simulated CPU 1", top_hertz=chance.uniform(2.8e9, 3.1e9))
        self._nodes = [self._add_node(f"n{n + 1:02}") for n in range(_NODES)]
        self._older = chance.sample(self._nodes, _OLDER_NODES * (chance.random() < 0.6))
        self._built: dict[SimulatedNode, NodeCondition] = {}
        for node in self._nodes:
            node.processor = kind = older if node in self._older else newer
            node.gpu_minors = tuple(range(self._gpus))
            # No two chips are alike, and one with a poor heat sink throttles for a moment at times.
            self._built[node] = NodeCondition(
                kind.top_hertz,
                chance.uniform(0.98, 1.02),
                chance.uniform(0.99, 1.01),
                gpu_clocks=tuple(chance.uniform(0.98, 1.02) for _ in range(NODE_GPUS)),
                throttles=0.01 * (chance.random() < 0.1),
            )
        self._users = {
            f"sim-user{n + 1}": [
                lockstep.draw_program(name, chance) for name in chance.sample(_PROGRAMS, 2)
            ]
            for n in range(_USERS)
        }
        first = chance.randrange(_NODES - 3)
        self._favourites = self._nodes[first : first + 4]
        uneven = lockstep.draw_program("wrf.exe", chance)
        self._loyal = uneven._replace(waits="sleep", extra_work={2: 0.11}, slope=0)
        for node, name in (
            *((node, "an older kind of node") for node in self._older),
            (self._favourites[2], "one user's uneven program, on the same nodes"),
            (self._nodes[0], "always the first node"),
        ):
            fleet.ailments[node] = Ailment(name, "")

    def _add_node(self, name: str) -> SimulatedNode:
        self._site.nodes.append(SimulatedNode(f"{self._site.name}-{name}"))
        return self._site.nodes[-1]

    def _plant(self, ailment: Ailment) -> SimulatedNode:
        node = self._chance.choice([one for one in self._nodes if one not in self._fleet.ailments])
        self._fleet.ailments[node] = ailment
        return node

    def plant_slowness(self) -> None:
        causes = ["a slow GPU"] if self._gpus else ["a low clock", "a low clock", "slow memory"]
        self._plant(Ailment(self._chance.choice(causes), "slow"))
        self._plant(Ailment(causes[0], "slow", until=self._fleet.after(_REPAIRED_AFTER)))

    def _condition(self, node: SimulatedNode, now: float) -> NodeCondition:
        built, ailment = self._built[node], self._fleet.ailments.get(node)
        if not ailment or ailment.verdict != "slow" or now >= ailment.until:
            return built
        if ailment.name == "a slow GPU":
            return built._replace(gpu_clocks=(*built.gpu_clocks[1:], _SLOWER * 0.988))
        if ailment.name == "slow memory":
            return built._replace(clock=1, memory=_SLOWER)
        return built._replace(clock=_SLOWER, throttles=self._chance.choice([0, 0.2]))

    def add_round(self, number: int) -> None:
        chance, free = self._chance, [*self._nodes]
        if chance.random() < 0.35:
            self._add_job(number, "sim-loyal", self._loyal, self._favourites)
            free = [node for node in free if node not in self._favourites]
        if chance.random() < 0.5:  # a busy cluster's free nodes lie anywhere
            chance.shuffle(free)
        while free:
            size = chance.choice([3, 4, 4, 6, 8, 8, 12, 16])
            size = len(free) if len(free) - size < 3 else size
            user = chance.choices([*self._users], [1 / (n + 2) for n in range(_USERS)])[0]
            nodes, free = sorted(free[:size], key=self._nodes.index), free[size:]
            self._add_job(number, user, chance.choice(self._users[user]), nodes)

    def _add_job(
        self, number: int, user: str, program: ParallelProgram, nodes: list[SimulatedNode]
    ) -> None:
        start, minutes = self._fleet.after(number), self._chance.uniform(5.5, 7)
        conditions = [self._condition(node, start) for node in nodes]
        run = lockstep.run_of(program, conditions, self._gpus, minutes, self._chance)
        self._enter(run, user, nodes, start + self._chance.uniform(1, 20))

    def _enter(
        self, run: SimulatedRun, user: str, nodes: list[SimulatedNode], start: float
    ) -> None:
        run.id, self._next_id = self._next_id, self._next_id + 1
        run.user, run.submit, run.start = user, start, start
        for task, node in zip(run.tasks, nodes, strict=True):
            task.node, task.gpus = node, [*range(run.gpus)]
            task.cache = task.cache.clip(max=run.memory - task.need)
            node.work.append((run, task))
        self._site.runs.append(run)

    def add_single_node_jobs(self) -> None:
        """One node fails them all, for a lost mount, say. Another is held by a broken script."""
        chance, since = self._chance, self._fleet.after(ROUNDS - 3)
        broken, held = self._add_node("s1"), self._add_node("s2")
        self._fleet.ailments[broken] = Ailment("it fails every job", "faulty", since)
        self._fleet.ailments[held] = Ailment("one user's jobs all fail", "")
        users = [*self._users]
        for count in range(20):
            for node, user in (broken, users[count % 6]), (held, users[-1]):
                run = workloads.steady(chance, 1, NODE_CPUS, 0, 0.1)
                run.state, run.exit = "FAILED", (1, 0)
                self._enter(run, user, [node], since + 20 * count)

    def plant_events(self) -> None:
        chance = self._chance

        def struck(name: str, verdict: str) -> tuple[SimulatedNode, float]:
            """While a job runs there, and the collector does."""
            node = self._plant(Ailment(name, verdict))
            node.outages = []
            run, _ = chance.choice(node.work[4:-2])
            self._fleet.ailments[node] = Ailment(name, verdict, run.start + 100)
            return node, run.start + 100

        node, when = struck("a failed fan", "faulty")
        node.failed_parts["fan"] = when
        name, line = (
            ("a GPU's error", _GPU_ERROR) if self._gpus else ("a memory error", _MEMORY_ERROR)
        )
        node, when = struck(name, "faulty")
        node.kernel_lines.append((when, line))
        name, line = ("a program's Xid", _PROGRAMS_XID) if self._gpus else ("wear", _CORRECTED)
        node, when = struck(name, "")
        node.kernel_lines += [(when + 20 * repeat, line) for repeat in range(5)]
