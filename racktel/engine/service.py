"""Starts, reloads and stops the components of a configuration, in the right order."""

import asyncio
import logging
import time
from collections.abc import Iterable, Mapping
from typing import Any

from racktel.component import Component
from racktel.engine.configuration import Config
from racktel.engine.delivery.sender import Sender
from racktel.engine.graph import Graph, Member, Place
from racktel.engine.snapshot import Life, snapshot
from racktel.errors import ConfigError, RacktelError, describe
from racktel.model.batch import Batch
from racktel.model.signal import Signal

_log = logging.getLogger("racktel")
_RELOAD_DRAIN_SECONDS = 2  # senders wait meanwhile, so it is well under their timeouts

_Backlog = dict[tuple[str, Signal], list[Batch]]


class Broken(RacktelError):
    """A reload failed, and so did going back. Nothing is running."""


class Service:
    """Building one opens nothing, so it also serves to validate a configuration."""

    def __init__(self, config: Config) -> None:
        self.life = Life()
        self._graph = Graph(config, self.status)

    @property
    def config(self) -> Config:
        return self._graph.config

    @property
    def components(self) -> list[Component[Any]]:
        return self._graph.components

    @property
    def members(self) -> Mapping[Place, Member]:
        return self._graph.members

    @property
    def senders(self) -> dict[tuple[str, Signal], Sender]:
        return {
            (member.config.id, signal): sender
            for member in self._graph.section("exporters")
            for signal, sender in member.senders.items()
        }

    def section(self, name: str) -> list[Component[Any]]:
        return [member.component for member in self._graph.section(name)]

    def status(self) -> dict[str, Any]:
        return snapshot(self._graph, self.life)

    async def start(self) -> None:
        _warn_of_keys(self.config)
        try:
            await _start(self._graph)
        except BaseException:
            await self.stop(0)
            raise
        self.life.state = "running"

    async def stop(self, timeout: float | None = None) -> None:
        """Stop taking data, let processors flush, drain the queues, then close."""
        self.life.state = "stopping"
        timeout = self.config.service.shutdown_timeout if timeout is None else timeout
        deadline = time.monotonic() + timeout
        graph = self._graph
        for member in graph.members.values():
            member.gate.open()
        await asyncio.gather(*map(_stop, graph.section("receivers")))
        for processor in graph.section("processors"):
            await _stop(processor)
        await _stop_destinations(graph.members.values(), deadline)

    async def reload(self, config: Config) -> list[str]:
        """Change to `config`, and return what was started anew. Unchanged components run on.

        If it raises, the old configuration is running, unless the error is Broken.
        """
        old = self._graph
        trial = Graph(config, self.status)  # finds what is wrong before anything stops
        _warn_of_keys(config)
        kept = old.unchanged_in(trial)
        backlog: _Backlog = {}
        await _retire(old, trial, kept, backlog)
        try:
            await self._bring_up(config, kept, old, backlog)
        except Exception as error:
            try:
                await self._bring_up(old.config, kept, old, backlog)
            except Exception as again:
                await self.stop()
                raise Broken(
                    f"{describe(error)}; the old configuration no longer starts: {describe(again)}"
                ) from None
            raise
        finally:
            senders = self.senders
            for (name, signal), batches in backlog.items():
                for batch in batches:
                    if sender := senders.get((name, signal)):
                        sender.queue.offer(batch)
                    else:
                        place = Place("exporters", name)
                        stats = (trial.members | old.members)[place].component.stats
                        stats.drop("shutdown", signal, batch.items, "a reload removed the exporter")
            for member in self._graph.members.values():
                member.gate.open()
        fresh = (place for place in self._graph.members if place not in kept)
        return list(dict.fromkeys(f"{place.section}.{place.id}" for place in fresh))

    async def _bring_up(
        self, config: Config, kept: Mapping[Place, Member], old: Graph, backlog: _Backlog
    ) -> None:
        graph = self._graph = Graph(config, self.status, kept)
        for place, member in graph.members.items():
            member.gate.close()  # or new data would overtake the backlog
            if place in old.members and place not in kept:
                member.component.carry_on_from(old.members[place].component)
        try:
            await _start(graph)
        except Exception:
            for place, member in graph.members.items():
                if place not in kept:
                    member.gate.open()
            await _retire(graph, old, kept, backlog)
            raise


def _warn_of_keys(config: Config) -> None:
    for warning in config.unhonoured:
        _log.warning("%s", warning)


async def _start(graph: Graph) -> None:
    """From the destinations back to the receivers, so that no data finds a closed door."""
    order = graph.section("extensions") + graph.section("exporters")
    for member in order + graph.section("processors")[::-1] + graph.section("receivers"):
        if member.running:
            continue
        member.running = True
        name = f"{member.config.section}.{member.config.id}"
        try:
            await member.component.start()
            for sender in member.senders.values():
                sender.start()
        except ConfigError as error:
            raise ConfigError(f"{name}: {error}") from None
        except (RacktelError, OSError) as error:
            raise RacktelError(f"{name}: {describe(error)}") from None


async def _retire(
    graph: Graph, following: Graph, kept: Mapping[Place, Member], backlog: _Backlog
) -> None:
    """Stop all but `kept`, whose gates close. What waits in memory moves to `backlog`."""
    leaving = [member for place, member in graph.members.items() if place not in kept]
    await asyncio.gather(*(_stop(m) for m in leaving if m.config.section == "receivers"))
    for member in kept.values():
        member.gate.close()
    while any(member.gate.offers_under_way for member in kept.values()):
        await asyncio.sleep(0.01)
    for member in leaving:
        if member.config.section == "processors":
            await _stop(member)
    senders = {(m.config.id, signal): s for m in leaving for signal, s in m.senders.items()}
    deadline = time.monotonic() + _RELOAD_DRAIN_SECONDS
    while time.monotonic() < deadline and any(map(_is_delivering, senders.values())):
        await asyncio.sleep(0.01)
    for (name, signal), sender in senders.items():
        heir = following.members.get(Place("exporters", name))
        if sender.dispatcher.failing_since or (heir and signal in heir.senders):
            for entry in sender.queue.entries():
                if not entry.receipt:  # the others have a sender, who is told to try again
                    sender.queue.remove(entry)
                    backlog.setdefault((name, signal), []).extend(entry.unsent)
    await _stop_destinations(leaving, time.monotonic() + _RELOAD_DRAIN_SECONDS / 2)


def _is_delivering(sender: Sender) -> bool:
    entries = sender.queue.entries()
    return not sender.dispatcher.failing_since and any(
        entry.sending or entry.receipt for entry in entries
    )


async def _stop_destinations(members: Iterable[Member], deadline: float) -> None:
    members = list(members)
    senders = [sender for m in members if m.running for sender in m.senders.values()]
    await asyncio.gather(*(sender.stop(deadline) for sender in senders))
    for section in "exporters", "extensions":
        for member in reversed(members):
            if member.config.section == section:
                await _stop(member)


async def _stop(member: Member) -> None:
    if member.running:
        member.running = False
        try:
            await member.component.stop()
        except Exception as error:
            _log.error("%s did not stop cleanly: %s", member.config.id, describe(error))
