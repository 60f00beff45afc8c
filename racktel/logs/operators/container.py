"""The `container` operator: the log files of Docker, containerd and CRI-O."""

import re
from collections.abc import Iterable
from functools import lru_cache
from typing import Any, Literal

import msgspec

from racktel.config.settings import ByteSize, setting
from racktel.errors import BadData
from racktel.logs.operators.entry import EntryField, LogEntry, ReadFrom
from racktel.logs.operators.parsers import TextParser, TextParserSettings, json_reader
from racktel.logs.operators.recombine import RecombineSettings
from racktel.logs.operators.times import time_reader

_PATH = "log.file.path"
_STREAMS = "stdout", "stderr"
_POD_PATH = re.compile(
    r"/([^_/]+)_([^_/]+)_([0-9a-f-]+)/([^._/]+)/([0-9]+)\.log(?:\.[0-9]{8}-[0-9]{6})?\Z"
)
_POD_KEYS = "namespace.name", "pod.name", "pod.uid", "container.name", "container.restart_count"
_LOG, _STREAM, _TIME = (EntryField(f"attributes.{key}") for key in ("log", "stream", "time"))
_IOSTREAM = EntryField('attributes["log.iostream"]')
_NANOSECONDS = tuple(10 ** (9 - digits) for digits in range(10))  # by a fraction's length
_read_json = json_reader()


class _DockerLine(msgspec.Struct, forbid_unknown_fields=True, gc=False):
    log: str
    stream: str
    time: str


_decode_docker = msgspec.json.Decoder(_DockerLine).decode


class ContainerLogSettings(TextParserSettings):
    type: Literal["container"] = setting("Reads a container runtime's lines.")
    format: Literal["", "docker", "crio", "containerd"] = setting("Or detected.", default="")
    add_metadata_from_filepath: bool = setting(
        "Name the pod and the container; needs `include_file_path`.", default=True
    )
    max_log_size: ByteSize = setting("The longest line to reassemble.", default=ByteSize(2**20))

    def build(self) -> "ContainerLog":
        return ContainerLog(self)


class ContainerLog(TextParser[ContainerLogSettings]):
    def __init__(self, settings: ContainerLogSettings) -> None:
        super().__init__(settings, self._fields)
        self._read_time = time_reader("gotime", "2006-01-02T15:04:05.999999999Z07:00")
        self._pieces = RecombineSettings(
            type="recombine",
            combine_field="body",
            combine_with="",
            is_last_entry="attributes.logtag == 'F'",
            max_log_size=settings.max_log_size,
            max_batch_size=0,
            max_unmatched_batch_size=0,
        ).build()
        self._is_plain = self._is_usual and not (settings.body or settings.if_ or self._steps)

    def process(self, entries: list[LogEntry]) -> list[LogEntry]:
        """An ordinary line shares all but its text and time with the one before it.

        That is worked out once; any other line takes the long way, with the same result.
        """
        passed: list[LogEntry] = []
        may_be_docker = self.settings.format in ("", "docker")
        may_be_cri, unfinished = self.settings.format != "docker", self._pieces.groups
        attributes = resource = pod = source = None
        known: dict[tuple[str, str], dict[str, Any]] = {}
        second, second_ns, zone = "", 0, "Z"
        for entry in entries:
            try:
                if entry.attributes is not attributes or entry.resource is not resource:
                    attributes, resource, known = entry.attributes, entry.resource, {}
                    pod, source = None, self._pieces.source_of(entry)
                    pod = self._pod(entry) if self._is_plain else None
                if (line := entry.body)[0] == "{" and may_be_docker:
                    fields = _decode_docker(line)
                    stamp, stream, tag, text = fields.time, fields.stream, "", fields.log
                else:
                    stamp, stream, tag, text = line.split(" ", 3)
                    if tag != "F" or stream not in _STREAMS or not may_be_cri:
                        raise ValueError
                    if unfinished and source in unfinished:
                        raise ValueError
                if stamp[:20] != second or not stamp.endswith(zone):
                    second, zone = "", "Z" if stamp[-1] == "Z" else stamp[-6:]
                    second_ns = self._read_time(f"{stamp[:20]}0{zone}")
                    second = stamp[:20]
                digits = stamp[20 : -len(zone)]
                time_ns = second_ns + int(digits) * _NANOSECONDS[len(digits)]
                if pod is None or not (digits.isdigit() and digits.isascii()):
                    raise ValueError
            except (BadData, ValueError, TypeError, LookupError, AttributeError, RecursionError):
                self._process_any(entry, passed)
                continue
            if (shared := known.get((stream, tag))) is None:
                added = {"log.iostream": stream} | ({"logtag": tag} if tag else {})
                kept = {k: v for k, v in attributes.items() if k not in ("log", "stream", "time")}
                shared = known[stream, tag] = kept | added
            entry.body, entry.time_ns, entry.attributes, entry.resource = text, time_ns, shared, pod
            passed.append(entry)
        return passed

    def _process_any(self, entry: LogEntry, passed: list[LogEntry]) -> None:
        try:
            if self.applies is None or self.applies(entry):
                is_docker = self._is_docker(self._from.text_of(entry))
                self.apply(entry)
                entry.time_ns = self._read_time(_TIME.get(entry))
                _TIME.take(entry)
                entry.body = _LOG.take(entry)
                _IOSTREAM.set(entry, _STREAM.take(entry))
                entry.resource = self._pod(entry)
                if not is_docker:
                    self._pieces.add(entry, entry.attributes.get("logtag") == "F", passed)
                    return
        except BadData as error:
            if not self.survives(error):
                return
        passed.append(entry)

    def _is_docker(self, line: str) -> bool:
        form = self.settings.format
        return form == "docker" if form else line.startswith("{")

    def _fields(self, line: str) -> dict[str, Any]:
        if self._is_docker(line):
            return _read_json(line)
        words = line.split(" ", 3)
        if len(words) < 3 or words[1] not in _STREAMS:
            raise BadData("the line is not in the format of Docker, containerd or CRI-O")
        return dict(zip(("time", "stream", "logtag", "log"), [*words, ""], strict=False))

    def _pod(self, entry: LogEntry) -> dict[str, Any]:
        """The entry's resource, with what its file's path says."""
        if not self.settings.add_metadata_from_filepath:
            return entry.resource
        if type(path := entry.attributes.get(_PATH)) is not str:
            raise BadData("`add_metadata_from_filepath` needs `include_file_path: true`")
        if not (pod := len(path) <= 4096 and _pod_of(path)):
            raise BadData(f"{path[:200]} is not the path of a pod's log")
        return entry.resource | pod if entry.resource else pod

    def release(self, everything: bool) -> list[LogEntry]:
        return self._pieces.release(everything)

    def held(self) -> Iterable[ReadFrom]:
        return self._pieces.held()


@lru_cache(maxsize=1024)
def _pod_of(path: str) -> dict[str, Any]:
    found = _POD_PATH.search(path)
    return {f"k8s.{key}": found[n] for n, key in enumerate(_POD_KEYS, 1)} if found else {}
