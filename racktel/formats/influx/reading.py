"""Reads a stranger's line protocol within the memory budget, and without holding the loop."""

import time
from collections.abc import Mapping
from typing import NamedTuple

from racktel.component.budget import Claim, off_loop
from racktel.formats.influx.parser import (
    MAX_FIELDS,
    MAX_LINES,
    LineConverter,
    LineError,
    parse_lines,
)
from racktel.model.batch import Batch

_BYTES_PER_LINE, _BYTES_PER_PAIR = 400, 250
_MOST_ON_THE_LOOP = 10_000  # lines and commas; each takes some microseconds
_MOST_BYTES_ON_THE_LOOP = 2**19


class LinesRead(NamedTuple):
    batch: Batch
    lines: int
    errors: list[LineError]
    strings: int  # fields that were left out


async def read_lines(
    converter: LineConverter,
    body: bytes,
    precision: str,
    origin: Mapping[str, str],
    claim: Claim,
    arrived_ns: int = 0,
) -> LinesRead:
    """Lines without a time get `arrived_ns`, or else the present."""
    breaks, commas = body.count(b"\n"), body.count(b",")
    pairs = min(breaks + commas, 2 * MAX_FIELDS)
    claim.charge(_BYTES_PER_LINE * min(breaks, MAX_LINES) + _BYTES_PER_PAIR * pairs)
    arguments = body, precision, arrived_ns or time.time_ns()
    if breaks + commas <= _MOST_ON_THE_LOOP and len(body) < _MOST_BYTES_ON_THE_LOOP:
        await claim.turn()
        lines, errors = parse_lines(*arguments)
    else:
        lines, errors = await off_loop(parse_lines, *arguments)
    batch, strings = await claim.run(converter.batching(lines, origin, claim.charge))
    return LinesRead(batch, len(lines), errors, strings)
