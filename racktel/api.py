"""All that a component, a signal or a finding in another package needs.

See docs/writing-a-source.md. Each name is imported on first use, so that a processor does not pay
for aiohttp, nor a relay for NumPy.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from racktel.caching import BoundedCache
    from racktel.component import Context, Extension, Processor, Receiver, Rejected, Sink
    from racktel.component.budget import off_loop
    from racktel.component.senders import peer_of, sender_of
    from racktel.config.settings import ByteSize, Duration, Secret, Settings, setting, unhonoured
    from racktel.engine.delivery.exporter import Exporter, PushSettings, SerialSettings
    from racktel.engine.polling.blocking import BlockingCalls
    from racktel.engine.polling.poller import Target
    from racktel.engine.polling.readings import Readings
    from racktel.engine.polling.source import Source, SourceSettings
    from racktel.errors import (
        Absent,
        BadData,
        ConfigError,
        RacktelError,
        TooLarge,
        TryAgain,
        describe,
    )
    from racktel.jobs.analysis.findings.evidence import Evidence
    from racktel.jobs.analysis.findings.rule import FindingRule
    from racktel.jobs.signals.declaration import (
        Feed,
        Figure,
        JobSignal,
        average,
        counter,
        high_water,
        label_is,
        level,
        own_counter,
        peak,
        ratio,
        total,
    )
    from racktel.model.batch import Batch, frame_of
    from racktel.model.layout import Frame, Layout, PerLayout
    from racktel.model.resource import Resource
    from racktel.model.series import Metric, Scope, Series
    from racktel.model.signal import Signal
    from racktel.net.auth import AuthSettings, with_credentials
    from racktel.net.http_client import HttpClient
    from racktel.net.http_server import (
        BodyReader,
        HttpListener,
        IntakeSettings,
        ListenerSettings,
        origin_of,
    )
    from racktel.net.tls import ClientTls
    from racktel.system.commands import run_command
    from racktel.system.paths import state_directory
    from racktel.system.state_files import write_atomically

__all__ = [
    "Absent", "AuthSettings", "BadData", "Batch", "BlockingCalls", "BodyReader", "BoundedCache",
    "ByteSize", "ClientTls", "ConfigError", "Context", "Duration", "Evidence", "Exporter",
    "Extension", "Feed", "Figure", "FindingRule", "Frame", "HttpClient", "HttpListener",
    "IntakeSettings", "JobSignal", "Layout", "ListenerSettings", "Metric", "PerLayout", "Processor",
    "PushSettings", "RacktelError", "Readings", "Receiver", "Rejected", "Resource", "Scope",
    "Secret", "Series", "Settings", "Signal", "Sink", "Source", "SourceSettings", "Target",
    "TooLarge", "TryAgain", "average", "counter", "describe", "frame_of", "high_water", "label_is",
    "level", "origin_of", "own_counter", "peak", "ratio", "run_command", "setting",
    "state_directory", "total", "with_credentials", "write_atomically",
    "off_loop", "peer_of", "sender_of", "unhonoured",
    "SerialSettings",
]  # fmt: skip

_NAMES_BY_MODULE = {
    "caching": "BoundedCache",
    "component": "Context Extension Processor Receiver Rejected Sink",
    "component.budget": "off_loop",
    "component.senders": "peer_of sender_of",
    "config.settings": "ByteSize Duration Secret Settings setting unhonoured",
    "engine.delivery.exporter": "Exporter PushSettings SerialSettings",
    "engine.polling.blocking": "BlockingCalls",
    "engine.polling.poller": "Target",
    "engine.polling.readings": "Readings",
    "engine.polling.source": "Source SourceSettings",
    "errors": "Absent BadData ConfigError RacktelError TooLarge TryAgain describe",
    "jobs.analysis.findings.evidence": "Evidence",
    "jobs.analysis.findings.rule": "FindingRule",
    "jobs.signals.declaration": """Feed Figure JobSignal average counter high_water label_is
        level own_counter peak ratio total""",
    "model.batch": "Batch frame_of",
    "model.layout": "Frame Layout PerLayout",
    "model.resource": "Resource",
    "model.series": "Metric Scope Series",
    "model.signal": "Signal",
    "net.auth": "AuthSettings with_credentials",
    "net.http_client": "HttpClient",
    "net.http_server": "BodyReader HttpListener IntakeSettings ListenerSettings origin_of",
    "net.tls": "ClientTls",
    "system.commands": "run_command",
    "system.paths": "state_directory",
    "system.state_files": "write_atomically",
}

if not TYPE_CHECKING:  # or a type checker would accept every misspelt name

    def __getattr__(name: str) -> Any:
        for module, names in _NAMES_BY_MODULE.items():
            if name in names.split():
                found = globals()[name] = getattr(import_module(f"racktel.{module}"), name)
                return found
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        return __all__
