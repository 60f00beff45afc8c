"""A run's use of each shared file system, in steps that line up with other runs'."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from enum import IntEnum

import numpy as np
from numpy.typing import NDArray

from racktel.jobs.analysis.attribution import touched
from racktel.jobs.analysis.curves import Curve
from racktel.jobs.analysis.host import HostCurves
from racktel.jobs.stretches import Floats, overlaps

STEP = 60.0
MOST_FILE_SYSTEMS = 32  # of one run
_MOST_STEPS = 256
_LEAST_RATE = 0.2  # requests a second; fewer tell no latency
_LEAST_BYTES = 2**16  # a second
_LARGEST = float(np.finfo(np.float64).max)
_MAIN_POOL = 0.9
_USED_GPU = 0.05
_MOST_SERVED = 2  # times its clients' count, since the two count differently and at other times


class UseRow(IntEnum):
    """Rates, summed over the run's hosts. NaN is not known."""

    OWN_METADATA = 0
    OWN_REQUESTS = 1
    OWN_BYTES = 2
    # The same of its nodes' clients, which on a shared node work for the neighbours too.
    METADATA = 3
    REQUESTS = 4
    BYTES = 5
    METADATA_WAIT = 6  # seconds a second
    DATA_WAIT = 7
    MOST_WAIT = 8  # on any one host
    WORK = 9  # the mean use of its GPUs, or else of its CPUs


OWN = slice(UseRow.OWN_METADATA, UseRow.OWN_BYTES + 1)
CLIENT = slice(UseRow.METADATA, UseRow.BYTES + 1)
COUNTED = slice(UseRow.METADATA, UseRow.REQUESTS + 1)  # for each of SERVICES
WAITED = slice(UseRow.METADATA_WAIT, UseRow.DATA_WAIT + 1)
SERVICES = "metadata", "data"
_OF_CLIENTS = "fs_metadata", "fs_requests", "fs_bytes", "fs_metadata_wait", "fs_data_wait"


@dataclass(frozen=True, eq=False)
class FileSystemUse:
    file_system: str
    host: str  # its first
    edges: Floats
    values: NDArray[np.float32]  # by UseRow, then step
    resolution: float  # seconds; a long run's samples are further apart than its steps
    usual_latency: tuple[float, ...]  # for each of SERVICES; NaN if never seen
    usual_load: tuple[float, ...]  # the rows of CLIENT, while latency was usual
    servers: tuple[str, ...] = ()  # that told of its load

    def mean(self, since: float, until: float) -> Floats:
        """Of each row, over the part of that time in which it is known."""
        seconds = np.diff(np.clip(self.edges, since, until))
        return mean_of(self.values, seconds)


def mean_of(values: NDArray[np.floating], weights: Floats | NDArray[np.bool_]) -> Floats:
    """Along the last axis; NaN where nothing is known."""
    known = (np.isfinite(values) * weights).sum(axis=-1)
    means: Floats = np.nansum(values * weights, axis=-1) / np.where(known > 0, known, np.nan)
    return means


def latencies(values: NDArray[np.floating]) -> Floats:
    """For each of SERVICES."""
    counted = values[COUNTED].astype(np.float64)
    found: Floats = values[WAITED] / np.where(counted >= _LEAST_RATE, counted, np.nan)
    return found


