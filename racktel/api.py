"""All that a component in another package needs. See docs/writing-a-source.md."""

from racktel.component import Context, Extension, Processor, Receiver, Rejected, Sink
from racktel.config.settings import ByteSize, Duration, Secret, Settings, setting
from racktel.delivery.exporter import Exporter, PushSettings
from racktel.errors import Absent, BadData, RacktelError, TryAgain
from racktel.model.batch import Batch
from racktel.model.series import Metric
from racktel.model.signal import Signal
from racktel.polling.blocking import BlockingCalls
from racktel.polling.poller import Target
from racktel.polling.readings import Readings
from racktel.polling.source import Source, SourceSettings

__all__ = [
    "Absent", "BadData", "Batch", "BlockingCalls", "ByteSize", "Context", "Duration", "Exporter",
    "Extension", "Metric", "Processor", "PushSettings", "RacktelError", "Readings", "Receiver",
    "Rejected", "Secret", "Settings", "Signal", "Sink", "Source", "SourceSettings", "Target",
    "TryAgain", "setting",
]  # fmt: skip
