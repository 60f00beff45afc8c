"""Writes timelines as one row a value: job, host, signal, time."""

import csv
import io
import json
from collections.abc import Iterable, Iterator
from typing import IO, Any

import numpy as np

from racktel.errors import ConfigError
from racktel.jobs.model import Job, Timeline

COLUMNS = ("job", "host", "signal", "time", "value", "unit", "cluster")
_FORMULA_STARTS = tuple("=+-@\t\r")
_ROW_GROUP = 500_000

Piece = tuple[Job, Timeline]


def _columns(job: Job, timeline: Timeline) -> list[list[Any]]:
    hosts, steps = np.nonzero(np.isfinite(timeline.values))
    # Through text, so that single-precision 0.1 does not become 0.10000000149.
    values = timeline.values[hosts, steps].astype(str).astype(np.float64)
    count = len(values)
    return [
        [job.id] * count,
        [timeline.hosts[index] for index in hosts.tolist()],
        [timeline.signal.name] * count,
        timeline.times[steps].round(6).tolist(),
        values.tolist(),
        [timeline.signal.unit] * count,
        [job.cluster] * count,
    ]


def _rows(pieces: Iterable[Piece]) -> Iterator[tuple[Any, ...]]:
    for piece in pieces:
        yield from zip(*_columns(*piece), strict=True)


def spreadsheet_safe(cell: Any) -> Any:
    """A spreadsheet would run text that begins like a formula."""
    return f"'{cell}" if isinstance(cell, str) and cell.startswith(_FORMULA_STARTS) else cell


def write_csv(pieces: Iterable[Piece], file: IO[bytes]) -> None:
    text = io.TextIOWrapper(file, "utf-8", newline="")
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(COLUMNS)
    writer.writerows(map(spreadsheet_safe, row) for row in _rows(pieces))
    text.detach()


def write_json(pieces: Iterable[Piece], file: IO[bytes]) -> None:
    file.write(b"[")
    for index, row in enumerate(_rows(pieces)):
        file.write(b",\n" if index else b"\n")
        file.write(json.dumps(dict(zip(COLUMNS, row, strict=True))).encode())
    file.write(b"\n]\n")


def check_parquet() -> None:
    try:
        import pyarrow.parquet  # noqa: F401
    except ImportError:
        raise ConfigError("Parquet needs: pip install 'racktel[parquet]'") from None


def write_parquet(pieces: Iterable[Piece], file: IO[bytes]) -> None:
    import pyarrow
    import pyarrow.parquet

    numeric = ("time", "value")
    schema = pyarrow.schema([(n, "float64" if n in numeric else "string") for n in COLUMNS])
    with pyarrow.parquet.ParquetWriter(file, schema, compression="zstd") as writer:
        waiting, rows = [], 0
        for piece in pieces:
            waiting.append(pyarrow.record_batch(_columns(*piece), schema=schema))
            rows += len(waiting[-1])
            if rows >= _ROW_GROUP:
                writer.write_table(pyarrow.Table.from_batches(waiting))
                waiting, rows = [], 0
        writer.write_table(pyarrow.Table.from_batches(waiting, schema))


WRITERS = {"csv": write_csv, "json": write_json, "parquet": write_parquet}
