"""Chooses among an exporter's endpoints, and makes and counts each attempt."""

import asyncio
import dataclasses
import hashlib
import random
import re
import time
from itertools import dropwhile, islice
from operator import attrgetter
from typing import TYPE_CHECKING, Any, NamedTuple

from racktel.caching import BoundedCache
from racktel.component import Rejected
from racktel.engine.delivery.losses import add_rejected, count_rejected
from racktel.engine.delivery.recall import Recall, Recalled
from racktel.errors import (
    BadData,
    ConfigError,
    RacktelError,
    RateLimited,
    TryAgain,
    Unreachable,
    describe,
)
from racktel.model.batch import Batch, Part
from racktel.model.resource import HOST, INSTANCE, Resource
from racktel.model.signal import Signal

if TYPE_CHECKING:
    from racktel.engine.delivery.exporter import Exporter

# An endpoint that hangs costs a whole timeout, so it rests for several times what it cost.
_REST_PER_SECOND_LOST = 4


class Outcome(NamedTuple):
    rejected: Rejected | None = None
    error: Exception | None = None
    unsent: Batch | None = None  # with an error: the part that no endpoint took


class Endpoint:
    def __init__(self, exporter: "Exporter[Any]", started: bool) -> None:
        self.exporter = exporter
        self.started = started
        self.starting = asyncio.Lock()
        address = exporter.settings.endpoint
        # A login or a query can hold a secret.
        self.name = re.sub(r"(^|//).*@|\?.*", r"\1", address) if isinstance(address, str) else ""
        self.failing_since: float | None = None  # wall clock
        self.last_error = ""
        self.rest_until = 0.0


