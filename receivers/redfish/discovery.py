"""Walks a BMC once, to learn which resources hold its readings: one source a chassis and kind."""

from dataclasses import dataclass, field
from typing import NamedTuple

from . import sensors
from .client import ROOT, Body, Unavailable, UnreadableResource, link_in
from .parts import PartFinder
from .sensors import BmcItem, last_part, part, source_links, text
from .walker import Walker, identity, together

_SENSOR_KINDS = {"temperature", "fan", "voltage", "power"}


class PartMetrics(NamedTuple):
    """The `EnvironmentMetrics` of a processor, a drive or the like."""

    link: str
    path: str  # this and the rest are the part's
    name: str
    chassis: str


@dataclass
class Chassis:
    labels: dict[str, str]
    body: Body
    legacy: dict[str, set[str]] = field(default_factory=dict)  # link: the kinds taken from it
    collection: str | None = None
    sensors: list[str] = field(default_factory=list)
    sensor_count: int = 0  # of the whole collection
    supplies: list[tuple[str, str | None]] = field(default_factory=list)  # and their metrics
    fans: list[str] = field(default_factory=list)
    excerpts: dict[str, set[str]] = field(default_factory=dict)
    part_metrics: list[PartMetrics] = field(default_factory=list)
    covered: set[str] = field(default_factory=set)

    @property
    def polled_parts(self) -> set[str]:
        """The kinds whose health comes with their readings."""
        kinds = set().union(*self.legacy.values())
        return kinds | {
            k for k, own in (("fan", self.fans), ("power_supply", self.supplies)) if own
        }


@dataclass
class BmcPlan:
    source: str  # the system's HostName
    chassis: list[Chassis]
    sensors: frozenset[str]  # every Sensor that exists, polled or not
    components: list[tuple[str, str]]  # kind and link


async def discover(walker: Walker, with_components: bool) -> BmcPlan:
    try:
        root = await walker.client.get(ROOT)
    except UnreadableResource as error:
        raise Unavailable(str(error)) from None
    offered = part(root, "ProtocolFeaturesSupported", "ExpandQuery")
    if offered.get("NoLinks") is True:
        walker.abilities.expand = "$expand=." + ("($levels=1)" if offered.get("Levels") else "")
    found = await walker.members(link_in(root, "Chassis"))
    if not found:
        raise Unavailable(str(walker.failures[0]) if walker.failures else "it lists no chassis")
    systems = await walker.members(link_in(root, "Systems"))
    chassis = [Chassis(_labels(link, body), body) for link, body in found]
    finder = PartFinder(walker, set())
    for link, body in systems:
        await finder.routine("system", link, body, set())
    # A chassis may forget to list its processors' sensors.
    processors = [one for one in finder.found if one[0] == "processor"]
    strays = [s for *_, body in await _metrics_of(walker, processors) for s in source_links(body)]
    known: set[str] = set()
    await together(_choose_sensors(walker, one, strays, known) for one in chassis)
    await together(_choose_subsystems(walker, one, frozenset(known)) for one in chassis)
    for (link, body), one in zip(found, chassis, strict=True):
        await finder.routine("chassis", link, body, one.polled_parts)
    await _choose_part_metrics(walker, finder.found, chassis, known)
    components = [(kind, link) for kind, link, _ in finder.found]
    if with_components:
        managers = await walker.members(link_in(root, "Managers"))
        components += [("manager", link) for link, _ in managers]
    source = text(*(system.get("HostName") for _, system in systems))
    return BmcPlan(source, chassis, frozenset(known), components if with_components else [])


async def _metrics_of(
    walker: Walker, parts: list[tuple[str, str, Body]]
) -> list[tuple[PartMetrics, Body]]:
    wanted = [
        PartMetrics(
            own,
            identity(link).removeprefix(ROOT),
            text(body.get("Name")),
            last_part(link_in(body, "Links", "Chassis") or ""),
        )
        for kind, link, body in parts
        if kind != "chassis" and part(body, "Status").get("State") != "Absent"
        if (own := link_in(body, "EnvironmentMetrics"))
    ]
    bodies = await together(walker.get(one.link) for one in wanted)
    return [(one, body) for one, body in zip(wanted, bodies, strict=True) if body]


