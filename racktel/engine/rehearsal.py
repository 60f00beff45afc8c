"""One poll through one pipeline's processors, with nothing sent and no listener opened."""

import asyncio
import contextlib
import os
import tempfile
from collections.abc import Iterator
from dataclasses import replace

from racktel.component import Context, Sink
from racktel.config.bind import mapping, suggest
from racktel.config.document import Node, merge, parse_document
from racktel.config.settings import Settings
from racktel.engine.configuration import ComponentConfig, Config
from racktel.engine.graph import Graph
from racktel.engine.loading import load_config
from racktel.engine.polling.once import are_healthy, poll_source
from racktel.engine.polling.source import Source
from racktel.errors import ConfigError
from racktel.model.batch import Batch
from racktel.model.signal import Signal

_STAND_IN = "debug/collect"


class _Catcher(Sink[Settings]):
    def __init__(self, settings: Settings, context: Context) -> None:
        super().__init__(settings, context)
        self.batches: list[Batch] = []

    def consume(self, batch: Batch) -> None:
        self.batches.append(batch)


async def rehearse(document: Node, name: str) -> tuple[Batch, bool]:
    """What would reach the pipeline's exporters, and whether all went well on the way."""
    graph = Graph(_alone(document, name), dict)
    receivers, processors = graph.section("receivers"), graph.section("processors")
    sources = [member.component for member in receivers]
    batches = await asyncio.gather(*map(poll_source, sources))
    with _scratch_state():
        async with contextlib.AsyncExitStack() as started:
            for member in reversed(processors):  # they stop, and flush, from first to last
                started.push_async_callback(member.component.stop)
                await member.component.start()
            for member, batch in zip(receivers, batches, strict=True):
                member.gate.offer(batch)
    caught = graph.section("exporters")[0].component.batches
    was_refused = any(source.stats.dropped["refused", Signal.METRICS] for source in sources)
    return Batch.join(caught or [Batch(Signal.METRICS, ())]), are_healthy(
        sources
    ) and not was_refused


def _alone(document: Node, name: str) -> Config:
    """That pipeline, even if its exporters are switched off, with only its polled sources."""
    nothing = Node(None, document.where)
    service = mapping(document, "").get("service", nothing)
    names = mapping(mapping(service, "service").get("pipelines", nothing), "service.pipelines")
    if name not in names:
        raise ConfigError(f"there is no pipeline `{name}`; {suggest(name, names)}")
    if name.partition("/")[0] != Signal.METRICS:
        raise ConfigError(f"only metrics are polled; for `{name}`, use `racktel tap`")
    exporters = {"exporters": Node([Node(_STAND_IN, document.where)], document.where)}
    pipeline = replace(names[name], content=mapping(names[name], name) | exporters)
    pipelines = Node({name: pipeline}, document.where)
    service = replace(service, content=mapping(service, "service") | {"pipelines": pipelines})
    document = replace(document, content=mapping(document, "") | {"service": service})
    stand_in = parse_document(f"exporters: {{{_STAND_IN}: {{}}}}", "collect")
    config = load_config(merge(document, stand_in))
    sources = [one for one in config.pipelines[0].receivers if issubclass(one.kind, Source)]
    if not sources:
        raise ConfigError(f"no receiver of `{name}` is a polled source; use `racktel tap`")
    catcher = ComponentConfig("exporters", "collect", _Catcher, Settings())
    alone = replace(config.pipelines[0], receivers=sources, exporters=[catcher])
    return replace(config, pipelines=[alone])


@contextlib.contextmanager
def _scratch_state() -> Iterator[None]:
    """A processor that notes its first run must not note it for the real tier."""
    before = os.environ.get("RACKTEL_STATE_DIR", "")
    with tempfile.TemporaryDirectory() as folder:
        os.environ["RACKTEL_STATE_DIR"] = folder
        try:
            yield
        finally:
            os.environ["RACKTEL_STATE_DIR"] = before
