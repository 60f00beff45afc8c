"""An `events` receiver on a made-up host, and what it has sent."""

import asyncio
import contextlib
import time

from racktel.extensions.file_storage import FileStorage
from racktel.jobs.events.records import events_in
from racktel.receivers.events.receiver import EventsReceiver
from racktel.testing import build


def boot(root, id, age=10**5):
    (root / "proc/sys/kernel/random").mkdir(parents=True, exist_ok=True)
    (root / "proc/sys/kernel/random/boot_id").write_text(id)
    (root / "proc/stat").write_text(f"cpu  1 0 1 1 0 0 0 0\nbtime {time.time() - age:.0f}\n")


def receiver_of(root, *sources, **settings):
    storage = build(FileStorage)
    storage.context.section = "extensions"
    receiver = build(EventsReceiver, {"root_path": str(root), "storage": "test"} | settings)
    for component in receiver, *sources:
        component.context.components = [storage, receiver, *sources]
    receiver.validate()
    return receiver


@contextlib.asynccontextmanager
async def watching(root, *sources, **settings):
    receiver = receiver_of(root, *sources, **settings)
    await receiver.start()
    await asyncio.sleep(0)
    try:
        yield receiver
    finally:
        await receiver.stop()


def sent(receiver):
    """The last report of each event, as the cluster tier would read it."""
    batches = receiver.context.outlet.batches
    found = (event for batch in batches for event in events_in(batch, time.time() + 10**6)[0])
    return [*{(event.host, event.id): event for event in found}.values()]


def brief(receiver):
    return [(event.kind, event.part) for event in sent(receiver)]


async def poll(source):
    """Once, as its clock would."""
    for poller in source._current_pollers(time.time_ns()):
        await source.hand_on(poller.target, await poller.poll(time.time_ns(), 30))
