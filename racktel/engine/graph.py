"""The components of one configuration, joined into pipelines. Building one opens nothing."""

import asyncio
import dataclasses
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from racktel.component import Component, Context, Rejected, Sink
from racktel.config.settings import Settings
from racktel.engine.configuration import ComponentConfig, Config, PipelineConfig
from racktel.engine.delivery.router import Route, Router
from racktel.engine.delivery.sender import Sender
from racktel.engine.delivery.storage import QueueStorage
from racktel.errors import ConfigError, RacktelError, TryAgain
from racktel.model.batch import Batch
from racktel.model.signal import Signal
from racktel.net.auth import AuthSettings, ListenerAuth, authenticator

_MAX_HELD_BYTES = 64 * 2**20


class Gate(Router):
    """A router that can hold data back while a reload replaces what lies behind it."""

    def __init__(self) -> None:
        super().__init__()
        self._reopened: asyncio.Event | None = None
        self._held: list[Batch] = []
        self._held_bytes = 0

    @property
    def is_open(self) -> bool:
        return self._reopened is None

    def close(self) -> None:
        self._reopened = self._reopened or asyncio.Event()

    def open(self) -> None:
        if self._reopened:
            self._reopened.set()
        held, self._held, self._held_bytes, self._reopened = self._held, [], 0, None
        for batch in held:
            self.offer(batch)

    def offer(self, batch: Batch) -> None:
        if self._reopened is None:
            super().offer(batch)
        elif self._held_bytes < _MAX_HELD_BYTES:
            self._held.append(batch)
            self._held_bytes += batch.size + 512
        else:
            self.stats.drop("queue_full", batch.signal, batch.items, "a reload took too long")

    async def deliver(self, batch: Batch, timeout: float) -> Rejected | None:
        deadline = time.monotonic() + timeout
        while self._reopened:
            try:
                async with asyncio.timeout(deadline - time.monotonic()):
                    await self._reopened.wait()
            except TimeoutError:
                self.stats.count("refused", batch.signal, batch.items)
                raise TryAgain("the collector is reloading", 1) from None
        return await super().deliver(batch, deadline - time.monotonic())


class Place(NamedTuple):
    section: str
    id: str
    pipeline: str = ""  # each pipeline has its own instance of a processor


@dataclass(eq=False)
class Member:
    config: ComponentConfig
    component: Any
    gate: Gate
    senders: dict[Signal, Sender] = field(default_factory=dict)
    running: bool = False


def build_member(
    config: ComponentConfig, others: list[Component[Any]], status: Callable[[], dict[str, Any]]
) -> Member:
    gate = Gate()
    context = Context(config.section, config.id, gate, others, status=status)
    try:
        component = config.kind(config.settings, context)
    except (RacktelError, ValueError) as error:
        raise ConfigError(f"{config.section}.{config.id}: {error}") from None
    gate.stats = context.stats = component.stats
    return Member(config, component, gate)


class Graph:
    """`kept` are members of an earlier graph to use again; their routes are replaced."""

    def __init__(
        self,
        config: Config,
        status: Callable[[], dict[str, Any]],
        kept: Mapping[Place, Member] | None = None,
    ) -> None:
        self.config = config
        self.members: dict[Place, Member] = {}
        self.components: list[Component[Any]] = []
        # What, beyond its settings, must be the same for a member to outlive a reload.
        self._roles: dict[Place, list[object]] = {}
        self._status = status
        self._kept = kept or {}
        for extension in [*config.extensions, *_own_metrics_servers(config)]:
            self._member(extension)
        for pipeline in config.pipelines:
            self._connect(pipeline)
        for component in self.components:
            for auth, server in _auth_blocks(component.settings):
                authenticator(component.context, auth, server)
            component.validate()

    def _member(self, config: ComponentConfig, pipeline: str = "") -> Member:
        place = Place(config.section, config.id, pipeline)
        if place not in self.members:
            member = self.members[place] = self._kept.get(place) or self._build(config)
            member.gate.routes = {}
            member.gate.clocks.max_ahead = self.config.service.max_clock_ahead
            member.component.context.components = self.components
            member.component.context.vouched = {}
            self.components.append(member.component)
            self._roles[place] = []
        return self.members[place]

    def _build(self, config: ComponentConfig) -> Member:
        return build_member(config, self.components, self._status)

    def _connect(self, pipeline: PipelineConfig) -> None:
        signal, senders, sinks = pipeline.signal, [], []
        for config in pipeline.exporters:
            member = self._member(config)
            if isinstance(member.component, Sink):
                sinks.append(member.component)
                continue
            if signal not in member.senders:
                member.component.check_signal(signal)
                member.senders[signal] = Sender(member.component, signal)
            senders.append(member.senders[signal])
        chain = [self._member(config, pipeline.id) for config in pipeline.processors]
        processors = [member.component for member in chain]
        vouched = {pair for processor in processors for pair in processor.vouches}
        for known in (sender.exporter.context.vouched for sender in senders):
            known[signal] = dict(vouched.intersection(known.get(signal, dict(vouched)).items()))
        for index, member in enumerate(chain):
            member.gate.routes[signal] = [Route(processors[index + 1 :], senders, sinks)]
        # An exporter keeps the limit that it was started with, so a new limit must restart it.
        for config in pipeline.exporters:
            limits = (processor.max_batch_items for processor in processors)
            self._play(config, (signal, min(filter(None, limits), default=0)))
        for config in pipeline.receivers:
            routes = self._member(config).gate.routes
            routes.setdefault(signal, []).append(Route(processors, senders, sinks))
            self._play(config, signal)

    def _play(self, config: ComponentConfig, role: object) -> None:
        roles = self._roles[Place(config.section, config.id)]
        if role not in roles:
            roles.append(role)

    def section(self, name: str) -> list[Member]:
        return [member for place, member in self.members.items() if place.section == name]

    def unchanged_in(self, new: "Graph") -> dict[Place, Member]:
        """The members that can go on running as part of `new`."""
        same = {
            place: member
            for place, member in self.members.items()
            if place in new.members
            and member.config == new.members[place].config
            and self._roles[place] == new._roles[place]
        }

        def is_stranded(place: Place, member: Member) -> bool:
            needed = {Place("extensions", name) for name in member.component.context.uses}
            if isinstance(member.component, QueueStorage):  # it learns of its queues at its start
                needed |= self._users(place.id) | new._users(place.id)
            return not needed <= same.keys()

        while stranded := [place for place, member in same.items() if is_stranded(place, member)]:
            for place in stranded:
                del same[place]
        return same

    def _users(self, extension: str) -> set[Place]:
        return {p for p, m in self.members.items() if extension in m.component.context.uses}


def _own_metrics_servers(config: Config) -> Iterator[ComponentConfig]:
    for reader in config.service.telemetry.metrics.listeners():
        from racktel.engine.telemetry.server import OwnMetricsServer

        yield ComponentConfig(
            "extensions", f"telemetry/{reader.endpoint()}", OwnMetricsServer, reader
        )


def _auth_blocks(value: object) -> Iterator[tuple[AuthSettings, bool]]:
    """Every `auth:` in some settings, and whether it guards a listener."""
    if isinstance(value, list):
        for item in value:
            yield from _auth_blocks(item)
    elif isinstance(value, Settings):
        for key in dataclasses.fields(value):
            child = getattr(value, key.name)
            if isinstance(child, AuthSettings):
                yield child, isinstance(child, ListenerAuth)
            else:
                yield from _auth_blocks(child)
