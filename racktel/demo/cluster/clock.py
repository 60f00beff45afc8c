"""The simulated clock, which replaces the real one in this whole process while it is in use."""

import contextlib
import time
from collections.abc import Callable, Iterator
from typing import Any
from unittest.mock import patch

from racktel.api import BlockingCalls


class SimulatedClock:
    now = 0.0


async def _run_at_once(_: BlockingCalls, function: Callable[..., Any], *arguments: Any) -> Any:
    return function(*arguments)


@contextlib.contextmanager
def wall_clock() -> Iterator[SimulatedClock]:
    clock = SimulatedClock()
    with patch.multiple(time, time=lambda: clock.now, time_ns=lambda: round(clock.now * 1e9)):
        yield clock


@contextlib.contextmanager
def node_clock() -> Iterator[SimulatedClock]:
    """On a node no time passes during a poll or a hook, so nothing needs a thread."""
    with (
        wall_clock() as clock,
        patch.object(time, "monotonic", lambda: clock.now),
        patch.object(BlockingCalls, "run", _run_at_once),
    ):
        yield clock
