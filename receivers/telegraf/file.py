"""The `file` source."""

import glob
import os

from racktel.api import Context, RacktelError, Readings, SourceSettings, setting
from racktel.formats.influx.parser import Line, LineConverter
from racktel.system.textfile import read_text

from .fields import FileSource, declared
from .formats import DataFormat

MAX_FILES = 1000
MAX_FILE_BYTES = 4 * 2**20


class WholeFileSettings(SourceSettings, DataFormat):
    files: list[str] = setting("Paths or patterns; `**` reaches into folders.")
    file_tag: str = setting("A label for the file's name.", default="")
    file_path_tag: str = setting("A label for its path.", default="")

    def check(self) -> None:
        SourceSettings.check(self)
        DataFormat.check(self)
        if not self.files:
            raise ValueError("`files` names none")
        if self.is_text:
            raise ValueError("text cannot be a metric; the `filelog` receiver reads it as logs")


class WholeFileSource(FileSource[WholeFileSettings]):
    """Reads numbers from whole files at each poll, such as a DPU's temperature."""

    metrics = declared("MEASUREMENT", "FIELD", "its tags")

    def __init__(self, settings: WholeFileSettings, context: Context) -> None:
        super().__init__(settings, context)
        self._converter = LineConverter(self.id)

    async def collect(self, readings: Readings) -> None:
        lines, problems = await self.thread.run(self._read_all, readings.time_ns)
        if problems and not lines:
            raise RacktelError("; ".join(problems[:3]))
        if problems:
            readings.problem("unreadable_file", "; ".join(problems[:3]))
        for resource, frame in self._converter.batch(lines).frames():
            readings.add_frame(resource, frame)

    def _read_all(self, now_ns: int) -> tuple[list[Line], list[str]]:
        settings, lines, problems = self.settings, list[Line](), []
        paths: dict[str, None] = {}
        for text in settings.files:
            # In Telegraf `**` may stand within a name, as in /var/log/**.json.
            wanted = text.replace("**", "**/*") if "**" in text and "**/" not in text else text
            found = sorted(filter(os.path.isfile, glob.glob(wanted, recursive=True)))
            problems += [] if found else [f"there is no file {text}"]
            paths |= dict.fromkeys(found)
        if len(paths) > MAX_FILES:
            problems.append(f"the files beyond {MAX_FILES:,} are left out")
        for path in list(paths)[:MAX_FILES]:
            tags = {settings.file_tag: os.path.basename(path)}
            tags[settings.file_path_tag] = os.path.abspath(path)
            tags.pop("", None)
            try:
                data = read_text(path, MAX_FILE_BYTES).encode()
            except RacktelError as error:
                problems.append(str(error))
                continue
            good, errors = settings.parse(data, "file", now_ns, tags)
            lines += good
            problems += [f"{path}: {error}" for error in errors[:1]]
        return lines, problems
