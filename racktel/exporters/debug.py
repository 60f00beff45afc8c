"""The `debug` exporter."""

import time
from typing import Literal

from racktel.api import Batch, Context, Settings, Signal, Sink, setting
from racktel.model.otlp_json import to_json
from racktel.model.points import points


class DebugSettings(Settings):
    verbosity: Literal["basic", "normal", "detailed"] = setting(
        "A line a batch, a line an item, or the whole batch as OTLP/JSON.", default="basic"
    )
    sampling_initial: int = setting("Batches logged each second before sampling.", default=2)
    sampling_thereafter: int = setting("After those, log one batch in this many.", default=1)
    use_internal_logger: bool = setting("Write to the log rather than to stdout.", default=True)


class DebugExporter(Sink[DebugSettings]):
    """Logs what passes through."""

    def __init__(self, settings: DebugSettings, context: Context) -> None:
        super().__init__(settings, context)
        self.reads_items = settings.verbosity != "basic"
        self._second = 0
        self._batches = 0

    def consume(self, batch: Batch) -> None:
        settings, second = self.settings, int(time.monotonic())
        self._batches = self._batches + 1 if second == self._second else 1
        self._second = second
        past, every = self._batches - settings.sampling_initial, settings.sampling_thereafter
        if past > 0 and (every < 1 or past % every):
            return
        resources = len({resource for resource, _ in batch.parts})
        lines = [f"{batch.signal}: {batch.items} {batch.signal.item_name}, {resources} resources"]
        if settings.verbosity == "normal":
            lines += _item_lines(batch)
        elif settings.verbosity == "detailed":
            lines.append(to_json(batch.message()).decode())
        if settings.use_internal_logger:
            self.log.info("%s", "\n".join(lines))
        else:
            print(*lines, sep="\n", flush=True)


def _item_lines(batch: Batch) -> list[str]:
    if batch.signal is Signal.METRICS:
        return [f"{p.metric.name!r} {p.attributes} {p.value}" for p in points(batch)]
    request = batch.message()
    if batch.signal is Signal.LOGS:
        scopes = (scope for entry in request.resource_logs for scope in entry.scope_logs)
        records = (record for scope in scopes for record in scope.log_records)
        return [f"{r.severity_text!r} {to_json(r.body).decode()}" for r in records]
    scopes = (scope for entry in request.resource_spans for scope in entry.scope_spans)
    spans = (span for scope in scopes for span in scope.spans)
    return [f"{span.name!r} {span.trace_id.hex()} {span.span_id.hex()}" for span in spans]
