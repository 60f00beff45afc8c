"""What a push exporter is, and the settings that all of them share."""

import dataclasses
import math
from collections.abc import Hashable, Iterator
from functools import cached_property
from typing import Any, ClassVar, Literal, TypeVar

from racktel.component import Component, Rejected
from racktel.config.settings import ByteSize, Duration, Settings, setting, unhonoured
from racktel.engine.delivery.endpoints import Endpoints
from racktel.engine.delivery.storage import QueueStorage
from racktel.model.batch import Batch
from racktel.model.resource import HOST, INSTANCE, SERVICE, Resource
from racktel.model.signal import Signal

# The Collector's gRPC receiver refuses anything over 4 MiB.
MAX_REQUEST_BYTES = 4 * 2**20 - 2**16
MAX_ENDPOINTS = 64
MAX_CONSUMERS = 100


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


class RequestSizeSettings(Settings):
    max_size: int = setting("The largest request, counted by `sizer`; 0 is no limit.", default=0)
    sizer: Literal["items", "bytes"] = setting("What `max_size` counts.", default="items")
    min_size: int = setting("Hold data until this much waits, counted by `sizer`.", default=0)
    flush_timeout: Duration = setting("The longest that it is held.", default=Duration(0.2))

    def check(self) -> None:
        if self.max_size < 0:
            raise ValueError("`max_size` cannot be negative")


class QueueSettings(Settings):
    most_consumers = MAX_CONSUMERS  # not a key

    enabled: bool = setting(
        "Off, senders wait for the destination itself, as they do whenever there is no `storage`.",
        default=True,
    )
    storage: str = setting(
        "The id of a `file_storage` extension: queue on disk, and acknowledge once synced.",
        default="",
    )
    max_bytes: ByteSize = setting(
        "The most to hold of each signal; 0 means 64MiB in memory, 1GiB on a disk, and 32MiB on "
        "tmpfs or a network file system.",
        default=ByteSize(0),
    )
    dead_letter_max_bytes: ByteSize = setting(
        "With `storage`, the most rejected data to keep; 0 means an eighth of `max_bytes`.",
        default=ByteSize(0),
    )
    queue_size: int = setting("A further limit, counted by `sizer`; 0 is none.", default=0)
    sizer: Literal["requests", "items", "bytes"] = setting(
        "What `queue_size` counts.", default="requests"
    )
    num_consumers: int = setting(
        f"The most requests at once, up to {MAX_CONSUMERS}; each series keeps its order. 0 means "
        "10 for OTLP, InfluxDB and Zipkin, 5 for remote write, and otherwise 1.",
        default=0,
    )
    wait_for_result: bool = unhonoured(
        "senders wait until their data is delivered or on disk; to acknowledge them at once, set "
        "`best_effort` on the exporter",
        default=True,
        unless=[True],
    )
    block_on_overflow: bool = setting(
        "At a full queue, senders wait for room until their deadline before they are refused.",
        default=False,
    )
    batch: RequestSizeSettings | None = setting("The size of requests.", default=None)

    def check(self) -> None:
        if self.queue_size < 0:
            raise ValueError("`queue_size` cannot be negative")
        if self.storage and not self.enabled:
            raise ValueError("`storage` needs `enabled: true`")

    def unhonoured_keys(self) -> Iterator[tuple[str, str]]:
        if not self.enabled:
            yield (
                "enabled",
                (
                    "senders do wait for the destination, but their requests are still merged, and "
                    "polled data still waits in memory, up to `max_bytes`"
                ),
            )
        if self.num_consumers > self.most_consumers:
            yield "num_consumers", f"this exporter's most requests at once is {self.most_consumers}"

    def byte_limit(self, default: int) -> int:
        limit = self.max_bytes or default
        return min(limit, self.queue_size or limit) if self.sizer == "bytes" else limit


