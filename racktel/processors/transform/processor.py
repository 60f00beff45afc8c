"""Its settings, and a batch's way through the groups of statements."""

from collections import Counter

from racktel.api import (
    BadData,
    Batch,
    BoundedCache,
    Context,
    Processor,
    Resource,
    Settings,
    Signal,
    frame_of,
    setting,
)
from racktel.model.batch import Chunk, Encoded, Part
from racktel.processors.ottl_paths import Level
from racktel.processors.scopes import Records

from .groups import ErrorMode, Program, ResourceDraft, StatementGroup, each
from .paths import Focus
from .records import transform_records
from .series import SeriesTransform

_Runs = list[tuple[Program, Counter[str]]]


class Flatten(Settings):
    log: bool = setting("Give each log record a resource and scope of its own.", default=False)


class TransformSettings(Settings):
    metric_statements: list[str | StatementGroup] = setting("Statements, or groups.", default=[])
    log_statements: list[str | StatementGroup] = setting("The same for logs.", default=[])
    trace_statements: list[str | StatementGroup] = setting("The same for spans.", default=[])
    error_mode: ErrorMode = setting(
        "If a statement fails: go on and log it; just go on; or refuse the request.",
        default="ignore",
    )
    flatten: Flatten = setting("For statements that set a record's resource.", default=Flatten())
    flatten_data: bool = setting("The older name of `flatten.log`.", default=False)

    def check(self) -> None:
        each(self.programs, Signal)

    def programs(self, signal: Signal) -> list[Program]:
        sections: dict[Signal, tuple[list[str | StatementGroup], Level]] = {
            Signal.METRICS: (self.metric_statements, "datapoint"),
            Signal.LOGS: (self.log_statements, "log"),
            Signal.TRACES: (self.trace_statements, "spanevent"),
        }
        entries, deepest = sections[signal]
        groups = [entry for entry in entries if not isinstance(entry, str)]
        if plain := [entry for entry in entries if isinstance(entry, str)]:
            if groups:
                raise ValueError(f"the list for {signal} mixes statements and groups of them")
            groups = [StatementGroup(statements=plain)]
        return each(lambda group: Program(group, deepest, self.error_mode), groups)


class TransformProcessor(Processor[TransformSettings]):
    """Changes metrics, logs and spans with statements in the Collector's language, OTTL."""

    def __init__(self, settings: TransformSettings, context: Context) -> None:
        super().__init__(settings, context)
        self._programs = {signal: settings.programs(signal) for signal in Signal}
        self._on_series = {one: SeriesTransform(one) for one in self._programs[Signal.METRICS]}
        self._resources: BoundedCache[tuple[Program, Resource], tuple[Resource, Counter[str]]] = (
            BoundedCache(32 * 2**20)
        )

    def process(self, batch: Batch) -> Batch:
        runs: _Runs = [(program, Counter()) for program in self._programs[batch.signal]]
        parts = list(batch.parts)
        flatten = self.settings.flatten.log or self.settings.flatten_data
        if flatten and batch.signal is Signal.LOGS:
            parts = [(resource, one) for resource, chunk in parts for one in _each_record(chunk)]
        result = batch.with_parts(self._transformed(runs, batch.signal, *part) for part in parts)
        for program, failures in runs:
            for message, count in failures.items():
                if program.error_mode == "propagate":
                    raise BadData(f"{self.id}: {message}")
                if program.error_mode == "ignore":
                    self.stats.error("statement_failed", f"for {count:,} items, {message}")
        return result

    def _transformed(self, runs: _Runs, signal: Signal, resource: Resource, chunk: Chunk) -> Part:
        for at, (program, failures) in enumerate(runs):
            if program.level == "resource":
                resource = self._on_resource(program, resource, failures)
            elif signal is Signal.METRICS:
                resource, chunk = self._on_series[program].apply(
                    resource, frame_of(chunk), failures
                )
            else:
                return transform_records(runs[at:], signal, resource, chunk)
        return resource, chunk

    def _on_resource(
        self, program: Program, resource: Resource, failures: Counter[str]
    ) -> Resource:
        if (known := self._resources.get((program, resource))) is None:
            draft, own = ResourceDraft(resource), Counter[str]()
            program.run(Focus(draft), own)
            known = draft.finished(), own
            if not program.uses.varies:
                weight = 1000 + 4 * (len(resource.fields) + len(known[0].fields))
                self._resources.put((program, resource), known, weight)
        failures.update(known[1])
        return known[0]


def _each_record(chunk: Chunk) -> list[Encoded]:
    scope = Records(Signal.LOGS, chunk)
    kind, own, url = type(scope.message), scope.message.scope, scope.message.schema_url
    alone = (kind(scope=own, schema_url=url, log_records=[record]) for record in scope.items)
    return [Encoded(message.SerializeToString(), 1) for message in alone]
