"""The life of `racktel run`: signals, reloads, systemd, and what the log says at the start."""

import asyncio
import json
import logging
import os
import signal
import sys
import time
from collections.abc import Mapping
from typing import Any

from racktel.config.document import variables
from racktel.engine.configuration import Config
from racktel.engine.delivery.exporter import MAX_REQUEST_BYTES
from racktel.engine.loading import load_config, read_configs
from racktel.engine.polling.source import Source
from racktel.engine.service import Broken, Service
from racktel.engine.snapshot import targets
from racktel.engine.tap import TapServer
from racktel.errors import ConfigError, RacktelError, describe
from racktel.system import heap
from racktel.system.reload_socket import serve_reloads, socket_path
from racktel.system.systemd import Systemd

_log = logging.getLogger("racktel")
_FIRST_POLLS_SECONDS = 30


class Daemon:
    def __init__(self, configs: tuple[str, ...]) -> None:
        self._configs = configs
        self._systemd = Systemd()
        self._signalled = asyncio.Event()
        self._stopping = False
        # Who waits for the next reload, with the variables that a new start would have.
        self._askers: dict[asyncio.Future[str], Mapping[str, str] | None] = {}
        self._formatters = {handler: handler.formatter for handler in logging.root.handlers}
        self._announcing: asyncio.Task[None] | None = None

    async def run(self) -> None:
        loop = asyncio.get_running_loop()
        for number in signal.SIGTERM, signal.SIGINT, signal.SIGHUP:
            loop.add_signal_handler(number, self._on_signal, number)
        config = self._load()
        self._set_up_log(config)
        service = Service(config)
        service.life.configs = self._configs
        watchdog = asyncio.create_task(self._systemd.feed_watchdog())
        await service.start()
        heap.keep_collections_short()
        # The loop waits this long for a busy thread, such as the job store's, at each system call.
        sys.setswitchinterval(0.001)
        # glibc keeps twice the largest block freed so far. With less, it would return the memory
        # of each merged request to the system, and fault it in again for the next.
        bytes(MAX_REQUEST_BYTES)
        await self._listen_for_reloads()
        taps = TapServer(self._configs, lambda: service.members)
        await taps.start()
        self._announce(service)
        _log.info("ready: %s", ", ".join(pipeline.id for pipeline in config.pipelines))
        self._systemd.notify("READY=1", "STATUS=running")
        while await self._signalled.wait() and not self._stopping:
            self._signalled.clear()
            askers, self._askers = self._askers, {}
            await self._reload(service, next(filter(None, askers.values()), None))
            for asker in askers:
                asker.set_result(service.life.reload_error)
        self._systemd.notify("STOPPING=1", "STATUS=draining")
        _log.info("stopping: draining for up to %gs", service.config.service.shutdown_timeout)
        await taps.stop()
        await service.stop()
        watchdog.cancel()

    def _on_signal(self, number: int) -> None:
        self._stopping |= number != signal.SIGHUP
        self._signalled.set()

    async def _listen_for_reloads(self) -> None:
        try:
            if path := socket_path():
                self._reload_server = await serve_reloads(path, self._ask_for_reload)
        except OSError as error:
            _log.warning("`racktel reload` will not work, but SIGHUP will: %s", error)

    async def _ask_for_reload(self, next_variables: Mapping[str, str] | None) -> str:
        outcome: asyncio.Future[str] = asyncio.get_running_loop().create_future()
        self._askers[outcome] = next_variables
        self._signalled.set()
        return await asyncio.shield(outcome)

    def _load(self, next_variables: Mapping[str, str] | None = None) -> Config:
        document = read_configs(self._configs)
        if next_variables:
            names = {name for name in [*os.environ, *next_variables] if name.startswith("RACKTEL_")}
            names.update(variables(document))
            if changed := sorted(n for n in names if os.environ.get(n) != next_variables.get(n)):
                raise ConfigError(
                    f"{', '.join(changed)} changed, and variables are read only at the start: "
                    "use `systemctl restart`"
                )
        return load_config(document)

    async def _reload(self, service: Service, next_variables: Mapping[str, str] | None) -> None:
        life = service.life
        self._systemd.reloading()
        try:
            started = await service.reload(self._load(next_variables))
        except Broken:
            raise
        except Exception as error:
            _log.debug("reload failed", exc_info=not isinstance(error, RacktelError))
            life.failed_reloads += 1
            life.reload_error = describe(error).replace("\n", "; ")
            _log.error("reload failed; the old configuration runs on: %s", life.reload_error)
            self._systemd.notify("READY=1", f"STATUS=reload failed: {life.reload_error}")
            return
        life.reloads += 1
        life.reload_error = ""
        heap.collect_all()  # or the components that were replaced would not be freed
        self._set_up_log(service.config)
        self._announce(service)
        _log.info("reloaded: started %s", ", ".join(started) or "nothing new")
        self._systemd.notify("READY=1", "STATUS=running")

    def _set_up_log(self, config: Config) -> None:
        logs = config.service.telemetry.logs
        _log.setLevel(logs.level.upper())
        for handler, plain in self._formatters.items():
            handler.setFormatter(_JsonLines() if logs.encoding == "json" else plain)

    def _announce(self, service: Service) -> None:
        for name, why in service.config.left_out.items():
            _log.info("left out %s: %s", name, why)
        if self._announcing:
            self._announcing.cancel()
        sources = [one for one in service.components if isinstance(one, Source)]
        self._announcing = asyncio.create_task(_announce_sources(sources)) if sources else None


async def _announce_sources(sources: list[Source[Any]]) -> None:
    """One line, once the first polls are in. Each target has logged its own reason by then."""
    deadline = time.monotonic() + _FIRST_POLLS_SECONDS
    waiting = sources
    while waiting and time.monotonic() < deadline:
        await asyncio.sleep(0.1)
        waiting = [s for s in waiting if any(p.lock.locked() for p in s.pollers.values())]
    groups: dict[str, list[str]] = {"found": [], "failing": [], "skipped": [], "no answer yet": []}
    for source in sources:
        counts = targets(source)
        total = len(source.pollers)
        share = f" ({counts['up']} of {total})" if counts["up"] < total else ""
        if source in waiting:
            groups["no answer yet"].append(source.id)
        elif counts["up"]:
            groups["found"].append(source.id + share)
        elif counts["failing"]:
            groups["failing"].append(source.id)
        else:
            groups["skipped"].append(source.id if total else f"{source.id} (it has no target)")
    summary = "; ".join(f"{word} {', '.join(names)}" for word, names in groups.items() if names)
    _log.info("sources: %s", summary)


class _JsonLines(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        level, text = record.levelname.lower(), super().format(record)
        return json.dumps(
            {"ts": record.created, "level": level, "logger": record.name, "msg": text}
        )
