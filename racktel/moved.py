"""Keeps the import paths of earlier releases working. Paths are relative to `racktel`."""

import sys
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

# Modules that kept their names: the old package, the new one, and the names.
_REHOUSED = [
    ("", "cli", "reference"),
    ("", "component", "stats"),
    ("", "engine", "daemon graph service"),
    ("", "formats.influx", "line_protocol"),
    ("", "model", "hostlist"),
    ("", "system", "heap paths registry systemd textfile"),
    ("delivery", "engine.delivery", """backoff control disk_queue endpoints exporter
        inspection lane queue queue_files records router segments sender storage"""),
    ("jobs", "jobs.analysis", "curves runs usage"),
    ("jobs", "jobs.ingest", "live scheduler_metrics"),
    ("jobs", "jobs.node", "presence"),
    ("jobs", "jobs.reports", "export filters"),
    ("jobs", "jobs.storage", "database digest queries schema upkeep"),
    ("jobs.slurm", "jobs.importers.slurm", "json_form text values"),
    ("jobs.tacc", "jobs.importers.tacc", "channels raw"),
    ("polling", "engine.polling", "blocking history once poller readings source"),
    ("processors", "model", "patterns"),
    ("prometheus", "formats", "labels names samples"),
    ("prometheus", "formats.prometheus", "native store text totals write_format writer"),
    ("receivers.jobs", "jobs.node", "cgroups gpus ledger watcher"),
    ("telemetry", "engine", "snapshot"),
    ("telemetry", "engine.telemetry", "metrics report server"),
]  # fmt: skip
# The old path, and the modules that now hold what it did.
MOVED = {
    "config.load": "engine.loading engine.configuration engine.service_settings",
    "health.finding": "health.results",
    "jobs.hooks": "jobs.node.notes jobs.node.facts jobs.node.machine jobs.identity",
    "jobs.importing": "jobs.importers.files",
    "jobs.names": "jobs.identity",
    "jobs.report": "jobs.reports.text",
    "jobs.rows": "jobs.storage.rows jobs.analysis.accounting",
    "jobs.tacc.messages": "jobs.ingest.tacc_messages",
    "jobs.tacc.schemas": "jobs.ingest.tacc_schemas",
    "jobs.writing": "jobs.storage.writing jobs.storage.retention",
    "line_protocol_parser": "formats.influx.parser",
    "receivers.host.files": "system.kernel_files receivers.host.interfaces",
    "receivers.hpc.files": "system.kernel_files",
    "receivers.jobs.node": "jobs.node.look",
} | {
    f"{old}.{name}".lstrip("."): f"{new}.{name}"
    for old, new, names in _REHOUSED
    for name in names.split()
}
_GONE_PACKAGES = {"delivery", "polling", "prometheus", "telemetry", "jobs.slurm", "jobs.tacc"}


class _Forwarder:
    """Both a finder and a loader, for Python's import system."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        package, _, old = name.partition(".")
        if package != "racktel" or (old not in MOVED and old not in _GONE_PACKAGES):
            return None
        return ModuleSpec(name, self, is_package=old in _GONE_PACKAGES)  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        paths = MOVED.get(module.__name__.partition(".")[2], "").split()
        homes = [import_module(f"racktel.{path}") for path in paths]
        if len(homes) == 1:  # the very same module, so that patching one patches both
            sys.modules[module.__name__] = homes[0]
            return
        for home in reversed(homes):
            names: dict[str, Any] = vars(home)
            vars(module).update({k: v for k, v in names.items() if not k.startswith("__")})


def forward_old_paths() -> None:
    sys.meta_path.insert(0, _Forwarder())
