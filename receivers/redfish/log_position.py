"""Which entries of one BMC's logs have been delivered, kept in a file."""

import hashlib
import json
import os
import re
from pathlib import Path

from racktel.api import BadData, RacktelError, write_atomically
from racktel.system.textfile import read_text

from .log_entries import FINGERPRINT_BYTES

VERSION = 1
MAX_FILE_BYTES = 64 * 2**20


class Position:
    """For each log, fingerprints joined into one string of bytes, the last seen at the end."""

    def __init__(self, folder: Path, receiver: str, url: str) -> None:
        readable = re.sub(r"[^\w.-]+", "_", url.partition("://")[2])[:100]
        unique = hashlib.sha256(f"{receiver} {url}".encode()).hexdigest()[:12]
        self.path = folder / f"{readable}-{unique}.json"
        self._url = url
        self._logs: dict[str, bytes] = {}

    def known(self, log: str) -> dict[bytes, None]:
        joined = self._logs.get(log, b"")
        starts = range(0, len(joined), FINGERPRINT_BYTES)
        return dict.fromkeys(joined[at : at + FINGERPRINT_BYTES] for at in starts)

    def advance(self, log: str, present: list[bytes], spare: int) -> None:
        """`spare` more are kept, since a BMC that is restarting may list too few for a while."""
        now = set(present)
        earlier = [mark for mark in self.known(log) if mark not in now]
        self._logs[log] = b"".join(earlier[-max(spare, len(present)) :] + present)

    def load(self) -> None:
        """Raises BadData if the file is damaged, and RacktelError if it must be left alone."""
        if not self.path.exists():
            return
        if not os.access(self.path, os.R_OK):
            raise RacktelError(f"cannot read {self.path}: permission denied")
        try:
            saved = json.loads(read_text(self.path, MAX_FILE_BYTES))
            if saved["version"] != VERSION:
                raise RacktelError(f"{self.path} is from another version of racktel")
            self._logs = {log: bytes.fromhex(marks) for log, marks in saved["logs"].items()}
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
            raise BadData(f"{self.path} is damaged") from None

    def save(self) -> None:
        logs = {log: marks.hex() for log, marks in self._logs.items()}
        saved = {"version": VERSION, "bmc": self._url, "logs": logs}
        write_atomically(self.path, json.dumps(saved).encode())
