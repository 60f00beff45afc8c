"""Lists what users' programs, scripts and files can depend on, one fact a line."""

import contextlib
import dataclasses
import enum
import gzip
import importlib
import inspect
import json
import re
import shutil
import sqlite3
from pathlib import Path

import click

from racktel.cli import reference
from racktel.cli.main import main
from racktel.model.signal import Signal
from tests.released import scenes
from tests.support import free_port, racktel

# Everything in these is public; None means the module's `__all__`.
PUBLIC = {
    "racktel.api": None,
    "racktel.testing": None,
    "racktel.shm": None,
    "racktel.receivers.daos": None,
    "racktel.jobs.store": "JobStore",
    "racktel.jobs.model": """Severity Signal Finding IoSize Job Timeline JobFilter Page Histogram
        Host Overview RUNNING ENDED UNKNOWN""",
    # What the above take, return, raise or name.
    "racktel.errors": "ConfigError TooLarge",
    "racktel.jobs.catalog": "SIGNALS METRICS NUMBERS",
    "racktel.jobs.database": "StoreError",
    "racktel.jobs.records": "Record",
    "racktel.jobs.tracks": "Samples Channel",
    "racktel.model.points": "Point",
    "racktel.model.resource": "Resource",
    "racktel.service": "Service",
    "racktel.stats": "Stats",
}


def static():
    return {*_python(), *_commands(main, "racktel"), *_components(), *_variables()}


def _python():
    for path, listed in PUBLIC.items():
        module = importlib.import_module(path)
        for name in listed.split() if listed else module.__all__:
            yield from _described(f"{path}:{name}", getattr(module, name))
    from racktel.jobs.catalog import NUMBERS, SIGNALS

    for word, table in ("figure", NUMBERS), ("signal", SIGNALS):
        yield from (f"{word} {name} [{one.unit}]" for name, one in table.items())


def _described(name, thing):
    yield f"python {name}"
    if inspect.isfunction(thing) or inspect.ismethod(thing):
        yield from _arguments(name, thing)
    elif isinstance(thing, enum.EnumType):
        yield from (f"python {name}.{one.name} = {one.value}" for one in thing)
    elif inspect.isclass(thing) and thing.__module__.startswith("racktel"):
        if not issubclass(thing, Exception) or inspect.isfunction(thing.__init__):
            yield from _arguments(name, thing)
        for base in thing.__mro__:
            if base.__module__.startswith("racktel"):
                fields = dataclasses.fields(base) if dataclasses.is_dataclass(base) else ()
                yield from (f"python {name}.{field.name}" for field in fields)
                for member in vars(base):
                    if not member.startswith("_") and member != "settings_class":
                        yield from _described(f"{name}.{member}", getattr(thing, member))


def _arguments(name, function):
    """A new required argument changes the first line, and so does not pass for an addition."""
    parameters = inspect.signature(function).parameters.values()
    named = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    yield f"python {name} needs ({', '.join(p.name for p in named if p.default is p.empty)})"
    for place, one in enumerate(parameters):
        by_name = one.kind in (one.KEYWORD_ONLY, one.VAR_KEYWORD)
        yield f"python {name} takes {one.name}" + ("" if by_name else f" at {place}")


def _commands(command, name):
    yield f"command {name}"
    for parameter in command.params:
        for flag in parameter.opts + parameter.secondary_opts:
            yield f"command {name} {flag if flag.startswith('-') else flag.upper()}"
            choices = parameter.type.choices if isinstance(parameter.type, click.Choice) else ()
            yield from (f"command {name} {flag}={choice}" for choice in choices)
    if isinstance(command, click.Group):
        context = click.Context(command)
        for word in command.list_commands(context):
            yield from _commands(command.get_command(context, word), f"{name} {word}")


def _components():
    from racktel.engine.service_settings import ServiceSettings

    for entry in reference.entries():
        for name in entry.names:
            yield f"key {entry.section}.{name}"
            yield from (f"key {entry.section}.{name}.{key}" for key, *_ in entry.settings)
        for metric, kind, labels, _ in entry.metrics:
            yield f"metric {metric} {kind}"
            yield from (f"metric {metric} by {label}" for label in re.findall(r"[\w.]+", labels))
    for key, *_ in reference._setting_rows(ServiceSettings, None, "service.", False):
        yield f"key {key}"


