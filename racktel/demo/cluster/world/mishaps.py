"""What goes wrong with the monitoring, and is no fault of any job."""

from random import Random

from racktel.demo.cluster.world.model import Outage, SimulatedNode, Site

_MARGIN_SECONDS = 180


def add(site: Site, chance: Random) -> None:
    for node in site.nodes:
        node.skew = chance.uniform(-240, 240) if chance.random() < 0.15 else chance.gauss(0, 0.5)
        for run, task in node.work:
            task.loses_prolog = site.has_hooks and chance.random() < 0.03
            task.loses_epilog = chance.random() < 0.05
            moment = chance.uniform(run.start - 60, run.end)
            if chance.random() < 0.05:
                node.delays.append((moment, moment + chance.uniform(60, 3600)))
            if chance.random() < 0.07:
                kind = chance.choice(["stop", "kill", "loss"])
                length = chance.choice([chance.uniform(3, 20), chance.uniform(120, 1500)])
                _add_outage(node, Outage(kind, moment, moment + length))


def _add_outage(node: SimulatedNode, outage: Outage) -> None:
    """Unless it would hide a planted fault, which nobody could then be asked to find."""
    taken = [(run.start, run.end) for run, _ in node.work if run.fault]
    taken += [(other.start, other.end) for other in node.outages]
    first, last = outage.start - _MARGIN_SECONDS, outage.end + _MARGIN_SECONDS
    if not any(start < last and first < end for start, end in taken):
        node.outages.append(outage)
