"""Joins consecutive entries into one, such as the lines of a stack trace."""

import time
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field
from typing import Literal

from racktel.config.settings import ByteSize, Duration, setting
from racktel.errors import BadData
from racktel.logs.operators.entry import EntryField, LogEntry, ReadFrom
from racktel.logs.operators.expression import condition
from racktel.logs.operators.operator import Operator, OperatorSettings

MAX_RECORD_BYTES = 2 * 2**20  # so that a record fits the 4 MiB of one request
MAX_HELD_BYTES = 32 * 2**20
_PIECE_BYTES = 64  # what holding one costs, besides its text


class RecombineSettings(OperatorSettings):
    type: Literal["recombine"] = setting("Joins consecutive records.")
    combine_field: str = setting("The field whose texts are joined.")
    is_first_entry: str = setting("True for the first of a group.", default="")
    is_last_entry: str = setting("Or true for the last.", default="")
    combine_with: str = setting("Goes between them.", default="\n")
    source_identifier: str = setting(
        "Records are joined only if this is the same.", default='attributes["log.file.path"]'
    )
    overwrite_with: Literal["oldest", "newest"] = setting(
        "Whose other fields are kept.", default="oldest"
    )
    force_flush_period: Duration = setting("The longest wait for more.", default=Duration(5))
    max_batch_size: int = setting("The most records in a group.", default=1000)
    max_unmatched_batch_size: int = setting("The same, before any has matched.", default=100)
    max_sources: int = setting("The most open groups.", default=1000)
    max_log_size: ByteSize = setting("A longer group is closed.", default=ByteSize(0))

    def build(self) -> "Recombine":
        if bool(self.is_first_entry) == bool(self.is_last_entry):
            raise ValueError("set one of `is_first_entry` and `is_last_entry`")
        return Recombine(self)


@dataclass(slots=True)
class _Group:
    entry: LogEntry
    began: float
    # Of its first entry from each source: a group can span a file's rotation.
    starts: dict[Hashable, ReadFrom] = field(default_factory=dict)
    texts: list[str] = field(default_factory=list)
    entries: int = 0
    size: int = 0
    has_matched: bool = False


class Recombine(Operator[RecombineSettings]):
    def __init__(self, settings: RecombineSettings) -> None:
        super().__init__(settings)
        self.groups: dict[Hashable, _Group] = {}  # the oldest first
        self._matches = condition(settings.is_first_entry or settings.is_last_entry)
        self._field = EntryField(settings.combine_field)
        self._identifier = EntryField(settings.source_identifier)
        self._max_size = min(settings.max_log_size or MAX_RECORD_BYTES, MAX_RECORD_BYTES)
        self._held_bytes = 0

    def process(self, entries: list[LogEntry]) -> list[LogEntry]:
        passed: list[LogEntry] = []
        for entry in entries:
            try:
                if self.applies is None or self.applies(entry):
                    self.add(entry, self._matches(entry), passed)
                    continue
            except BadData as error:
                if not self.survives(error):
                    continue
            passed.append(entry)
        return passed

    def source_of(self, entry: LogEntry) -> Hashable:
        name = self._identifier.find(entry)
        return name if name and type(name) is str else entry.read_from.source

    def add(self, entry: LogEntry, matches: bool, passed: list[LogEntry]) -> None:
        """Groups that this completes go to `passed`. Raises BadData."""
        settings, source, text = self.settings, self.source_of(entry), self._field.text_of(entry)
        if matches and settings.is_first_entry and source in self.groups:
            passed.append(self._close(source))
        if (group := self.groups.get(source)) is None:
            if self.groups and len(self.groups) >= settings.max_sources:
                passed.append(self._close(next(iter(self.groups))))
            group = self.groups[source] = _Group(entry, time.monotonic())
        elif settings.overwrite_with == "newest":
            group.entry = entry
        group.starts.setdefault(entry.read_from.source, entry.read_from)
        group.has_matched |= matches
        text = settings.combine_with + text if group.size else text
        size = len(text) if text.isascii() else len(text.encode(errors="replace"))
        group.texts.append(text)
        group.entries += 1
        group.size += size
        self._held_bytes += size + _PIECE_BYTES
        if (
            (matches and settings.is_last_entry)
            or group.size > self._max_size
            or 0 < settings.max_batch_size <= group.entries
            or (not group.has_matched and 0 < settings.max_unmatched_batch_size <= group.entries)
        ):
            passed.append(self._close(source))
        while self._held_bytes > MAX_HELD_BYTES:
            passed.append(self._close(max(self.groups, key=lambda key: self.groups[key].size)))

    def _close(self, source: Hashable) -> LogEntry:
        group = self.groups.pop(source)
        self._held_bytes -= group.size + _PIECE_BYTES * group.entries
        self._field.set(group.entry, "".join(group.texts))
        group.entry.read_from = next(iter(group.starts.values()))  # a later operator may hold it
        return group.entry

    def release(self, everything: bool) -> list[LogEntry]:
        before = time.monotonic() - self.settings.force_flush_period
        due = [key for key, group in self.groups.items() if everything or group.began <= before]
        return [self._close(source) for source in due]

    def held(self) -> Iterable[ReadFrom]:
        return (start for group in self.groups.values() for start in group.starts.values())