def _variables():
    for package in "racktel", "racktel.pipelines", "racktel.receivers":
        for path in Path(importlib.import_module(package).__file__).parent.rglob("*"):
            if path.suffix in (".py", ".yaml"):
                yield from (f"variable {n}" for n in re.findall(r"RACKTEL_\w+", path.read_text()))


def served(release, processes):
    """Routes, JSON keys and own metrics, from a collector that runs on the release's files."""
    store, queue = processes.folder / "served.db", processes.folder / "served-queue"
    store.write_bytes(gzip.decompress((release / "jobs.db.gz").read_bytes()))
    with contextlib.closing(sqlite3.connect(store)) as database, database:
        database.execute("UPDATE hosts SET last_seen = unixepoch()")  # as when it was recorded
    shutil.copytree(release / "queue", queue)
    ports = {name: free_port() for name in ("otlp", "influxdb", "prometheus", "status", "portal")}
    at = {name: f'endpoint: "127.0.0.1:{port}"' for name, port in ports.items()}
    found = set()
    for words in (
        ["jobs", "show", "101", "--json", "--db", store],
        ["jobs", "list", "--json", "--db", store],
        ["queue", "list", "--json", "-d", queue],
    ):
        found |= _keys(f"json {' '.join(words[:2])}", json.loads(racktel(*words).stdout))
    processes.racktel(f"""
extensions:
  health_check: {{{at["status"]}}}
  portal: {{{at["portal"]}, url: {store}}}
receivers:
  otlp: {{protocols: {{http: {{{at["otlp"]}}}}}}}
  influxdb: {{{at["influxdb"]}}}
  host:
exporters:
  prometheus: {{{at["prometheus"]}}}
  file: {{path: served.json}}
service:
  extensions: [health_check, portal]
  pipelines:
    metrics: {{receivers: [otlp, influxdb, host], exporters: [prometheus, file]}}
    logs: {{receivers: [otlp], exporters: [file]}}
    traces: {{receivers: [otlp], exporters: [file]}}
""")
    pages = "/ /jobs /job/101 /host/n1 /overview".split()
    for name, method, paths, body in (
        ("otlp", "POST", [f"/v1/{signal}" for signal in Signal], "{}"),
        ("influxdb", "POST", ["/write", "/api/v2/write", "/api/write"], "m v=1"),
        ("influxdb", "GET", ["/ping", "/health"], None),
        ("prometheus", "GET", ["/metrics"], None),
        ("status", "GET", ["/", "/live", "/ready", "/status", "/metrics"], None),
        ("portal", "GET", ["/style.css", *pages, *(f"/api{page}" for page in pages[1:])], None),
    ):
        headers = {"Content-Type": "application/json"} if name == "otlp" else {}
        for path in paths:
            status, reply = scenes.call(ports[name], method, path, body, headers)
            found.add(f"route {name} {method} {path} {status}")
            if path == "/status" or (name == "portal" and path.startswith("/api")):
                found |= _keys(f"json {name} {path}", json.loads(reply))
            elif (name, path) == ("status", "/metrics"):
                found |= {f"metric {n}" for n in re.findall(r"# TYPE (.*)", reply.decode())}
    status = racktel("status", "--json", f"127.0.0.1:{ports['status']}").stdout
    return found | _keys("json status", json.loads(status))


def _keys(prefix, value, path=""):
    if isinstance(value, list):
        return set().union(*(_keys(prefix, item, f"{path}[]") for item in value))
    found = set()
    # The keys of these are data, and depend on the machine and the moment.
    if isinstance(value, dict) and not path.endswith(("items", "errors", "dropped", "why_absent")):
        for key, child in value.items():
            found |= {f"{prefix} {path}.{key}", *_keys(prefix, child, f"{path}.{key}")}
    return found