class Endpoints:
    """Shared by an exporter's signals. The exporter serves the first; each other gets a copy."""

    def __init__(self, exporter: "Exporter[Any]") -> None:
        self._settings = exporter.settings
        self._stats = exporter.stats
        self._log = exporter.log
        self._all = [Endpoint(exporter, started=True)]
        for address in self._settings.endpoints[1:]:
            settings = dataclasses.replace(self._settings, endpoint=address, endpoints=[])
            try:
                copy = type(exporter)(settings, exporter.context)
            except (RacktelError, ValueError) as error:
                raise ConfigError(f"exporters.{exporter.id}: {error}") from None
            copy.stats = exporter.stats
            copy.validate()
            self._all.append(Endpoint(copy, started=False))
        self._spreads = len(self._all) > 1 and self._settings.endpoint_strategy == "spread"
        self._rankings: BoundedCache[str, list[Endpoint]] = BoundedCache(50_000)
        self._users = 0

    def join(self, signal: Signal) -> None:
        for endpoint in self._all[1:]:
            endpoint.exporter.check_signal(signal)

    def expect_repeats(self) -> None:
        for endpoint in self._all:
            endpoint.exporter.expect_repeats()

    def acquire(self) -> None:
        self._users += 1

    async def release(self) -> None:
        """The last sender to stop closes the copies."""
        self._users -= 1
        for endpoint in () if self._users else self._all[1:]:
            if endpoint.started:
                endpoint.started = False
                try:
                    await endpoint.exporter.stop()
                except Exception as error:
                    self._log.error("%s did not stop cleanly: %s", endpoint.name, describe(error))

    def status(self) -> list[dict[str, Any]]:
        self._forget_old_failures()
        working = [one for one in self._all if one.failing_since is None]
        active = working if self._spreads else working[:1]
        return [
            {
                "endpoint": one.name,
                "state": "active" if one in active else "standby" if one in working else "failing",
                "failing_since": one.failing_since,
                "last_error": one.last_error,
            }
            for one in self._all
        ]

    def _forget_old_failures(self) -> None:
        """A standby gets no request that would clear it, and may have failed for one sender."""
        standby = dropwhile(attrgetter("failing_since"), () if self._spreads else self._all)
        for one in islice(standby, 1, None):
            if one.rest_until < time.monotonic():
                one.failing_since, one.last_error = None, ""

    async def send(
        self, batch: Batch, again: bool = False, recall: Recall | None = None
    ) -> Outcome:
        """`again` says that some of it may have arrived before."""
        if len(self._all) == 1:
            return await self._attempt(self._all[0], batch, again, recall)
        return await self._send_avoiding(batch, {}, again, recall)

    async def _send_avoiding(
        self, batch: Batch, failed: dict[Endpoint, Exception], again: bool, recall: Recall | None
    ) -> Outcome:
        if len(failed) == len(self._all):
            causes = "; ".join(describe(error) for error in failed.values())
            hint = min(e.retry_after if isinstance(e, TryAgain) else 0 for e in failed.values())
            kinds = Unreachable, RateLimited
            alike = (one for one in kinds if all(isinstance(e, one) for e in failed.values()))
            kind = next(alike, TryAgain)
            return Outcome(None, kind(f"every endpoint failed: {causes}", hint), batch)

        async def send_share(endpoint: Endpoint, share: Batch) -> Outcome:
            outcome = await self._attempt(endpoint, share, again, recall)
            if (error := outcome.error) is None or isinstance(error, BadData | Recalled):
                return outcome
            sooner = recall
            if recall and isinstance(error, TimeoutError):
                sooner = recall.after_timeout(self._settings.timeout)
            return await self._send_avoiding(share, failed | {endpoint: error}, True, sooner)

        shares = self._shares(batch, failed)
        if len(shares) == 1:
            return await send_share(*shares[0])
        return _combined(await asyncio.gather(*(send_share(*share) for share in shares)))

    def _shares(
        self, batch: Batch, failed: dict[Endpoint, Exception]
    ) -> list[tuple[Endpoint, Batch]]:
        now = time.monotonic()
        untried = [one for one in self._all if one not in failed]
        usable = [one for one in untried if one.rest_until <= now] or untried
        if not self._spreads:
            return [(usable[0], batch)]
        parts: dict[Endpoint, list[Part]] = {}
        for part in batch.parts:
            chosen = next(one for one in self._ranking(part[0]) if one in usable)
            parts.setdefault(chosen, []).append(part)
        return [(endpoint, batch.with_parts(own)) for endpoint, own in parts.items()]

    def _ranking(self, resource: Resource) -> list[Endpoint]:
        """Rendezvous hashing: all senders agree, and losing an endpoint moves only its hosts."""
        attributes = resource.attributes
        key = str(attributes.get(HOST) or attributes.get(INSTANCE) or sorted(attributes.items()))

        def score(endpoint: Endpoint) -> bytes:
            text = f"{endpoint.name.rstrip('/')}\0{key}"
            return hashlib.blake2b(text.encode(errors="replace"), digest_size=8).digest()

        known = self._rankings.get(key)
        return known or self._rankings.put(key, sorted(self._all, key=score), 1 + len(key) // 256)

    async def _attempt(
        self, endpoint: Endpoint, batch: Batch, again: bool, recall: Recall | None
    ) -> Outcome:
        began, exporter = time.monotonic(), endpoint.exporter
        try:
            async with asyncio.timeout(self._settings.timeout):
                if not endpoint.started:
                    await self._start(endpoint)
                answer = (exporter.send_again if again else exporter.send)(batch)
                rejected = await (recall.wait_for(answer) if recall else answer)
        except BadData as error:
            self._answered(endpoint)
            return Outcome(None, error, batch)
        except Exception as error:
            if isinstance(error, TimeoutError):
                exporter.expect_repeats()
            if not isinstance(error, Recalled):
                self._failed(endpoint, error, time.monotonic() - began)
            return Outcome(None, error, batch)
        self._answered(endpoint)
        lost = min(max(rejected.items, 0), batch.items) if rejected else 0
        self._stats.count("sent", batch.signal, batch.items - lost)
        if rejected and lost:
            count_rejected(self._stats, batch, rejected)
        elif rejected:
            self._stats.error("warning", f"the destination warns: {rejected.message}")
        return Outcome(rejected)

    async def _start(self, endpoint: Endpoint) -> None:
        """At first use, so that a standby which is down holds up nothing."""
        async with endpoint.starting:
            if not endpoint.started:
                try:
                    await endpoint.exporter.start()
                except BaseException:
                    await endpoint.exporter.stop()
                    raise
                endpoint.started = True

    def _answered(self, endpoint: Endpoint) -> None:
        if endpoint.failing_since is not None:
            endpoint.failing_since, endpoint.last_error, endpoint.rest_until = None, "", 0.0
            if len(self._all) > 1:
                self._log.info("%s answers again", endpoint.name)

    def _failed(self, endpoint: Endpoint, error: Exception, seconds: float) -> None:
        endpoint.failing_since = endpoint.failing_since or time.time()
        endpoint.last_error = "".join(c if c.isprintable() else " " for c in describe(error)[:300])
        rest = max(self._settings.failback_interval, _REST_PER_SECOND_LOST * seconds)
        endpoint.rest_until = time.monotonic() + rest * random.uniform(0.5, 1.5)
        if len(self._all) > 1:
            self._stats.error("endpoint_failed", f"{endpoint.name} failed: {endpoint.last_error}")


def _combined(outcomes: list[Outcome]) -> Outcome:
    """A failure that can be retried outranks a rejection, which the retry will meet again."""
    rejected = None
    for outcome in outcomes:
        rejected = add_rejected(rejected, outcome.rejected)
    errors = [outcome.error for outcome in outcomes if outcome.error]
    if not errors:
        return Outcome(rejected)
    unsent = Batch.join([outcome.unsent for outcome in outcomes if outcome.unsent])
    return Outcome(rejected, min(errors, key=lambda error: isinstance(error, BadData)), unsent)
