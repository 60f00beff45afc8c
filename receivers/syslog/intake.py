"""Turns what the listeners receive into batches, and counts what is refused."""

import time
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from racktel.api import BadData, Batch, Resource, Signal
from racktel.component.stats import Stats
from racktel.model.logs import LogRecord, log_batch
from racktel.model.resource import HOST

from .parser import Parser
from .settings import SyslogSettings

_MOST_BAD_BYTES = 2**16


class Peer(NamedTuple):
    ip: str
    port: int
    transport: str


class Intake:
    def __init__(self, settings: SyslogSettings, stats: Stats) -> None:
        self._settings = settings
        self._stats = stats
        self._parser = Parser(
            settings.protocol, settings.zone(), not settings.allow_skip_pri_header
        )

    def batch(
        self,
        messages: Iterable[tuple[int, bytes | BadData]],
        peer: Peer,
        add_peer: bool,
        origin: Mapping[str, str],
    ) -> Batch:
        """Messages come with their number on the connection; a packet's is 0."""
        now_ns, added = time.time_ns(), tuple(self._settings.attributes.items())
        if add_peer:
            added += (("net.peer.ip", peer.ip), ("net.peer.port", str(peer.port)))
            added += (("net.transport", f"IP.{peer.transport}"),)
        resources: dict[object, Resource] = {}
        records = []
        for number, message in messages:
            if record := self._record(message, number, peer, now_ns):
                attributes = dict(record.attributes + added)
                host = attributes.get("hostname") or peer.ip
                if host not in resources:
                    resources[host] = Resource.of({HOST: host, **self._settings.resource})
                record = record._replace(attributes=tuple(attributes.items()))
                records.append((resources[host], record))
        return log_batch("racktel.syslog", records, now_ns, origin)

    def _record(
        self, message: bytes | BadData, number: int, peer: Peer, now_ns: int
    ) -> LogRecord | None:
        which = f"message {number}" if number else "a packet"
        if isinstance(message, BadData):
            self._stats.drop(
                "framing", Signal.LOGS, 1, f"{which} from {peer.ip}: {message}", peer.ip
            )
            return None
        if not (text := _text_of(message.rstrip(b"\r\n\0"))):
            return None
        try:
            return self._parser.parse(text, now_ns)
        except BadData as error:
            action, detail = self._settings.on_error, f"{which} from {peer.ip}: {error}"
            if action == "drop":
                self._stats.drop("malformed", Signal.LOGS, 1, detail, peer.ip)
            elif action == "drop_quiet":
                self._stats.dropped["malformed", Signal.LOGS] += 1
            elif action == "send":
                self._stats.error("malformed", detail)
            else:
                self._stats.errors["malformed"] += 1
            passed_on = LogRecord(text, attributes=(("syslog.error", str(error)),))
            return passed_on if action.startswith("send") else None


def _text_of(message: bytes) -> str:
    """Bytes that are not UTF-8 are spelt out, unless so many that it would hold the loop."""
    if len(message) > _MOST_BAD_BYTES:
        if (text := message.decode(errors="replace")).count("\ufffd") > _MOST_BAD_BYTES:
            return text
    return message.decode(errors="backslashreplace")
