"""The `batch` processor."""

from racktel.api import Batch, Context, Duration, Processor, Settings, setting

_UNUSED = "Accepted for compatibility: exporters send at once when idle, and merge when busy."


class BatchSettings(Settings):
    send_batch_max_size: int = setting("Most items in one request; 0 for no limit.", default=0)
    send_batch_size: int = setting(_UNUSED, default=8192)
    timeout: Duration = setting(_UNUSED, default=Duration(0.2))
    metadata_keys: list[str] = setting(
        "Accepted for compatibility: requests are not kept apart by header.", default=[]
    )
    metadata_cardinality_limit: int = setting("Accepted for compatibility.", default=1000)

    def check(self) -> None:
        if self.send_batch_max_size < 0 or self.send_batch_size < 0:
            raise ValueError("a batch size cannot be negative")


class BatchProcessor(Processor[BatchSettings]):
    """Sets the size of the requests that its pipeline's exporters send.

    It holds no data, so it cannot lose any that was acknowledged.
    """

    def __init__(self, settings: BatchSettings, context: Context) -> None:
        super().__init__(settings, context)
        self.max_batch_items: int = settings.send_batch_max_size

    def process(self, batch: Batch) -> Batch:
        return batch
