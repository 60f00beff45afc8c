"""The `filelog` receiver's settings, under the Collector's keys."""

import codecs
from typing import Any, Literal

from racktel.api import ByteSize, Duration, Settings, setting, unhonoured
from racktel.logs.operators.recombine import MAX_RECORD_BYTES
from racktel.logs.parsing import ParsingSettings
from racktel.model.patterns import pattern

from .globs import Globs

_CODECS = {"": "utf-8", "ascii": "utf-8", "us-ascii": "utf-8", "utf-16": "utf-16-le"}
_CODECS |= {"utf16": "utf-16-le", "utf-8-raw": "utf-8", "utf8-raw": "utf-8"}
_REFUSED = {
    "header": "use `operators`",
    "ordering_criteria": "use `exclude` or `exclude_older_than`",
    "delete_after_read": "racktel never changes a log",
    "acquire_fs_lock": "racktel never makes a log's writer wait",
}


class MultilineSettings(Settings):
    line_start_pattern: str = setting("A record begins where this matches.", default="")
    line_end_pattern: str = setting("Or it ends where this matches.", default="")
    omit_pattern: bool = setting("Leave the match out of the record.", default=False)

    def check(self) -> None:
        if self.line_start_pattern and self.line_end_pattern:
            raise ValueError("set only one of `line_start_pattern` and `line_end_pattern`")
        self.compiled()

    def compiled(self) -> Any:
        text = self.line_start_pattern or self.line_end_pattern
        return pattern(f"(?m){text}") if text else None


class FilelogSettings(ParsingSettings):
    include: list[str] = setting("The files, with `*`, `**`, `?`, `[a-z]` and `{a,b}`.")
    exclude: list[str] = setting("Files to leave out.", default=[])
    exclude_older_than: Duration = setting(
        "Leave out files unchanged for this long; 0 leaves out none.", default=Duration(0)
    )
    poll_interval: Duration = setting("How often to look for more.", default=Duration(0.2))
    multiline: MultilineSettings = setting("Records of several lines.", default=MultilineSettings())
    force_flush_period: Duration = setting(
        "An unfinished record is taken once unchanged for this long; 0 is never.",
        default=Duration(0.5),
    )
    encoding: str = setting("Such as `utf-16le` or `latin1`; `nop` gives bytes.", default="utf-8")
    preserve_leading_whitespaces: bool = setting("Do not trim the start.", default=False)
    preserve_trailing_whitespaces: bool = setting("Do not trim the end.", default=False)
    max_log_size: ByteSize = setting("The longest record, up to 2MiB.", default=ByteSize(2**20))
    max_log_size_behavior: Literal["split", "truncate"] = setting(
        "Whether the rest of a longer one makes more records.", default="split"
    )
    fingerprint_size: ByteSize = setting(
        "A file is known by this many first bytes.", default=ByteSize(1000)
    )
    on_truncate: Literal["read_whole_file", "read_new", "ignore"] = setting(
        "For a file that has shrunk but begins as before.", default="read_whole_file"
    )
    compression: Literal["", "gzip", "auto"] = setting(
        "A file that is gzip is unpacked in any case, unless `encoding` is `nop`.", default=""
    )
    max_concurrent_files: int = setting("The most files to hold open.", default=1024)
    include_file_name: bool = setting("Add `log.file.name`.", default=True)
    include_file_path: bool = setting("Add `log.file.path`.", default=False)
    include_file_name_resolved: bool = setting("Add `log.file.name_resolved`.", default=False)
    include_file_path_resolved: bool = setting("Add `log.file.path_resolved`.", default=False)
    include_file_owner_name: bool = setting("Add `log.file.owner.name`.", default=False)
    include_file_owner_group_name: bool = setting("Add `log.file.owner.group.name`.", default=False)
    include_file_permissions: bool = setting("Add `log.file.permissions`.", default=False)
    include_file_record_number: bool = setting("Add `log.file.record_number`.", default=False)
    include_file_record_offset: bool = setting("Add `log.file.record_offset`.", default=False)
    max_batches: int = unhonoured("all files take turns", default=0, unless=[0])
    initial_buffer_size: ByteSize = unhonoured("a turn reads 256KiB", default=ByteSize(0))
    polls_to_archive: int = unhonoured(
        "the last 1,000 files that went away are remembered", default=0, unless=[0]
    )
    skip_unmodified_files: bool = unhonoured(
        "an unchanged file is never opened", default=True, unless=[True]
    )
    file_cache_advise: bool = unhonoured(
        "the page cache is left alone", default=False, unless=[False]
    )
    header: dict[str, Any] = setting("Not supported.", default={})
    ordering_criteria: dict[str, Any] = setting("Not supported.", default={})
    delete_after_read: bool = setting("Not supported.", default=False)
    acquire_fs_lock: bool = setting("Not supported.", default=False)

    def check(self) -> None:
        super().check()
        for key, instead in _REFUSED.items():
            if getattr(self, key):
                raise ValueError(f"`{key}` is not supported; {instead}")
        if not any(self.include):
            raise ValueError("`include` names no file")
        Globs(self.include, self.exclude)
        if self.max_log_size < 1 or self.max_concurrent_files < 1 or self.poll_interval < 0.001:
            raise ValueError(
                "`max_log_size` and `max_concurrent_files` must be above 0, and `poll_interval` "
                "at least 1ms"
            )
        if not 16 <= self.fingerprint_size <= 2**16:
            raise ValueError("`fingerprint_size` is from 16 to 64KiB")
        if self.multiline.compiled() and "\n".encode(self.codec() or "utf-16") != b"\n":
            raise ValueError(f"`multiline` is not for `{self.encoding}`; use `recombine`")
        self.codec()

    def unhonoured_keys(self) -> list[tuple[str, str]]:
        is_over = self.max_log_size > MAX_RECORD_BYTES
        return [("max_log_size", "a record has at most 2MiB")] if is_over else []

    def codec(self) -> str | None:
        """None for `nop`."""
        name = self.encoding.strip().lower()
        if name == "nop":
            return None
        try:
            codec = codecs.lookup(_CODECS.get(name, name)).name
            if "\n".encode(codec) in (b"\n", b"\n\0", b"\0\n"):
                return codec
        except (LookupError, ValueError):
            pass
        raise ValueError(f"`{self.encoding}` is not an encoding known here, such as utf-16le")
