"""A source: how many files wait in a spool folder."""

import os

from racktel.api import Absent, Metric, Readings, Source, SourceSettings, setting

FILES = Metric.gauge("spool.files", "{file}", "Files waiting", labels="folder", integer=True)


class SpoolSettings(SourceSettings):
    folder: str = setting("The folder to watch.", default="/var/spool/mail")


class SpoolSource(Source[SpoolSettings]):
    """Counts the files in a spool folder."""

    metrics = (FILES,)

    async def collect(self, readings: Readings) -> None:
        folder = self.settings.folder
        if not os.path.isdir(folder):
            raise Absent(f"there is no {folder}")
        readings.add(FILES, len(os.listdir(folder)), folder=folder)