class FileSystemUsage:
    """Adds up a run's hosts. `start` and `last` are by the true clock."""

    def __init__(self, start: float, last: float) -> None:
        step = STEP * 2 ** math.ceil(math.log2(max((last - start) / STEP / _MOST_STEPS, 1)))
        inner = np.arange(start // step + 1, np.ceil(last / step)) * step
        self.edges: Floats = np.concatenate(([start], inner, [max(last, start + 1e-3)]))
        self._values: dict[str, Floats] = {}
        self._hosts: dict[str, str] = {}
        self._servers: dict[str, set[str]] = {}
        self._served: dict[str, Floats] = {}
        self._work: dict[str, list[Floats]] = {"gpu": [], "cpu": []}

    def add(self, host: str, found: HostCurves, curves: Mapping[str, Curve]) -> None:
        edges = self.edges + found.stay.skew
        is_paused = overlaps(found.paused, edges) > 0.1 * np.diff(edges)
        tables = [*_of_clients(found, edges), *_of_daos(found, edges)]
        for name, table in tables:
            table[:, is_paused] = np.nan
            table[UseRow.MOST_WAIT] = _sum(*table[WAITED])
            if (before := self._values.get(name)) is not None:
                most = np.fmax(before[UseRow.MOST_WAIT], table[UseRow.MOST_WAIT])
                table = _sum(before, table)
                table[UseRow.MOST_WAIT] = most
            self._values[name], self._hosts[name] = table, min(self._hosts.get(name, host), host)
        for name, rows in self._work.items() if tables else ():
            if (curve := curves.get(name)) and (name == "cpu" or curve.mean >= _USED_GPU):
                rows.append(curve.on(edges))

    def add_served(self, name: str, server: str, row: UseRow, curve: Curve) -> None:
        """What a server counted for the job, which is its own even on a shared node."""
        table = self._served.setdefault(name, np.full((len(UseRow), len(self.edges) - 1), np.nan))
        table[row] = _sum(table[row], curve.on(self.edges))
        self._servers.setdefault(name, set()).add(server)

    def uses(self, resolution: float) -> list[FileSystemUse]:
        """Of the file systems that it used at all."""
        rows = self._work["gpu"] or self._work["cpu"]
        work = mean_of(np.array(rows).T, np.ones(len(rows))) if rows else np.nan
        found = []
        for name in sorted(self._values.keys() | self._served.keys()):
            table = self._values[name] if name in self._values else self._served[name]
            if name in self._served:
                # Servers take the id from a process's environment, on whatever host that runs.
                served = self._served[name][OWN]
                served = np.minimum(served, np.nan_to_num(_MOST_SERVED * table[CLIENT], nan=np.inf))
                # A client's count is better, since it misses no server.
                table[OWN] = np.where(np.isnan(table[OWN]), served, table[OWN])
            table[UseRow.WORK] = work
            peaks = np.nan_to_num(np.fmax(table[OWN], table[CLIENT])).max(axis=1)
            if (peaks >= (_LEAST_RATE, _LEAST_RATE, _LEAST_BYTES)).any():
                values = table.clip(max=1e30).astype(np.float32)
                host, servers = self._hosts.get(name, ""), sorted(self._servers.get(name, ()))
                own = name, host, self.edges, values, max(resolution, STEP), *_usual(table)
                found.append((peaks[:2].sum(), FileSystemUse(*own, tuple(servers))))
        return [use for _, use in sorted(found, key=lambda one: -one[0])[:MOST_FILE_SYSTEMS]]


def _sum(one: Floats, other: Floats) -> Floats:
    """Of what is known."""
    return np.where(np.isnan(one), other, one + _or_zero(other))


def _or_zero(values: Floats) -> Floats:
    """As `np.nan_to_num`, which is several times slower."""
    return np.where(np.isnan(values), 0.0, np.minimum(np.maximum(values, -_LARGEST), _LARGEST))


def _empty(edges: Floats) -> Floats:
    return np.full((len(UseRow), len(edges) - 1), np.nan)


def _of_clients(found: HostCurves, edges: Floats) -> Iterator[tuple[str, Floats]]:
    tables: dict[str, Floats] = {}
    for row, quantity in enumerate(_OF_CLIENTS, UseRow.METADATA):
        for name, curve in found.parts(quantity).items():
            if (table := tables.get(name)) is None:
                table = tables[name] = _empty(edges)
            table[row] = curve.on(edges)
            if row <= UseRow.BYTES and not found.company:
                table[row - UseRow.METADATA] = table[row]
            elif row <= UseRow.BYTES:
                is_shared = overlaps(touched(curve, found.company), edges) > 0
                table[row - UseRow.METADATA] = np.where(is_shared, np.nan, table[row])
    yield from tables.items()


def _of_daos(found: HostCurves, edges: Floats) -> Iterator[tuple[str, Floats]]:
    moved, called = found.parts("daos_pool_bytes"), found.parts("daos_pool_metadata")
    every = sum(curve.total for curve in moved.values())
    for name in moved.keys() | called.keys():
        table = _empty(edges)
        curves = {UseRow.METADATA: called.get(name), UseRow.BYTES: moved.get(name)}
        if name in moved and moved[name].total >= _MAIN_POOL * every > 0:
            curves |= {UseRow.REQUESTS: found.get("daos_requests")}
            curves |= {UseRow.DATA_WAIT: found.get("daos_wait")}
        for row, curve in curves.items():
            table[row] = curve.on(edges) if curve else np.nan
        table[OWN] = table[CLIENT]
        yield name, table


def _usual(table: Floats) -> tuple[tuple[float, ...], tuple[float, ...]]:
    """A low quantile, since most of a run may lie in a slowdown."""
    seen = latencies(table)
    latency = np.array([_quantile(row, 0.2) for row in seen])
    is_calm = ~(seen > 2 * latency[:, None]).any(axis=0)
    load = [_quantile(row[is_calm], 0.5) for row in table[CLIENT]]
    return tuple(latency.tolist()), tuple(load)


def _quantile(values: Floats, share: float) -> float:
    """Rounded to a quarter of a power of two, so that it seldom changes while a run goes on."""
    known = np.sort(values[np.isfinite(values)])
    value = float(known[int(share * len(known))]) if len(known) else math.nan
    return float(2 ** (round(4 * math.log2(value)) / 4)) if value > 0 else value
