"""One BMC as a target: discovers it, then polls only what holds readings."""

import asyncio
import contextlib
import time
from collections import Counter
from collections.abc import Mapping
from typing import Any
from urllib.parse import urlsplit

from racktel.api import HttpClient, RacktelError, Readings
from racktel.model.attributes import Value
from racktel.model.resource import HOST

from . import metrics, sensors
from .client import ROOT, BmcClient, Unavailable
from .discovery import BmcPlan, Chassis, discover
from .parts import PartFinder, embedded_items, items_of
from .sensors import BmcItem
from .settings import BmcAccess, RedfishSettings
from .walker import Abilities, Walker, identity, together

_INCOMPLETE_RETRY_SECONDS = 300
_FIRST_HEALTH_WAIT = 0.25  # of the interval


class Bmc:
    """Discovery and component health can outlast a poll, so they run beside the polls."""

    def __init__(self, endpoint: BmcAccess, http: HttpClient, settings: RedfishSettings) -> None:
        self.endpoint = endpoint
        self.name = endpoint.url
        self.attributes: Mapping[str, Value] = {HOST: endpoint.host} if endpoint.host else {}
        self.client = BmcClient(endpoint, http, settings.max_requests, settings.request_timeout)
        self._settings = settings
        self._abilities = Abilities()
        self._plan: BmcPlan | None = None
        self._components: list[tuple[BmcItem, bool | None]] = []  # and whether it is powered
        self._discovery: asyncio.Task[Walker] | None = None
        self._checkup: asyncio.Task[None] | None = None
        self._discover_at = 0.0
        self._check_at = 0.0

    async def close(self) -> None:
        tasks: list[asyncio.Task[Any]] = [t for t in (self._discovery, self._checkup) if t]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        await self.client.logout()

    async def collect(self, readings: Readings) -> None:
        walker = await self._current_plan(readings)
        assert self._plan
        plan = self._plan
        common = {"address": urlsplit(self.name).hostname or "", "source": plan.source}
        found = await together(_items(walker, plan, chassis) for chassis in plan.chassis)
        for chassis, items in zip(plan.chassis, found, strict=True):
            _report(items, readings, common | chassis.labels)
        if not walker.bodies:  # no sensor at all; still find out whether it is up
            await walker.get(ROOT)
        if not any(walker.bodies.values()):
            raise Unavailable(str(walker.failures[0]) if walker.failures else "empty replies")
        for failure in walker.failures:
            readings.problem("unreadable_resource", str(failure))
            if failure.lasting:
                self._discover_soon()
        await self._check_components(plan, walker)
        for item, powered in self._components:
            labels = {**common, "member_id": item.member_id, "name": item.name}
            readings.add(metrics.HEALTH, item.health_code, kind=item.kind, **labels)
            if item.failure_predicted is not None:
                predicted = int(item.failure_predicted)
                readings.add(metrics.FAILURE_PREDICTED, predicted, kind=item.kind, **labels)
            readings.add(metrics.POWERED, None if powered is None else int(powered), **labels)

    def _discover_soon(self) -> None:
        self._discover_at = min(self._discover_at, time.monotonic() + _INCOMPLETE_RETRY_SECONDS)

    async def _current_plan(self, readings: Readings) -> Walker:
        """Make sure of a plan. The walker holds what a discovery fetched during this poll."""
        walker = Walker(self.client, self._abilities)
        began_now = self._discovery is None
        if began_now and (self._plan is None or time.monotonic() >= self._discover_at):
            self._discovery = asyncio.create_task(self._discover())
        if self._discovery and (self._plan is None or self._discovery.done()):
            await asyncio.wait([self._discovery])  # unlike awaiting it, a timeout leaves it running
            task, self._discovery = self._discovery, None
            try:
                done = task.result()
            except RacktelError as error:
                if self._plan is None:
                    raise
                readings.problem("discovery_failed", str(error))
                return walker
            for failure in done.failures:
                readings.problem("skipped_resource", str(failure))
            if began_now:
                walker.bodies = done.bodies
                walker.is_seeded = True
        return walker

    async def _discover(self) -> Walker:
        self._discover_at = time.monotonic() + self._settings.discovery_interval
        walker = Walker(self.client, self._abilities)
        try:
            self._plan = await discover(walker, bool(self._settings.health_interval))
        except RacktelError:
            self._discover_soon()
            raise
        if not all(failure.lasting for failure in walker.failures):
            self._discover_soon()
        return walker

    async def _check_components(self, plan: BmcPlan, seeded: Walker) -> None:
        if time.monotonic() < self._check_at or (self._checkup and not self._checkup.done()):
            return
        is_first = self._checkup is None
        self._check_at = time.monotonic() + self._settings.health_interval
        self._checkup = asyncio.create_task(self._check(plan, seeded))
        if is_first:  # so that a single poll shows them too
            patience = max(self._settings.collection_interval * _FIRST_HEALTH_WAIT, 1)
            await asyncio.wait([self._checkup], timeout=patience)

    async def _check(self, plan: BmcPlan, walker: Walker) -> None:
        found: list[tuple[BmcItem, bool | None]] = []
        unwell = []
        finder = PartFinder(walker, {identity(link) for _, link in plan.components})
        with contextlib.suppress(Unavailable):  # the next poll reports that
            for kind, link in plan.components:  # one at a time, to leave room for the polls
                if body := await walker.get(link):
                    item, *embedded = items_of(kind, link, body)
                    power = sensors.text(body.get("PowerState")) if kind == "system" else ""
                    found.append((item, {"On": True, "Off": False}.get(power)))
                    found += [(one, None) for one in embedded]
                    unwell += [body] if item.health_code else []
            self._components = self._components or found  # the search below may take long
            for body in unwell:
                await finder.causes(body)
        self._components = found + [(i, None) for one in finder.found for i in items_of(*one)]


