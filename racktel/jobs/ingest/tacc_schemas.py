"""Each daemon's schema lines. They come only once a day, so they must outlive caches and us."""

import logging
from pathlib import Path
from typing import Literal

import msgspec

from racktel.system.state_files import write_atomically

MAX_HOSTS = 100_000
MAX_CHARACTERS = 8 * 2**20  # of all that differ

_log = logging.getLogger("racktel.tacc")


class _Saved(msgspec.Struct):
    version: Literal[1]
    texts: list[str]
    hosts: dict[str, int]  # to a place in `texts`


class KnownSchemas:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._hosts: dict[str, str] = {}  # the newest last
        try:
            saved = msgspec.json.decode(path.read_bytes(), type=_Saved)
            self._hosts = {host: saved.texts[place] for host, place in saved.hosts.items()}
        except FileNotFoundError:
            pass
        except (OSError, ValueError, IndexError, msgspec.DecodeError) as error:
            _log.warning("cannot read TACC Stats' schemas from %s: %s", path, error)

    def get(self, host: str) -> str:
        """The host's own, or else the newest of any host, or else nothing."""
        return self._hosts.get(host) or next(reversed(self._hosts.values()), "")

    def put(self, host: str, text: str) -> None:
        hosts = self._hosts
        if hosts.get(host) == text:
            hosts[host] = hosts.pop(host)
            return
        hosts.pop(host, None)
        hosts[host] = next((same for same in {*hosts.values()} if same == text), text)
        if len(hosts) > MAX_HOSTS:
            del hosts[next(iter(hosts))]
        texts = dict.fromkeys(hosts.values())
        while sum(map(len, texts)) > MAX_CHARACTERS:
            del texts[next(iter(texts))]
        self._hosts = {name: own for name, own in hosts.items() if own in texts}
        self._save({own: place for place, own in enumerate(texts)})

    def _save(self, places: dict[str, int]) -> None:
        saved = _Saved(1, [*places], {host: places[text] for host, text in self._hosts.items()})
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            write_atomically(self._path, msgspec.json.encode(saved))
        except OSError as error:
            _log.warning("cannot keep TACC Stats' schemas in %s: %s", self._path, error)
