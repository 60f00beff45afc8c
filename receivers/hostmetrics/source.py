"""The source. Each scraper is a target, so one that fails or hangs costs only itself."""

import asyncio
from collections.abc import Sequence

from racktel.api import Context, Source, Target
from racktel.model.resource import INSTANCE, local_host_name

from ..host.settings import HostSettings
from . import machine, metrics
from .filesystems import FilesystemScraper
from .processes import ProcessesScraper, ProcessScraper
from .settings import HostMetricsSettings

_SCRAPERS = (
    machine.CpuScraper, machine.LoadScraper, machine.MemoryScraper, machine.DiskScraper,
    machine.NetworkScraper, machine.PagingScraper, machine.SystemScraper, FilesystemScraper,
    ProcessesScraper, ProcessScraper,
)  # fmt: skip


class HostMetricsSource(Source[HostMetricsSettings]):
    """Reads the host as the Collector's `hostmetrics` does, under OpenTelemetry's names."""

    metrics = tuple(one for table in metrics.BY_SCRAPER.values() for one in table.values())
    warm_up_seconds = 0.5

    def __init__(self, settings: HostMetricsSettings, context: Context) -> None:
        super().__init__(settings, context)
        host = HostSettings(root_path=settings.root_path, timeout=settings.timeout)
        chosen, attributes = (
            settings.scrapers.chosen(),
            {INSTANCE: f"{local_host_name()}/{self.id}"},
        )
        self._scrapers = [
            scraper(chosen[scraper.kind], host, attributes)
            for scraper in _SCRAPERS
            if scraper.kind in chosen
        ]

    def targets(self) -> Sequence[Target]:
        return self._scrapers

    async def close(self) -> None:
        for scraper in self._scrapers:
            scraper.close()

    async def _keep_time(self) -> None:
        await asyncio.sleep(self.settings.initial_delay)
        await super()._keep_time()
