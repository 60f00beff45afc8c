"""What a push exporter is, and the settings that all of them share."""

from typing import Literal, TypeVar

from racktel.component import Component, Rejected
from racktel.config.settings import ByteSize, Duration, Settings, setting
from racktel.model.batch import Batch
from racktel.model.signal import Signal

# The Collector's gRPC receiver refuses anything over 4 MiB.
MAX_REQUEST_BYTES = 4 * 2**20 - 2**16


class RetrySettings(Settings):
    enabled: bool = setting("Whether to retry a failed request.", default=True)
    initial_interval: Duration = setting("The first wait.", default=Duration(0.5))
    multiplier: float = setting("How each wait grows.", default=1.5)
    randomization_factor: float = setting("Jitter, as a share of the wait.", default=0.5)
    max_interval: Duration = setting("The longest wait.", default=Duration(30))
    max_elapsed_time: Duration = setting(
        "Give up on data after failing for this long; 0 never does.", default=Duration(0)
    )

    def check(self) -> None:
        if self.multiplier < 1 or not 0 <= self.randomization_factor <= 1:
            raise ValueError("`multiplier` must be 1 or more, `randomization_factor` from 0 to 1")
        if not (self.initial_interval and self.max_interval):
            raise ValueError("`initial_interval` and `max_interval` must be above 0")


class QueueSettings(Settings):
    enabled: bool = setting("Accepted for compatibility: there is always a queue.", default=True)
    max_bytes: ByteSize = setting("The most encoded data to hold.", default=ByteSize(64 * 2**20))
    queue_size: int = setting("A further limit, counted by `sizer`; 0 is none.", default=0)
    sizer: Literal["requests", "items", "bytes"] = setting(
        "What `queue_size` counts.", default="requests"
    )
    num_consumers: int = setting(
        "Accepted for compatibility: requests are merged and sent in order.", default=1
    )
    wait_for_result: bool = setting(
        "Accepted for compatibility: senders always wait until their data is safe.", default=True
    )
    block_on_overflow: bool = setting(
        "Accepted for compatibility: a full queue tells senders to retry.", default=False
    )


class PushSettings(Settings):
    timeout: Duration = setting("The limit for one attempt.", default=Duration(30))
    best_effort: bool = setting(
        "Acknowledge senders without waiting for this exporter.", default=False
    )
    max_request_bytes: ByteSize = setting(
        "Larger batches are split; measured as uncompressed OTLP.",
        default=ByteSize(MAX_REQUEST_BYTES),
    )
    retry_on_failure: RetrySettings = setting("How to retry.", default=RetrySettings())
    sending_queue: QueueSettings = setting("Where data waits.", default=QueueSettings())

    def check(self) -> None:
        if not self.timeout or self.max_request_bytes < 1024:
            raise ValueError("`timeout` must be above 0 and `max_request_bytes` at least 1KiB")


P = TypeVar("P", bound=PushSettings)


class Exporter(Component[P]):
    """Only sends. The engine queues, merges, splits, times out, retries and counts."""

    def check_signal(self, signal: Signal) -> None:
        """Called for each signal that a pipeline gives it. Raises ConfigError."""

    async def send(self, batch: Batch) -> Rejected | None:
        """Return once the destination has the batch.

        Raise BadData if it rejects the batch for good. Any other error is retried;
        TryAgain can say when.
        """
        raise NotImplementedError
