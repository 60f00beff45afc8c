"""Targets from the files of `file_sd_configs`."""

import glob
import json
import os
import time
from typing import Any, NamedTuple

import msgspec

from racktel.api import RacktelError
from racktel.config.document import Node, parse_document
from racktel.system.textfile import read_text

from .settings import MAX_TARGETS, ScrapeConfig, ScrapedPage, ScrapeSettings

MAX_FILES = 10_000  # of one pattern
MAX_FILE_BYTES = 16 * 2**20


class _Group(msgspec.Struct, forbid_unknown_fields=True):
    targets: list[Any] | None = None
    labels: dict[str, str | int | None] | None = None


class _Known(NamedTuple):
    stamp: object
    read_at: float
    pages: list[ScrapedPage]


class FileDiscovery:
    """A bad entry costs only itself. A file that cannot be read keeps the targets that it had."""

    def __init__(self, settings: ScrapeSettings) -> None:
        self._settings = settings
        self._files: dict[tuple[int, str], _Known] = {}  # by the job's place, and path

    def look(self) -> tuple[list[ScrapedPage] | None, list[str]]:
        """All pages, unless nothing was read anew, and what was wrong. It blocks."""
        before, problems = self._files, list[str]()
        self._files = {}
        for place, job in enumerate(self._settings.jobs()):
            for source in job.file_sd_configs:
                for path in (path for text in source.files for path in _matching(text, problems)):
                    known, stamp = before.get((place, path)), _stamp(path)
                    is_due = known and time.monotonic() - known.read_at >= source.refresh_interval
                    if not known or known.stamp != stamp or is_due:
                        try:
                            pages = self._read(job, path, problems)
                        except RacktelError as error:
                            problems.append(str(error))
                            pages = known.pages if known else []
                        known = _Known(stamp, time.monotonic(), pages)
                    self._files[place, path] = known
        if self._files == before:
            return None, problems
        return [page for known in self._files.values() for page in known.pages], problems

    def _read(self, job: ScrapeConfig, path: str, problems: list[str]) -> list[ScrapedPage]:
        pages: list[ScrapedPage] = []
        for number, entry in enumerate(_entries(path), 1):
            try:
                group = msgspec.convert(entry, _Group)
            except msgspec.ValidationError as error:
                problems.append(f"{path}: group {number} is left out: {error}")
                continue
            labels = {k: str(v) for k, v in (group.labels or {}).items() if v is not None}
            for target in group.targets or ():
                try:
                    if not isinstance(target, str):
                        raise ValueError("it is not host:port")
                    pages += self._settings.pages_of(
                        job, [target], labels | {"__meta_filepath": path}
                    )
                except (ValueError, RacktelError) as error:
                    problems.append(f"{path}: a target of group {number} is left out: {error}")
                if len(pages) > MAX_TARGETS:
                    raise RacktelError(f"{path} names more than {MAX_TARGETS:,} targets")
        return pages


def _matching(text: str, problems: list[str]) -> list[str]:
    paths = sorted(filter(os.path.isfile, glob.glob(text, include_hidden=True)))
    if len(paths) > MAX_FILES:
        problems.append(f"{text} matches more than {MAX_FILES:,} files; the rest are left out")
    return paths[:MAX_FILES]


def _stamp(path: str) -> object:
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _entries(path: str) -> list[Any]:
    text = read_text(path, MAX_FILE_BYTES)
    try:
        is_json = path.lower().endswith(".json")
        entries = json.loads(text) if is_json else _plain(parse_document(text, path))
        json.dumps(entries, ensure_ascii=False).encode()  # a lone surrogate would fail later
    except (ValueError, RecursionError) as error:
        raise RacktelError(f"{path} is not JSON: {error}") from None
    if not isinstance(entries, list | None):
        raise RacktelError(f"{path} must be a list of groups, each with `targets`")
    return entries or []


def _plain(node: Node) -> Any:
    if isinstance(node.content, dict):
        return {key: _plain(child) for key, child in node.content.items()}
    return list(map(_plain, node.content)) if isinstance(node.content, list) else node.content