async def _choose_part_metrics(
    walker: Walker, parts: list[tuple[str, str, Body]], chassis: list[Chassis], known: set[str]
) -> None:
    """An excerpt is polled unless it copies a Sensor, for which its chassis has chosen."""
    listed = tuple(identity(one.collection) + "/" for one in chassis if one.collection)
    by_name = {one.labels["chassis"]: one for one in chassis}
    for metrics, body in await _metrics_of(walker, parts):
        sources = [s for s in source_links(body) if identity(s) not in known]
        unread = [s for s in sources if identity(s).startswith(listed)]
        known.update(identity(link) for link, _ in await walker.get_all(unread))
        # Even if it reads nothing yet, as on a host that is off.
        if sensors.has_own_excerpts(body, frozenset(known)):
            by_name.get(metrics.chassis, chassis[0]).part_metrics.append(metrics)


def _labels(link: str, body: Body) -> dict[str, str]:
    placement, postal = part(body, "Location", "Placement"), part(body, "Location", "PostalAddress")
    return {
        "chassis": last_part(link),
        "rack": text(placement.get("Rack")),
        "row": text(placement.get("Row")),
        "datacenter": text(postal.get("DataCenter")),
        "room": text(postal.get("Room")),
    }


async def _legacy_items(walker: Walker, link: str, is_thermal: bool) -> list[BmcItem]:
    body = await walker.get(link) or {}
    items = list(sensors.legacy_items(body))
    if is_thermal and body.get("Fans") and not any(i.kind == "fan" and i.is_live for i in items):
        # iLO 4 gives its fans' speeds only to a client that does not claim OData 4.
        try:
            plain = await walker.client.get(link, odata=False)
        except UnreadableResource:
            return items
        if any(item.kind == "fan" and item.is_live for item in sensors.legacy_items(plain)):
            walker.abilities.no_odata.add(link)
            walker.bodies[identity(link)] = plain
            return list(sensors.legacy_items(plain))
    return items


async def _choose_sensors(
    walker: Walker, chassis: Chassis, strays: list[str], known: set[str]
) -> None:
    """The old model wins where it has readings: it is one request, and has Telegraf's ids."""
    legacy: dict[str, list[BmcItem]] = {}
    for name in "Thermal", "Power":
        if link := link_in(chassis.body, name):
            legacy[link] = await _legacy_items(walker, link, name == "Thermal")
    in_legacy = {item.kind for items in legacy.values() for item in items}
    live_legacy = {item.kind for items in legacy.values() for item in items if item.is_live}
    found: list[tuple[str, BmcItem]] = []
    chassis.collection = link_in(chassis.body, "Sensors")
    if chassis.collection and not _SENSOR_KINDS <= live_legacy:
        members = await walker.members(chassis.collection)
        chassis.sensor_count = len(members)
        below = identity(chassis.collection) + "/"
        members += await walker.get_all([s for s in strays if identity(s).startswith(below)])
        unique = {identity(link): (link, body) for link, body in members}
        known.update(unique)
        found = [
            (link, i) for link, body in unique.values() if (i := sensors.sensor_item(link, body))
        ]
    live_sensors = {item.kind for _, item in found if item.is_live}
    # Where nothing reads yet, as on a host that is off, the old model is still preferred.
    from_legacy = live_legacy | (in_legacy - live_sensors)
    for link, items in legacy.items():
        if kinds := from_legacy & {item.kind for item in items}:
            chassis.legacy[link] = kinds
    chassis.sensors = [link for link, item in found if item.kind not in from_legacy]
    chassis.covered = from_legacy | {item.kind for _, item in found}


async def _choose_subsystems(walker: Walker, chassis: Chassis, known: frozenset[str]) -> None:
    """What neither the old model nor a Sensor gives may still be in the subsystems."""
    if "power_supply" not in chassis.covered:
        power = await walker.get(link_in(chassis.body, "PowerSubsystem"))
        supplies = await walker.members(link_in(power, "PowerSupplies"))
        chassis.supplies = [(link, link_in(body, "Metrics")) for link, body in supplies]
    missing = {"temperature", "fan", "power"} - chassis.covered
    thermal = await walker.get(link_in(chassis.body, "ThermalSubsystem")) if missing else None
    if "fan" in missing:
        chassis.fans = [link for link, _ in await walker.members(link_in(thermal, "Fans"))]
    missing.discard("fan")
    for link in link_in(thermal, "ThermalMetrics"), link_in(chassis.body, "EnvironmentMetrics"):
        if link and missing:
            items = sensors.excerpt_items(await walker.get(link) or {}, known)
            if kinds := missing & {item.kind for item in items}:
                chassis.excerpts[link] = kinds
                missing -= kinds
    chassis.body = {}
