"""The parts of a machine, as a BMC links them, and the way from a bad rollup down to its cause."""

from collections.abc import Iterator

from .client import ROOT, Body, link_in
from .sensors import BmcItem, component, objects, part
from .walker import Walker, identity, links_in

MAX_DEPTH = 6

# By the property that leads to it. These are read at every check: rollups often leave them out.
_ROUTINE = {
    "Processors": "processor",
    "Memory": "memory",
    "Storage": "storage",
    "SimpleStorage": "storage",
    "Controllers": "controller",
    "Drives": "drive",
    "Volumes": "volume",
    "NetworkAdapters": "network_adapter",
    "PowerSubsystem": "subsystem",
    "ThermalSubsystem": "subsystem",
    "PowerSupplies": "power_supply",
    "Batteries": "battery",
    "Fans": "fan",
    "Pumps": "pump",
    "LeakDetection": "subsystem",
    "LeakDetectors": "leak_detector",
}
# These are many, and are read only under a part that is unwell.
_ON_SUSPICION = {
    "SubProcessors": "processor",
    "PCIeDevices": "pcie_device",
    "PCIeFunctions": "pcie_device",
    "NetworkInterfaces": "network_adapter",
    "EthernetInterfaces": "port",
    "NetworkPorts": "port",
    "Ports": "port",
    "FabricAdapters": "network_adapter",
    "CoolantConnectors": "coolant_connector",
    "SmartStorage": "storage",  # this and the rest are iLO 4's and 5's
    "ArrayControllers": "controller",
    "PhysicalDrives": "drive",
    "LogicalDrives": "volume",
}
# Those that stand in their owner's body.
_EMBEDDED = {
    "StorageControllers": "controller",
    "Devices": "drive",
    "ProcessorSummary": "summary",
    "MemorySummary": "summary",
    "Redundancy": "redundancy",
    "FanRedundancy": "redundancy",
    "PowerSupplyRedundancy": "redundancy",
}


class PartFinder:
    """Finds each part once. `known` are links that lead to no new one."""

    def __init__(self, walker: Walker, known: set[str]) -> None:
        self._walker, self._known = walker, known
        self.found: list[tuple[str, str, Body]] = []  # kind, link and body

    async def routine(self, kind: str, link: str, body: Body, skipped: set[str]) -> None:
        """Adds this part and those below it, but for the kinds that are `skipped`."""
        wanted = {key: one for key, one in _ROUTINE.items() if one not in skipped}

        async def add(kind: str, link: str, body: Body, depth: int) -> None:
            if self._is_new(link) and not (kind == "memory" and _is_absent(body)):
                self.found.append((kind, link, body))
                for child in await self._below([body], wanted) if depth < MAX_DEPTH else ():
                    await add(*child, depth + 1)

        await add(kind, link, body, 0)

    async def causes(self, body: Body, depth: int = 0) -> None:
        """Adds the unwell parts below an unwell one."""
        oem = (part(body, "Oem", vendor, "Links") for vendor in ("Hpe", "Hp"))
        # Cooling and power are left out: they are always read.
        wanted = {key: _ROUTINE[key] for key in ("Drives", "Volumes", "Memory", "Processors")}
        holders = [body, part(body, "Links"), *oem]
        for kind, link, child in await self._below(holders, wanted | _ON_SUSPICION):
            item = component(kind, "", child)
            if item.health_code and self._is_new(link):
                self.found.append((kind, link, child))
                if depth < MAX_DEPTH:
                    await self.causes(child, depth + 1)

    def _is_new(self, link: str) -> bool:
        is_new = identity(link) not in self._known
        self._known.add(identity(link))
        return is_new

    async def _below(
        self, holders: list[Body], kinds: dict[str, str]
    ) -> list[tuple[str, str, Body]]:
        """A property holds links, or links to a collection, or links to a single part."""
        walker, found = self._walker, []
        for holder in holders:
            for key, kind in kinds.items():
                links = [link for link in links_in(holder.get(key)) if "#" not in link]
                children = await walker.get_all(links)
                if link := link_in(holder, key):
                    is_single = kind == "subsystem" or key == "SmartStorage"
                    children = await (walker.get_all([link]) if is_single else walker.members(link))
                found += [(kind, own, child) for own, child in children]
        return found


def items_of(kind: str, link: str, body: Body) -> Iterator[BmcItem]:
    """The part, then those in its body. Ids repeat across systems and controllers; paths do not."""
    path = identity(link).removeprefix(ROOT)
    yield component(kind, path, body)
    yield from embedded_items(path, body)


def embedded_items(path: str, body: Body) -> Iterator[BmcItem]:
    for key, kind in _EMBEDDED.items():
        for index, entry in enumerate(objects(body.get(key))):
            item = component(kind, f"{path}#/{key}/{index}", entry)
            item.name = item.name or key
            yield item


def _is_absent(body: Body) -> bool:
    return part(body, "Status").get("State") == "Absent"
