"""The demo's slow node. Its jobs' ranks spin while they wait, so each of them looks healthy."""

import random

from racktel.demo.demo_job import DemoJob
from racktel.engine.polling.readings import Readings
from racktel.model.series import Metric

_RACK, _SLOW_NODE = "94", 3
_HERTZ, _SLOWER = 2.9e9, 0.89
_NAMES = "gromacs-run", "lammps-run", "wrf-run", "vasp-run", "namd-long", "cp2k-run"

JOBS_ON_A_SLOW_NODE = {
    str(7031 + turn): DemoJob(
        name, 6, 44 - 7 * turn, 6, lambda *_: 64, writes=lambda *_: 0, rack=_RACK
    )
    for turn, name in enumerate(_NAMES)
}


def report_clock(out: Readings, job: DemoJob, node: int, began: float, seconds: float) -> None:
    if job.rack == _RACK:
        hertz = _HERTZ * (_SLOWER if node == _SLOW_NODE else 1) * random.uniform(0.99, 1.01)
        out.add(Metric.gauge("node_cpu_scaling_frequency_hertz", "Hz"), round(hertz), cpu="0")
