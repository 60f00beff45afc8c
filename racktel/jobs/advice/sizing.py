"""Works out the next run's request from a job and its owner's comparable runs.

A cut rests on runs that finished and were well measured, of which the job must be one. Any
comparable run, however it ended and however little was seen of it, can stand in its way.
"""

import math
import re
import statistics
from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple

from racktel.jobs.advice.model import Advice, ResourceAdvice
from racktel.jobs.advice.settings import AdviceSettings, QueueLimits
from racktel.jobs.model import Basis, Demand, Job
from racktel.jobs.units import counted, duration, number, size

MIB, GIB = 2**20, 2**30

_WORTH_CUTTING = 0.8  # of what it was given
_TIGHT = 0.9  # a run that needed this much of a limit gets more
_TIGHT_IF_UNEVEN = 2 / 3  # or this much, if its like differ enough to pass the limit one day
_AFTER_A_LIMIT = 2.0  # nobody knows how much more it would have needed
_UNSEEN_PEAKS = 1.25  # accounting reads memory only now and then
_SPARE_MEMORY, _SPARE_SECONDS = 256 * MIB, 1800.0  # a stall of storage hits short runs hardest
_SERIAL = 1.1  # busy cores, at most
_OVER_PEAK_CORES, _OVER_MEAN_CORES = 1.2, 1.5
# How much a user's runs are taken to differ until they show it themselves, as the standard
# deviation of the logarithm; how many runs that belief counts for; and how far out a limit lies.
_MEMORY_SPREAD, _TIME_SPREAD, _BELIEF_RUNS, _DEVIATIONS = 0.14, 0.2, 3, 5.0
_WIDE_MARGIN, _WIDEST_MARGIN = 3.0, 8.0
_ENOUGH_RUNS = 3
_MAY_BE_REFUSED = " If the queue gives less, ask for the most that it gives."
_GPU_TYPE = re.compile(r"[\w.-]{1,64}", re.ASCII)


class PastRun(NamedTuple):
    job: Job
    demand: Demand
    finished: bool  # it did all of its work
    is_alike: bool = True  # else only its request and application are the job's: it can only raise

    @property
    def ran_out_of_memory(self) -> bool:
        return self.job.state == "OUT_OF_MEMORY" or self.has("out_of_memory")

    @property
    def memory_given(self) -> float:
        return (self.job.memory or 0) / (self.job.nodes or 1)

    @property
    def mean_cores(self) -> float:
        """On its busiest node, if all the work was there."""
        mean = self.job.metrics.get("cpu_seconds", 0) / (self.job.runtime or math.inf)
        return min(mean, self.demand.cores or mean)

    def has(self, code: str) -> bool:
        findings = self.job.standard_findings or self.job.findings
        return any(code in (one.code, *one.explains) for one in findings)


def advise(
    run: PastRun, others: Sequence[PastRun], settings: AdviceSettings, whole_node: bool | None
) -> Advice:
    """`whole_node` says whether its memory came with its nodes; None is that it may have."""
    sizing = _Sizing(run, others, settings, whole_node)
    cpus = sizing.cpus()
    requests = cpus, sizing.memory(), sizing.time(), *([sizing.gpus()] if run.job.gpus else [])
    lines = tuple(f"#SBATCH {option}" for request in requests for option in request.options)
    return Advice(requests, 1 + len(others), lines)


