"""Holds the nodes' verdicts against what was planted in a fleet, after each round of jobs."""

from collections.abc import Iterator

from racktel.demo.cluster.clock import wall_clock
from racktel.demo.cluster.feeding import record_of
from racktel.demo.cluster.world import processors
from racktel.demo.cluster.world.fleet import ROUNDS, Ailment, Fleet
from racktel.demo.cluster.world.model import CPU, GPU, WRITE, SimulatedRun, Site, Task
from racktel.jobs.store import JobStore
from racktel.jobs.tracks import END, START, Channel, Samples

NODE_CHECKS: tuple[str, ...] = "nodes", "repairs", "innocence"
_SKEW_SECONDS = 300  # by which a node's clock may put an event before its time
_SOUND = Ailment("a sound node", "")


def node_cases(store: JobStore, fleet: Fleet) -> Iterator[tuple[str, str, bool, str]]:
    """A check, a subject, whether it is right, and what was said."""
    moments = [fleet.after(rounds) for rounds in range(1, ROUNDS + 1)]
    said = {now: {one.host: one for one in store.nodes(now=now)} for now in moments}
    for node in fleet.site.nodes:
        name, verdict, since, until = fleet.ailments.get(node, _SOUND)
        history = {now: nodes[node.name] for now, nodes in said.items() if node.name in nodes}
        last = history[moments[-1]]
        detail = f"{node.name}: {last.verdict}. {last.evidence}"
        if verdict and until > moments[-1]:
            kind = node.processor
            sensors = f", {'with' if kind.has_counters else 'no'} counters" if kind else ""
            yield "nodes", name + sensors * (verdict == "slow"), last.verdict == verdict, detail
        elif verdict:
            was_found = any(one.verdict == verdict for one in history.values())
            subject = f"{name}, {'found' if was_found else 'not found'} before its repair"
            yield "repairs", subject, last.verdict not in ("slow", "faulty"), detail
        accused = [
            f"{node.name}: {one.verdict}. {one.evidence}"
            for now, one in history.items()
            if one.verdict in ("slow", "faulty")
            and (one.verdict != verdict or now < since - _SKEW_SECONDS)
        ]
        yield (
            "innocence",
            "no other verdict" if verdict else name,
            not accused,
            "".join(accused[:1]),
        )


def feed_directly(store: JobStore, site: Site) -> None:
    """Without the nodes' receivers, which is far quicker, but brings no events or mishaps."""
    with wall_clock() as clock:
        clock.now = max(run.end for run in site.runs)
        samples = [_samples(site, run, task) for run in site.runs for task in run.tasks]
        store.add_samples(samples, {(node.name, site.name): clock.now for node in site.nodes})
        store.add_records([record_of(site, run) for run in site.runs])
        store.settle()


def _samples(site: Site, run: SimulatedRun, task: Task) -> Samples:
    node, found = task.node, Samples(str(run.id), site.name, task.node.name)
    found.add(START, run.start)
    found.add(END, run.end, run.end)
    ticks = range(int(run.start // site.interval + 1) * site.interval, int(run.end), site.interval)
    for now in run.start, *ticks, run.end:
        done, rates = task.done(now - run.start), task.rates[task.slot(now - run.start)]
        values = {Channel("job_cpu"): done[CPU], Channel("job_cpus"): run.cpus}
        if kind := node.processor:
            cycles, instructions, throttles = processors.counted(node, now)
            values[Channel("cpu_model", kind.model)] = 1
            values[Channel("lustre_write")] = done[WRITE]
            values[Channel("job_executable", run.program)] = done[CPU]
            if kind.has_cpufreq and now in ticks:
                values[Channel("cpu_clock")] = processors.cpu_hertz(node, now)
                values[Channel("throttles")] = throttles
            if kind.has_counters:
                values |= {Channel("cycles"): cycles, Channel("instructions"): instructions}
            for gpu in task.gpus if now in ticks else ():
                values[Channel("job_gpu", str(gpu))] = rates[GPU + gpu]
                values[Channel("gpu_clock", str(gpu))] = processors.gpu_hertz(node, gpu, now)
        for channel, value in values.items():
            found.add(channel, now, float(value))
    return found
