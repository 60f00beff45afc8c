"""How one of the demo's simulated jobs behaves."""

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field

Curve = Callable[[int, float], float]  # of the node's number, and minutes since the job began


@dataclass
class DemoJob:
    name: str
    nodes: int
    began: float  # minutes before the demo
    minutes: float = math.inf
    cores: Curve = lambda node, minute: 61
    memory: Curve = lambda node, minute: 0.55  # share of the limit
    gpus: tuple[float, ...] = ()
    writes: Curve = lambda node, minute: 300 if minute % 10 > 8 else 5  # a second
    write_size: tuple[str, int] = "1MB", 2**20
    calls: Curve | None = None  # metadata requests to Lustre, a second
    exit_status: int = 0
    rack: str = ""  # in its hosts' names; by default its id's last digit
    totals: Counter[tuple[int, str]] = field(default_factory=Counter, init=False)
