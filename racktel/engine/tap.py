"""Serves `racktel tap`: samples of the batches that pass a component.

A pipeline only ever appends a reference to a short list. All else happens on this side's own
clock, and a reader that falls behind just sees less.
"""

import asyncio
import contextlib
import json
import logging
import random
from collections.abc import Callable, Mapping
from pathlib import Path

from racktel.component.stats import Stats
from racktel.engine.graph import Member, Place
from racktel.errors import describe
from racktel.model.batch import Batch, part_size
from racktel.system import local_sockets

PURPOSE = "tap-v1"
BYTES_A_SECOND = 2 * 2**20
MAX_WAITING = 32  # batches
_SAMPLE_BYTES = 2**20  # whole scopes, so that none is decoded here; at least one
_TICK_SECONDS = 0.2


def place_name(place: Place) -> str:
    name = f"{place.section}.{place.id}"
    return f"{name}@{place.pipeline}" if place.pipeline else name


class TapServer:
    def __init__(
        self, configs: tuple[str, ...], members: Callable[[], Mapping[Place, Member]]
    ) -> None:
        self._members = members
        label = Path(configs[0]).stem if configs else ""
        self._server = local_sockets.LocalServer(PURPOSE, label, self._answer)

    async def start(self) -> None:
        try:
            await self._server.start()
        except OSError as error:
            logging.getLogger("racktel").warning("`racktel tap` will not work: %s", describe(error))

    async def stop(self) -> None:
        await self._server.stop()

    def _stats(self) -> dict[str, Stats]:
        members = self._members().items()
        return {place_name(p): m.component.stats for p, m in members if p.section != "extensions"}

    async def _answer(
        self, uid: int, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> None:
        """It lists the components, is told which to watch, and then sends samples."""
        if not local_sockets.is_own_or_root(uid):
            refusal = {"error": "only the tier's own user and root may tap it"}
            await local_sockets.write_message(writer, json.dumps(refusal).encode())
            return
        offer = {"components": list(self._stats())}
        await local_sockets.write_message(writer, json.dumps(offer).encode())
        async with asyncio.timeout(60):
            request = await local_sockets.read_message(reader, 2**20)
        signal, *names = request.decode().split("\n")
        samplers = {name: _Sampler(signal) for name in names}
        try:
            while not reader.at_eof():
                current, sent = self._stats(), 0  # a reload may have replaced some
                for name, sampler in samplers.items():
                    sampler.watch(current.get(name))
                for name, sampler in samplers.items():
                    for batch, passed in sampler.take():
                        sample = _sample(batch).encode()
                        head = {"component": name, "signal": batch.signal, "passed": passed}
                        await local_sockets.write_message(writer, json.dumps(head).encode())
                        await local_sockets.write_message(writer, sample)
                        sent += len(sample)
                        if sent > BYTES_A_SECOND:
                            break
                await asyncio.sleep(max(_TICK_SECONDS, sent / BYTES_A_SECOND))
        finally:
            for sampler in samplers.values():
                sampler.watch(None)


class _Sampler:
    def __init__(self, signal: str) -> None:
        self._signal = signal
        self._stats: Stats | None = None
        self._waiting: list[Batch] = []
        self._bytes = self._passed = 0

    def watch(self, stats: Stats | None) -> None:
        if stats is not self._stats:
            if self._stats:
                with contextlib.suppress(ValueError):
                    self._stats.taps.remove(self._see)
            if stats:
                stats.taps.append(self._see)
            self._stats = stats

    def _see(self, batch: Batch) -> None:
        if batch.items and self._signal in ("", batch.signal):
            self._passed += batch.items
            if len(self._waiting) < MAX_WAITING and self._bytes < BYTES_A_SECOND:
                self._waiting.append(batch)
                self._bytes += batch.size

    def take(self) -> list[tuple[Batch, int]]:
        """Each with the number of items that have passed so far."""
        batches, self._waiting, self._bytes = self._waiting, [], 0
        return [(batch, self._passed) for batch in batches]


def _sample(batch: Batch) -> Batch:
    if batch.size <= _SAMPLE_BYTES:
        return batch
    first, room, parts = random.randrange(len(batch.parts)), _SAMPLE_BYTES, []
    for part in batch.parts[first:]:
        parts.append(part)
        if (room := room - part_size(part)) <= 0:
            break
    return batch.with_parts(parts)
