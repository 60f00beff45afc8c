"""Builds the components of a configuration, and starts and stops them in the right order."""

import asyncio
import logging
import time
from collections.abc import Iterable
from typing import Any

from racktel.component import Component, Context, Sink
from racktel.config.load import ComponentConfig, Config, PipelineConfig
from racktel.delivery.router import Route, Router
from racktel.delivery.sender import Sender
from racktel.errors import ConfigError, RacktelError, describe
from racktel.model.signal import Signal

_log = logging.getLogger("racktel")


class Service:
    """Building one opens nothing, so it also serves to validate a configuration."""

    def __init__(self, config: Config) -> None:
        self.config = config
        self.components: list[Component[Any]] = []
        self.senders: dict[tuple[str, Signal], Sender] = {}
        self._shared: dict[tuple[str, str], tuple[Any, Router]] = {}
        self._started: list[Component[Any]] = []
        for extension in config.extensions:
            self._build(extension)
        for pipeline in config.pipelines:
            self._connect(pipeline)
        for component in self.components:
            component.validate()

    def _build(self, config: ComponentConfig) -> tuple[Any, Router]:
        router = Router()
        context = Context(config.section, config.id, router, self.components)
        try:
            component = config.kind(config.settings, context)
        except (RacktelError, ValueError) as error:
            raise ConfigError(f"{config.section}.{config.id}: {error}") from None
        router.stats = component.stats
        self.components.append(component)
        return component, router

    def _build_once(self, config: ComponentConfig) -> tuple[Any, Router]:
        key = config.section, config.id
        if key not in self._shared:
            self._shared[key] = self._build(config)
        return self._shared[key]

    def _connect(self, pipeline: PipelineConfig) -> None:
        signal, senders, sinks = pipeline.signal, [], []
        for config in pipeline.exporters:
            exporter, _ = self._build_once(config)
            if isinstance(exporter, Sink):
                sinks.append(exporter)
                continue
            if (config.id, signal) not in self.senders:
                exporter.check_signal(signal)
                self.senders[config.id, signal] = Sender(exporter, signal)
            senders.append(self.senders[config.id, signal])
        built = [self._build(config) for config in pipeline.processors]
        processors = [processor for processor, _ in built]
        for place, (_, router) in enumerate(built):
            router.routes[signal] = [Route(processors[place + 1 :], senders, sinks)]
        for config in pipeline.receivers:
            _, router = self._build_once(config)
            router.routes.setdefault(signal, []).append(Route(processors, senders, sinks))

    def section(self, name: str) -> list[Component[Any]]:
        return [component for component in self.components if component.context.section == name]

    async def start(self) -> None:
        """From the destinations back to the receivers, so that no data finds a closed door."""
        try:
            await self._start(self.section("extensions") + self.section("exporters"))
            for sender in self.senders.values():
                sender.start()
            await self._start(self.section("processors")[::-1] + self.section("receivers"))
        except BaseException:
            await self.stop(0)
            raise

    async def _start(self, components: Iterable[Component[Any]]) -> None:
        for component in components:
            self._started.append(component)
            name = f"{component.context.section}.{component.id}"
            try:
                await component.start()
            except ConfigError as error:
                raise ConfigError(f"{name}: {error}") from None
            except (RacktelError, OSError) as error:
                raise RacktelError(f"{name}: {describe(error)}") from None

    async def stop(self, timeout: float | None = None) -> None:
        """Stop taking data, let processors flush, drain the queues, then close."""
        timeout = self.config.service.shutdown_timeout if timeout is None else timeout
        deadline = time.monotonic() + timeout
        await asyncio.gather(*map(self._stop, self.section("receivers")))
        for processor in self.section("processors"):
            await self._stop(processor)
        await asyncio.gather(*(sender.stop(deadline) for sender in self.senders.values()))
        for component in self.section("exporters") + self.section("extensions")[::-1]:
            await self._stop(component)

    async def _stop(self, component: Component[Any]) -> None:
        if component in self._started:
            self._started.remove(component)
            try:
                await component.stop()
            except Exception as error:
                _log.error("%s did not stop cleanly: %s", component.id, describe(error))
