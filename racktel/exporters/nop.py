"""The `nop` exporter."""

from racktel.api import Batch, Settings, Sink


class NopExporter(Sink[Settings]):
    """Throws away all that it is given. Senders are told that their data was taken."""

    reads_items = False

    def consume(self, batch: Batch) -> None:
        pass