class _Sizing:
    def __init__(
        self, run: PastRun, others: Sequence[PastRun], settings: AdviceSettings, whole: bool | None
    ) -> None:
        self._run, self._job, self._every = run, run.job, [run, *others]
        self._settings, self._whole_node = settings, whole
        self._limits = settings.queues.get(run.job.queue) or QueueLimits()
        self._sound = [one for one in self._every if one.is_alike and not self._doubt(one)]
        self._cores: int | None = None  # on a node, if fewer are advised

    def _doubt(self, run: PastRun) -> str:
        """Why it justifies no cut."""
        if not run.finished:
            return "It did not finish, so what it needs is not known."
        if (run.job.runtime or 0) < self._settings.shortest:
            return "It was too short to go by."
        return ""

    def _among(self, what: str) -> str:
        count = len(self._every)
        return "It" if count == 1 else f"The {what} of {count:,} similar runs"

    def cpus(self) -> ResourceAdvice:
        job, demand = self._job, self._run.demand

        def keep(reason: str) -> ResourceAdvice:
            return ResourceAdvice("cpus", job.cpus, None, (), reason)

        if doubt := self._doubt(self._run):
            return keep(doubt)
        if job.gpus:
            return keep("Fewer could keep its GPUs waiting, which cost more.")
        if not job.cpus or not (needed := _cores_needed(self._run)):
            return keep("Too little was seen of its CPU use.")
        nodes, tasks = job.nodes or 1, demand.tasks or 0
        used = max(one.demand.nodes or nodes for one in self._every)
        if used < nodes and tasks <= 1:
            reason = f"Only {used:,} of {nodes:,} nodes were used. Or start the program on all."
            return ResourceAdvice(
                "cpus", job.cpus, job.cpus // nodes * used, (f"--nodes={used}",), reason
            )
        needed = max(needed, *(_cores_needed(one) or one.mean_cores for one in self._every))
        seen = f"It kept {number(self._run.mean_cores)} of {job.cpus / nodes:g} CPU"
        seen += "s" * (job.cpus != nodes) + " busy" + " on a node" * (nodes > 1)
        if not tasks and nodes == 1:
            tasks = 1
        if not tasks or tasks % nodes or job.cpus % tasks:
            return keep(f"{seen}, but how its tasks share them is not known.")
        each = math.ceil(needed / (tasks // nodes))
        if each * tasks > job.cpus / 2:
            return keep(f"{seen}.")
        self._cores = each * tasks // nodes
        if self._slowed() >= _TIGHT * (self._limits.time or math.inf):
            self._cores = None
            return keep(f"{seen}, but with fewer it might not end within the queue's limit.")
        options = f"--ntasks={tasks}", f"--cpus-per-task={each}"
        reason = f"{seen}. If it should run in parallel, mend that instead."
        return ResourceAdvice("cpus", job.cpus, each * tasks, options, reason)

    def memory(self) -> ResourceAdvice:
        run, given = self._run, self._run.memory_given

        def ask(amount: float, reason: str) -> ResourceAdvice:
            amount = min(
                _round_up(amount, _memory_step), max(self._limits.memory or math.inf, given)
            )
            return ResourceAdvice("memory", given, amount, (_memory_option(amount),), reason)

        def keep(reason: str) -> ResourceAdvice:
            if given and self._cores:  # where memory comes with each CPU, it would go with them
                return ResourceAdvice("memory", given, given, (_memory_option(given),), reason)
            return ResourceAdvice("memory", given or None, None, (), reason)

        if not given:
            warning = " If it comes with each CPU, fewer will bring less: set --mem."
            return keep("Its memory limit is not known." + warning * bool(self._cores))
        most = max(map(_memory_reached, self._every))
        is_full = self._whole_node or given >= (self._limits.memory or math.inf)
        if run.ran_out_of_memory:
            if is_full:
                return keep("It ran out of all the memory that a node has. Use more nodes.")
            reason = f"It ran out of its {size(given)}. If no node has this much, use more nodes."
            return ask(max(_AFTER_A_LIMIT * given, most * self._settings.memory_margin), reason)
        seen = f"{self._among('largest')} needed {size(most)} of {size(given)} on a node"
        if any(one.ran_out_of_memory and one.memory_given >= given for one in self._every):
            return keep("A similar run ran out of memory with as much.")
        measured = [one.demand for one in self._sound if one.demand.memory]
        needs = [one.memory or 0 for one in measured]
        if _is_tight(needs, most, given) and self._whole_node is False and not is_full:
            # Accounting's sum over tasks can pass the limit though the job never did.
            if run.demand.is_memory_sampled or most <= given:
                margin = max(self._settings.memory_margin, 1 / _TIGHT_IF_UNEVEN)
                caveat = "" if self._limits.memory else _MAY_BE_REFUSED
                return ask(most * margin, f"{seen}, which is close.{caveat}")
        if doubt := self._doubt(run):
            return keep(doubt)
        if not run.demand.memory:
            return keep("Too little was seen of its memory.")
        if self._whole_node is not False and not self._cores:
            return keep(
                f"{seen}, which {'comes' if self._whole_node else 'may come'} with the node."
            )
        wanted = _safe(needs, most, self._settings.memory_margin, _MEMORY_SPREAD) + _SPARE_MEMORY
        if 2 * sum(one.is_memory_sampled for one in measured) <= len(measured):
            wanted *= _UNSEEN_PEAKS
            seen += ", by accounting, which can miss a brief peak"
        seen += f".{_why_so_wide(needs, most, min(wanted, given))}"
        is_cut = _round_up(wanted, _memory_step) <= _WORTH_CUTTING * given
        return ask(wanted, seen) if is_cut else keep(seen)

    def time(self) -> ResourceAdvice:
        """After `cpus`, since fewer of them may take longer."""
        job, given = self._job, self._job.time_limit
        ceiling = max(self._limits.time or math.inf, given or 0)

        def keep(reason: str) -> ResourceAdvice:
            return ResourceAdvice("time", given, None, (), reason)

        def ask(seconds: float, reason: str) -> ResourceAdvice:
            seconds = min(_round_up(seconds, _time_step), ceiling)
            return ResourceAdvice(
                "time", given, seconds, (f"--time={_slurm_time(seconds)}",), reason
            )

        if not given:
            warning = " With fewer CPUs it may take longer: leave room in --time."
            return keep("Its time limit is not known." + warning * bool(self._cores))
        longest = max(self._times().values())
        can_rise = given < ceiling
        margin = self._settings.time_margin
        if job.state == "TIMEOUT":
            if self._run.has("stall"):
                return keep("It hung until its limit, so more time would not help.")
            if not can_rise:
                return keep("It ran out of all the time that the queue gives. Write checkpoints.")
            reason = (
                f"It ran out of its {duration(given)}. If the queue gives less, use checkpoints."
            )
            return ask(max(_AFTER_A_LIMIT * given, longest * margin), reason)
        seen = f"{self._among('longest')} took {duration(longest)} of {duration(given)}"
        slowed, caveat = self._slowed(), "" if self._limits.time else _MAY_BE_REFUSED
        ran_out = [one.job for one in self._every if one.job.state == "TIMEOUT"]
        if any((one.time_limit or given) >= given for one in ran_out) and not self._cores:
            return keep("A similar run ran out of time with as much.")
        needs = [one.job.runtime or 0 for one in self._sound]
        if _is_tight(needs, max(longest, slowed), given) and can_rise:
            why = "with fewer CPUs it may take longer" if slowed > longest else "that is close"
            wanted = max(longest * margin, slowed / _TIGHT**2, given)
            return ask(wanted, f"{seen}, and {why}.{caveat}")
        if doubt := self._doubt(self._run):
            return keep(doubt)
        wanted = _safe(needs, longest, margin, _TIME_SPREAD) * max(slowed / longest, 1)
        wanted += _SPARE_SECONDS
        if self._cores and slowed > longest and wanted > given and can_rise:
            return ask(wanted, f"{seen}, and with fewer CPUs it may take longer.{caveat}")
        seen += f".{_why_so_wide(needs, longest, min(wanted, given) - _SPARE_SECONDS)}"
        is_cut = _round_up(wanted, _time_step) <= _WORTH_CUTTING * given
        return ask(wanted, seen) if is_cut else keep(seen)

    def _times(self) -> Counter[str]:
        """By id. A requeued job may have carried on from a checkpoint, so its runs add up."""
        times: Counter[str] = Counter()
        for one in self._every:
            times[one.job.id] += math.ceil(one.job.runtime or 0)
        return times

    def _slowed(self) -> float:
        """The longest that a run with more CPUs than the next can take on as few.

        At worst its work came in bursts that used all of them. Those then take their CPU time
        divided by the CPUs that are left. Samples do not rule that out, as each is a mean too.
        """
        cores = self._cores or _cpus_on_a_node(self._job)
        if sum(_cpus_on_a_node(one.job) <= cores for one in self._sound) >= _ENOUGH_RUNS:
            return 0.0
        return max(
            (
                (one.job.runtime or 0) * (1 + one.mean_cores * (1 / cores - 1 / had))
                for one in self._every
                if (had := _cpus_on_a_node(one.job)) > cores > 0
            ),
            default=0.0,
        )

    def gpus(self) -> ResourceAdvice:
        job, demand = self._job, self._run.demand

        def keep(reason: str) -> ResourceAdvice:
            return ResourceAdvice("gpus", job.gpus, None, (), reason)

        nodes = job.nodes or 1
        if doubt := self._doubt(self._run):
            return keep(doubt)
        if demand.gpus is None:
            return keep("Too little was seen of its GPUs.")
        used = max(map(_gpus_needed, self._every))
        if not used:
            return keep("No GPU was used. Make the program use one, or take a queue without.")
        seen = f"{self._among('busiest')} used {used} of {counted((job.gpus or 0) // nodes, 'GPU')}"
        seen += " on a node." if nodes > 1 else "."
        if used * nodes >= (job.gpus or 0):
            return keep(seen)
        kind = f"{demand.gpu_type}:" if _GPU_TYPE.fullmatch(demand.gpu_type) else ""
        return ResourceAdvice("gpus", job.gpus, used * nodes, (f"--gres=gpu:{kind}{used}",), seen)


def _cpus_on_a_node(job: Job) -> float:
    return (job.cpus or 0) / (job.nodes or 1)


def _cores_needed(run: PastRun) -> float | None:
    """On a node. Accounting has only a mean, and misses work that was killed or run by ssh."""
    job, peak = run.job, run.demand.cores
    if peak is not None:
        return 1.0 if peak <= _SERIAL else peak * _OVER_PEAK_CORES
    coverage = job.coverage.get("cpu_efficiency")
    is_whole = coverage and coverage.source is Basis.ACCOUNTING and job.state == "COMPLETED"
    if not is_whole or job.nodes != 1:
        return None
    return 1.0 if run.mean_cores <= 1.02 else run.mean_cores * _OVER_MEAN_CORES


def _gpus_needed(run: PastRun) -> int:
    """On a node. A run that did its work unseen may have used all that it had."""
    if run.demand.gpus is not None:
        return run.demand.gpus
    return math.ceil((run.job.gpus or 0) / (run.job.nodes or 1)) if run.finished else 0


def _memory_reached(run: PastRun) -> float:
    figures = (run.job.metrics.get(name, 0) * GIB for name in ("mem_hwm", "max_rss"))
    seen = run.demand.memory or max(figures)
    return max(seen, run.memory_given) if run.ran_out_of_memory else seen


def _safe(needs: Sequence[float], most: float, margin: float, usual_spread: float) -> float:
    """What the next run is most unlikely to pass. The fewer and the less alike, the higher."""
    logs = [math.log(max(need, 1)) for need in needs]
    squares = statistics.pvariance(logs) * len(logs) + _BELIEF_RUNS * usual_spread**2
    spread = math.sqrt(squares / (len(logs) - 1 + _BELIEF_RUNS) * (1 + 1 / len(logs)))
    bound = math.exp(statistics.fmean(logs) + _DEVIATIONS * spread)
    return max(most * margin, min(bound, most * _WIDEST_MARGIN))


def _why_so_wide(needs: Sequence[float], most: float, limit: float) -> str:
    if limit < _WIDE_MARGIN * most:
        return ""
    if len(needs) < _ENOUGH_RUNS:
        return " Until there are more runs to go by, the margin is wide."
    return " The runs differ, so the margin is wide." * (max(needs) > 1.25 * min(needs))


def _is_tight(needs: Sequence[float], most: float, given: float) -> bool:
    is_uneven = len(needs) > 1 and _safe(needs, most, 1, 0) > given
    return most >= (_TIGHT_IF_UNEVEN if is_uneven else _TIGHT) * given


def _round_up(amount: float, step_for: Callable[[float], int]) -> float:
    step = step_for(amount)
    return math.ceil(amount / step) * step


def _memory_step(amount: float) -> int:
    return 256 * MIB if amount < 4 * GIB else GIB


def _time_step(seconds: float) -> int:
    return 300 if seconds < 3600 else 900 if seconds < 6 * 3600 else 3600


def _memory_option(amount: float) -> str:
    mib = math.ceil(amount / MIB)
    return f"--mem={mib}M" if mib % 1024 else f"--mem={mib // 1024}G"


def _slurm_time(seconds: float) -> str:
    days, minutes = divmod(math.ceil(seconds / 60), 1440)
    return f"{days}-" * bool(days) + f"{minutes // 60:02}:{minutes % 60:02}:00"