class PushSettings(Settings):
    endpoint = ""  # not a key until a subclass declares it as one, which also enables `endpoints`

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
    send_jitter: Duration = setting(
        "Polled data waits for a random share of this, so that nodes do not all send at once.",
        default=Duration(0),
    )
    endpoints: list[str] = setting(
        "Several values of `endpoint`, as a list or with commas between them.", default=[]
    )
    endpoint_strategy: Literal["failover", "spread"] = setting(
        "Use the first of `endpoints` that works, or give each host its own.", default="failover"
    )
    failback_interval: Duration = setting(
        "About how long a failed endpoint rests while another works.", default=Duration(30)
    )

    def __post_init__(self) -> None:
        if self.endpoints:
            self._merge_endpoints()
        super().__post_init__()

    def _merge_endpoints(self) -> None:
        """Leaves all of them in `endpoints`, each checked, and the first in `endpoint`."""
        field = next((f for f in dataclasses.fields(self) if f.name == "endpoint"), None)
        given = self.endpoint
        if field is None or not isinstance(given, str):
            raise ValueError("`endpoints` is only for exporters that have an `endpoint`")
        listed = self.endpoints[0].split(",") if len(self.endpoints) == 1 else self.endpoints
        if not callable(field.default_factory) or given != field.default_factory():
            listed = [given, *listed]
        addresses = list(dict.fromkeys(filter(None, map(str.strip, listed))))
        if len(addresses) > MAX_ENDPOINTS:
            raise ValueError(f"`endpoints` takes at most {MAX_ENDPOINTS}")
        for address in addresses[1:]:
            dataclasses.replace(self, **dict[str, Any](endpoint=address, endpoints=[]))
        object.__setattr__(self, "endpoints", addresses)
        object.__setattr__(self, "endpoint", addresses[0] if addresses else given)

    def check(self) -> None:
        if not self.timeout or self.max_request_bytes < 1024:
            raise ValueError("`timeout` must be above 0 and `max_request_bytes` at least 1KiB")


class SerialSettings(PushSettings):
    """Of an exporter that writes one batch at a time."""

    def check(self) -> None:
        super().check()
        object.__setattr__(self, "sending_queue", _SerialQueue(**vars(self.sending_queue)))


class _SerialQueue(QueueSettings):
    most_consumers = 1


P = TypeVar("P", bound=PushSettings)


class Exporter(Component[P]):
    """Only sends. The engine queues, merges, splits, times out, retries and counts."""

    default_consumers: ClassVar[int] = 1  # calls of `send` at once, unless `num_consumers` is set
    # Whether one resource's metrics may be divided by series among calls that run at once.
    orders_by_series: ClassVar[bool] = True
    # With others in its pipeline, a full disk queue costs this exporter the data, and not them.
    gives_way: ClassVar[bool] = False
    # It reads a scope's series together, so a processor's limit on items would only cost it work.
    needs_whole_scopes: ClassVar[bool] = False
    # How long a stop waits for a call from a disk queue, which is made again after the start.
    parting_seconds: ClassVar[float] = math.inf

    @property
    def consumers(self) -> int:
        queue = self.settings.sending_queue
        return min(max(queue.num_consumers, 0), queue.most_consumers) or self.default_consumers

    def order_key(self, resource: Resource) -> Hashable:
        """Equal for resources that could share a series. These are never sent at the same time."""
        attributes = resource.attributes
        if INSTANCE not in attributes:
            return resource
        return tuple(str(attributes.get(key)) for key in (HOST, SERVICE, INSTANCE))

    def select(self, batch: Batch) -> Batch:
        """The part of a batch that `send` has a use for. Only that takes room in the queue."""
        return batch

    def validate(self) -> None:
        self.queue_storage()

    def queue_storage(self) -> QueueStorage[Any] | None:
        name = self.settings.sending_queue.storage.strip()
        return self.context.extension(name, QueueStorage) if name else None

    @cached_property
    def all_endpoints(self) -> Endpoints:
        return Endpoints(self)

    def check_signal(self, signal: Signal) -> None:
        """Called for each signal that a pipeline gives it. Raises ConfigError."""

    def expect_repeats(self) -> None:
        """Called after a start with a backlog, or a timeout: some of it may have arrived."""

    def before_queue(self, batch: Batch) -> Batch:
        """What to queue for a batch. Only here is `batch.origin` still known."""
        return batch

    async def send(self, batch: Batch) -> Rejected | None:
        """Return once the destination has the batch.

        Raise BadData if it rejects the batch for good, or TooLarge if it may take smaller
        ones. Any other error is retried; TryAgain can say when.
        """
        raise NotImplementedError

    async def send_again(self, batch: Batch) -> Rejected | None:
        """In place of `send`, if the destination may have some of the batch already: it was in
        the queue at the start, or an attempt has failed.
        """
        return await self.send(batch)
