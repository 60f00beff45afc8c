"""What a batcher on the way does to the nodes' requests, and what then happens to the pieces."""

from collections.abc import Iterator
from itertools import pairwise
from random import Random

from racktel.api import Batch, Frame, Layout, Signal, frame_of
from racktel.demo.cluster.playing import Delivery
from racktel.model.layout import Selection

_PLACES = 6  # at which one layout is cut, so that compiling their pieces does not take all day
_CUT, _LATE, _REPEATED = 0.5, 0.02, 0.02


def cut_up(deliveries: list[Delivery], seed: int | str) -> list[Delivery]:
    """Half of all scopes come in two to four requests, in any order, some late and some twice."""
    chance, found = Random(f"{seed}/cuts"), []
    places: dict[int, list[int]] = {}
    selections: dict[tuple[Layout, int, int], Selection] = {}

    def pieces(frame: Frame) -> Iterator[Frame]:
        count = frame.layout.count
        possible = places.setdefault(count, chance.choices(range(count), k=_PLACES))
        cuts = chance.sample(possible, chance.randint(1, 3)) if chance.random() < _CUT else []
        for first, end in pairwise(sorted({0, *cuts, count})):
            if (key := (frame.layout, first, end)) not in selections:
                selections[key] = Selection(frame.layout, range(first, end))
            yield selections[key].apply(frame)

    for moment, batch in deliveries:
        if batch.signal is not Signal.METRICS:
            found.append(Delivery(moment, batch))
            continue
        for resource, chunk in batch.parts:
            for piece in pieces(frame_of(chunk)):
                request = Batch(Signal.METRICS, [(resource, piece)])
                delay = chance.uniform(0, 300 if chance.random() < _LATE else 1)
                found.append(Delivery(moment + delay, request))
                if chance.random() < _REPEATED:
                    found.append(Delivery(moment + chance.uniform(1, 600), request))
    return sorted(found, key=lambda delivery: delivery.time)
