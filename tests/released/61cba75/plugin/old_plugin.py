"""Written against this release, partly past `racktel.api`, as real plugins are. Never update it."""

import racktel.polling.source
from racktel import paths
from racktel.api import Metric, Settings, SourceSettings, setting
from racktel.component import Processor
from racktel.delivery.exporter import Exporter, PushSettings

LEVEL = Metric.gauge("old.level")


class OldSourceSettings(SourceSettings):
    level: float = setting("What to report.")


class OldSource(racktel.polling.source.Source[OldSourceSettings]):
    async def collect(self, readings):
        readings.add(LEVEL, self.settings.level)


class OldProcessor(Processor[Settings]):
    def process(self, batch):
        return batch.with_parts(batch.parts)


class OldExporterSettings(PushSettings):
    path: str = setting("Absolute, or in the state directory.")


class OldExporter(Exporter[OldExporterSettings]):
    async def send(self, batch):
        with open(paths.state_directory() / self.settings.path, "ab") as file:
            file.write(batch.encode())
