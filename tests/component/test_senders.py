import logging

from racktel.api import Resource, Signal, sender_of
from racktel.component.stats import Stats


def test_a_sender_is_a_host_and_its_job_or_service():
    origin = {"client.address": "10.0.0.7"}
    names = [
        sender_of(Resource.of(attributes), origin)
        for attributes in (
            {"host.name": "c1", "job.id": 7, "service.name": "app"},
            {"host.name": "c1", "service.name": "app"},
            {"host.name": "c1"},
            {"service.name": "app"},
            {},
        )
    ]
    assert names == ["c1/7", "c1/app", "c1", "10.0.0.7/app", "10.0.0.7"]


def test_a_flood_of_names_hides_neither_the_worst_sender_nor_the_latest():
    stats = Stats(logging.getLogger("quiet"))
    stats.drop("series_limit", Signal.METRICS, 500, "too many", sender="greedy\x1b[2J")
    for number in range(5000):
        stats.drop("too_old", Signal.METRICS, 2, sender=f"h{number}")
    stats.refuse("too_large", "latest", "over the limit")
    shown = {one["sender"]: one for one in stats.losses.worst(20)}
    assert shown["greedy [2J"]["dropped"] == {"series_limit": 500}
    assert shown["latest"]["refused"] == {"too_large": 1}
    everyone = stats.losses.worst(10_000)
    assert len(everyone) <= 1025
    assert sum(one["dropped"].get("too_old", 0) for one in everyone) == 10_000


def test_a_loss_that_goes_on_is_shown_with_all_that_its_sender_has_lost():
    stats = Stats(logging.getLogger("test"))
    for sender, items in ("n1", 1000), ("n2", 7), ("n1", 200), ("n1", 34):
        stats.drop("overflow", Signal.LOGS, items, "too fast", sender)
    causes = {loss["sender"]: loss["cause"] for loss in stats.recent_losses()}
    assert causes["n1"].endswith("too fast (1,234 so far)") and causes["n2"].endswith("too fast")
