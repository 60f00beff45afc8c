"""What tells one node's speed from another's. It has no plot: it serves `racktel jobs nodes`."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

from racktel.jobs.signals.declaration import (
    Feed,
    JobSignal,
    condition,
    counter,
    label_is,
    last_word,
    level,
)

if TYPE_CHECKING:
    from racktel.jobs.analysis.curves import Curve
    from racktel.jobs.analysis.host import HostCurves

_WORKING_GPU = 0.3


def _slowest_gpu_clock(host: HostCurves) -> Curve | None:
    """A GPU that idles slows down too, so as many count as the job kept at work."""
    clocks = sorted(host.members("gpu_clock").values(), key=lambda clock: -clock.mean)
    working = sum(gpu.mean >= _WORKING_GPU for gpu in host.gpus.values())
    return clocks[working - 1] if 0 < working <= len(clocks) else None


def _in_a_busy_second(quantity: str) -> Callable[[HostCurves], Curve | None]:
    """A curve whose mean is that. A job's ends fall between a node's samples, and are left out."""

    def curve(host: HostCurves) -> Curve | None:
        counted, cpu = host.get(quantity), host.get("job_cpu") or host.sum("cpu_user", "cpu_other")
        if not counted or not cpu or counted.total <= 0:
            return None
        ends = counted.times[[1, -2] if len(counted.times) > 3 else [0, -1]]
        events, busy = (np.ptp(np.interp(ends, one.times, one.totals)) for one in (counted, cpu))
        return counted.scaled(events / busy / counted.mean) if busy > 0 else None

    return curve


def hardware_of(host: HostCurves) -> str:
    """Nodes are each other's peers only if this is the same."""
    # The highest clock stands in for the model, but falls if a node has lost its turbo.
    cpu = sorted(host.labels("cpu_model")) or host.last("cpu_top_clock")
    return repr((cpu, host.last("node_cpus"), sorted(host.labels("gpu_model")), len(host.gpus)))


PACE = JobSignal(
    "pace",
    "The node's pace",
    "",
    quantities=[
        level("cpu_clock", Feed("node_cpu_scaling_frequency_hertz", mean=True)),
        level("gpu_clock", Feed("gpu.clock", where=label_is("domain", "sm"), by="gpu")),
        condition(counter("gpu_throttled", Feed("DCGM_FI_DEV_THERMAL_VIOLATION", 1e-9))),
        last_word("cpu_model", Feed("system.cpu.info", by="model")),
        last_word(
            "cpu_top_clock", Feed("node_cpu_frequency_max_hertz", where=label_is("cpu", "0"))
        ),
        last_word("gpu_model", Feed("gpu.info", by="model")),
    ],
    more_curves={
        "slowest_gpu_clock": _slowest_gpu_clock,
        "busy_cycles": _in_a_busy_second("cycles"),
        "busy_instructions": _in_a_busy_second("instructions"),
    },
    plotted=False,
)

SIGNALS = (PACE,)
