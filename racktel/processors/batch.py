"""The `batch` processor."""

from racktel.api import Batch, Context, Duration, Processor, Settings, setting, unhonoured

_AT_ONCE = "exporters send at once when idle, and merge what arrives while they are busy"
_MERGED = "requests with different headers are merged, and no header is passed on"


class BatchSettings(Settings):
    send_batch_max_size: int = setting("Most items in one request; 0 for no limit.", default=0)
    send_batch_size: int = unhonoured(_AT_ONCE, default=8192, unless=[0])
    timeout: Duration = unhonoured(_AT_ONCE, default=Duration(0.2), unless=[0])
    metadata_keys: list[str] = unhonoured(_MERGED, default=[], unless=[[]])
    metadata_cardinality_limit: int = unhonoured(_MERGED, default=1000, unless=[0])

    def check(self) -> None:
        if self.send_batch_max_size < 0 or self.send_batch_size < 0:
            raise ValueError("a batch size cannot be negative")


class BatchProcessor(Processor[BatchSettings]):
    """Sets the size of the requests that its pipeline's exporters send.

    It holds no data, so it cannot lose any that was acknowledged.
    """

    reads_items = False

    def __init__(self, settings: BatchSettings, context: Context) -> None:
        super().__init__(settings, context)
        self.max_batch_items: int = settings.send_batch_max_size

    def process(self, batch: Batch) -> Batch:
        return batch
