"""The series that the `jobs` receiver reports for a job."""

from racktel.api import Metric, Readings
from racktel.jobs.node import presence
from racktel.jobs.node.gpu_owners import GpuUse
from racktel.jobs.node.tracked import EndReason, TrackedJob


def _whole(name: str, unit: str, description: str, labels: str = "") -> Metric:
    return Metric.gauge(name, unit, description, labels=labels, integer=True)


def _seconds(name: str, description: str) -> Metric:
    return Metric.counter(name, "s", description, integer=False)


INFO = _whole(
    presence.INFO, "", "1 for each job on the node", "user, uid, account, queue, name, shared"
)
START = Metric.gauge(presence.START_TIME, "s", "When it began here, in Unix time")
END = Metric.gauge(presence.END_TIME, "s", "When it ended here; in its last report only")
LATEST_END = Metric.gauge(
    "job.latest_end_time", "s", "If its end was not seen: it lies between `job.end_time` and this"
)
INTERVAL = Metric.gauge("job.report.interval", "s", "How often it is reported, to tell gaps by")
ENDED = _whole("job.ended", "", f"1 in its last report: {', '.join(EndReason)}", "reason")
RESTARTS = _whole("job.restarts", "", "How often it has been requeued, if a hook was told of any")
EXIT_STATUS = _whole("job.exit.status", "", "Its exit status, as the epilog was told")
EXIT_SIGNAL = _whole("job.exit.signal", "", "The signal that ended it, or 0")
NODE_SHARE = Metric.gauge(presence.NODE_SHARE, "1", "Its part of all active jobs' CPUs here")
NODE_TIME = _seconds("job.node.time", "That part, summed over time")
SHARED_TIME = _seconds(
    "job.shared.time", "How long the node has had other jobs too, if it ever has"
)
SUSPENDED = _whole("job.suspended", "", "1 while it is suspended")
SUSPENDED_TIME = _seconds("job.suspended.time", "How long it has been suspended")
UNWATCHED_TIME = _seconds("job.unwatched.time", "How long other jobs could pass unseen, if ever")
CPU_TIME = _seconds("job.cpu.time", "CPU time since it began")
ESTIMATED_CPU = Metric.gauge(
    "job.cpu.estimated_time",
    "s",
    "How far that may be off, if it ended with others or was seen late",
)
CPU_COUNT = _whole("job.cpu.count", "{cpu}", "CPUs that it was given here")
NODE_COUNT = _whole("job.node.count", "{node}", "Nodes that it was given in all, if Slurm said so")
MEMORY = _whole("job.memory.usage", "By", "Memory, less the page cache")
CACHE = _whole("job.memory.cache", "By", "Its cache, which the kernel takes back when needed")
PEAK = _whole("job.memory.peak", "By", "The most that it has needed, less the cache")
KERNEL_PEAK = _whole("job.memory.kernel_peak", "By", "The most that it has held, with the cache")
LIMIT = _whole("job.memory.limit", "By", "The most that it may use")
POSSIBLE_PEAK = _whole(
    "job.memory.possible_peak",
    "By",
    "What it may have needed in its last moments, if more than its peak",
)
OOM_KILLS = Metric.counter("job.memory.oom_kills", "{process}", "Processes killed for memory")
IO = Metric.counter("job.io", "By", "Traffic to local block devices", labels="direction")
GPU_COUNT = _whole("job.gpu.count", "{gpu}", "GPUs or MIG slices that it was given or uses here")
GPU_INFO = _whole("job.gpu.info", "", "1 for each of those", "gpu, uuid")
GPU_USE = Metric.gauge("job.gpu.utilization", "1", "Share of time busy, 0 to 1", labels="gpu")
GPU_MEMORY = _whole("job.gpu.memory.usage", "By", "GPU memory", "gpu")
EXECUTABLE = Metric.gauge(
    "job.executable.seen_time",
    "s",
    "CPU time that was seen of each of its busiest programs",
    labels="executable",
)

METRICS = (
    *(INFO, START, END, LATEST_END, INTERVAL, ENDED, RESTARTS, EXIT_STATUS, EXIT_SIGNAL),
    *(NODE_SHARE, NODE_TIME, SUSPENDED, SUSPENDED_TIME, CPU_TIME, ESTIMATED_CPU, CPU_COUNT),
    *(NODE_COUNT, MEMORY, CACHE, PEAK, KERNEL_PEAK, LIMIT, OOM_KILLS, IO, UNWATCHED_TIME),
    POSSIBLE_PEAK,
    *(GPU_COUNT, GPU_INFO, GPU_USE, GPU_MEMORY, EXECUTABLE, SHARED_TIME),
)


def report(readings: Readings, job: TrackedJob, gpus: list[GpuUse] | None) -> None:
    labels = dict(sorted(job.facts.labels.items()))
    readings.add(INFO, 1, **labels | {"shared": "true" if job.shared else "false"})
    readings.add(START, job.start)
    readings.add(RESTARTS, job.facts.restarts or None)
    readings.add(CPU_TIME, job.cpu)
    readings.add(ESTIMATED_CPU, job.estimated_cpu or None)
    readings.add(CPU_COUNT, job.cpus)
    readings.add(NODE_COUNT, job.facts.nodes or None)
    readings.add(MEMORY, job.memory)
    if job.memory is not None and job.memory_mark:
        readings.add(CACHE, job.memory_mark.cache)
    readings.add(PEAK, job.peak)
    readings.add(KERNEL_PEAK, job.kernel_peak)
    readings.add(LIMIT, job.limit)
    readings.add(NODE_SHARE, job.share)
    if job.ending != EndReason.REBOOT:  # or a counter could fall back to what was last saved
        readings.add(NODE_TIME, job.node_time)
        readings.add(SHARED_TIME, job.shared_time or None)
        readings.add(UNWATCHED_TIME, job.unwatched_time or None)
        readings.add(OOM_KILLS, job.oom_kills)
        if job.cgroup:
            readings.add(SUSPENDED, int(job.is_suspended))
            readings.add(SUSPENDED_TIME, job.suspended_time)
    for direction, size in zip(("read", "write"), job.io or (), strict=False):
        readings.add(IO, size, direction=direction)
    if job.end is not None:
        _report_end(readings, job)
    elif gpus is not None:
        readings.add(GPU_COUNT, len(gpus))
        for gpu, utilization, memory in gpus:
            readings.add(GPU_INFO, 1, gpu=gpu.name, uuid=gpu.uuid)
            readings.add(GPU_USE, utilization, gpu=gpu.name)
            readings.add(GPU_MEMORY, memory, gpu=gpu.name)


def _report_end(readings: Readings, job: TrackedJob) -> None:
    readings.add(END, job.end)
    readings.add(LATEST_END, job.latest_end)
    readings.add(POSSIBLE_PEAK, job.possible_peak)
    if job.ending:
        readings.add(ENDED, 1, reason=job.ending.value)
    if job.facts.exit:
        readings.add(EXIT_STATUS, job.facts.exit[0])
        readings.add(EXIT_SIGNAL, job.facts.exit[1])
