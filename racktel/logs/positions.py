"""How far a log source has read, kept in a `file_storage` folder."""

import asyncio
import time
from pathlib import Path
from typing import Any, Generic, TypeVar
from urllib.parse import quote

import msgspec

from racktel.component import Component
from racktel.engine.delivery.storage import QueueStorage
from racktel.errors import RacktelError, describe
from racktel.system.state_files import make_folder, write_atomically

FORMAT = 1
SAVE_SECONDS = 1.0  # after a kill, what was read in this long may come twice

T = TypeVar("T")


class _Saved(msgspec.Struct):
    format: int
    position: msgspec.Raw


class Positions(Generic[T]):
    """Without `storage`, it keeps nothing."""

    def __init__(self, owner: Component[Any], storage: str, kind: type[T]) -> None:
        self._owner, self._storage_id, self._kind = owner, storage.strip(), kind
        self._path: Path | None = None
        self._written = b""
        self._next_save = 0.0
        self._writing: asyncio.Future[None] | None = None
        self.is_damaged = False
        self.saved_ns = 0  # when what `load` found was written

    def storage(self) -> QueueStorage[Any] | None:
        """Raises ConfigError."""
        name = self._storage_id
        return self._owner.context.extension(name, QueueStorage) if name else None

    def load(self, *, lock: bool = True) -> T | None:
        """None at the first start, or if `is_damaged`. Raises RacktelError or OSError."""
        if not (storage := self.storage()):
            return None
        if lock:
            storage.claim()
        name = quote(self._owner.id, safe="").replace("file_log", "filelog", 1)
        path = storage.folder / "positions" / f"{name[:240]}.json"
        make_folder(path.parent)
        self._path = path
        try:
            saved = msgspec.json.decode(path.read_bytes(), type=_Saved)
            if saved.format > FORMAT:
                self._path = None
                raise RacktelError(f"{path} was written by a newer release of racktel")
            self.saved_ns = path.stat().st_mtime_ns
            return msgspec.json.decode(saved.position, type=self._kind)
        except FileNotFoundError:
            return None
        except (ValueError, RecursionError):
            self._owner.stats.error("positions", f"{path} is damaged; reading from the beginning")
            self.is_damaged = True
            return None

    @property
    def is_due(self) -> bool:
        return self._path is not None and time.monotonic() >= self._next_save

    async def save(self, position: T) -> None:
        """A failure is reported, and costs only repeats after the next start."""
        content = msgspec.json.encode({"format": FORMAT, "position": position})
        if self._writing:  # its caller was cancelled, and it must not overtake this one
            await asyncio.wait([self._writing])
        if self._path is None or content == self._written:
            return
        self._next_save, self._written = time.monotonic() + SAVE_SECONDS, b""
        write = asyncio.to_thread(write_atomically, self._path, content, mode=0o600)
        self._writing = asyncio.ensure_future(write)
        try:
            await asyncio.shield(self._writing)
            self._written = content
        except OSError as error:
            self._owner.stats.error("positions", f"cannot save {self._path}: {describe(error)}")
        self._writing = None