async def _items(walker: Walker, plan: BmcPlan, chassis: Chassis) -> list[BmcItem]:
    items = []
    for link, body in await walker.get_all(list(chassis.legacy)):
        items += [item for item in sensors.legacy_items(body) if item.kind in chassis.legacy[link]]
        items += embedded_items(identity(link).removeprefix(ROOT), body)
    # One expanded request beats many single ones, unless nearly all of it is unwanted.
    worth_expanding = len(chassis.sensors) > max(1, chassis.sensor_count // 20)
    if chassis.collection and worth_expanding and not walker.is_seeded:
        await walker.expand(chassis.collection)
    for link, body in await walker.get_all(chassis.sensors):
        items += filter(None, [sensors.sensor_item(link, body)])
    for link, metrics_link in chassis.supplies:
        if supply := await walker.get(link):
            supply_metrics = await walker.get(metrics_link) or {}
            items.append(sensors.supply_item(link, supply, supply_metrics, plan.sensors))
    for link, body in await walker.get_all(chassis.fans):
        items.append(sensors.fan_item(link, body, plan.sensors))
    for link, body in await walker.get_all(list(chassis.excerpts)):
        found = sensors.excerpt_items(body, plan.sensors)
        items += [item for item in found if item.kind in chassis.excerpts[link]]
    parts = chassis.part_metrics
    for one, found_body in zip(
        parts, await together(walker.get(p.link) for p in parts), strict=True
    ):
        items += sensors.part_excerpt_items(one.path, one.name, found_body or {}, plan.sensors)
    return items


def _report(items: list[BmcItem], out: Readings, common: dict[str, str]) -> None:
    seen: Counter[tuple[str, str]] = Counter()
    for item in items:
        seen[item.kind, item.member_id] += 1
        repeat = seen[item.kind, item.member_id]
        member_id = item.member_id if repeat == 1 else f"{item.member_id}#{repeat}"
        labels = {**common, "member_id": member_id, "name": item.name}
        out.add(metrics.HEALTH, item.health_code, kind=item.kind, **labels)
        if not item.kind.endswith("power"):
            labels |= {"state": item.state, "health": item.health}
        for field, value in item.values.items():
            out.add(metrics.READINGS[item.kind, field], value, **labels)
