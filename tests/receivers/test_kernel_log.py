"""A pipe stands in for /dev/kmsg, with records as Documentation/ABI/testing/dev-kmsg has them."""

import contextlib
import os

import pytest

from racktel.extensions.file_storage import FileStorage
from racktel.receivers.kernel_log import KernelLogReceiver
from racktel.testing import build
from tests.log_records import records, until

RING = (
    b"6,0,0,-;Linux version 6.1\n"
    b"3,1,5140900,-,caller=T7;EDAC MC0: 1 CE; caf\\xc3\\xa9\\x0a2,9,9,-;forged\n"
    b" SUBSYSTEM=edac\n DEVICE=+edac:mc0\n"
)


@contextlib.asynccontextmanager
async def reading(root, boot, ring, **keys):
    """Yields the receiver, and a function that adds records."""
    (root / "proc/sys/kernel/random").mkdir(parents=True, exist_ok=True)
    (root / "proc/sys/kernel/random/boot_id").write_text(boot)
    if not (root / "dev").exists():
        (root / "dev").mkdir()
        os.mkfifo(root / "dev/kmsg")
    storage = build(FileStorage)
    storage.context.section = "extensions"
    receiver = build(KernelLogReceiver, {"root_path": str(root), "storage": "test"} | keys)
    receiver.context.components = [storage]
    with open(root / "dev/kmsg", "r+b", buffering=0) as device:
        device.write(ring)
        await receiver.start()
        try:
            yield receiver, device.write
        finally:
            await receiver.stop()


async def test_only_facility_zero_is_marked_as_the_kernels(tmp_path):
    ring = RING + b"11,2,6000000,-;EDAC MC0: 1 UE\n"
    async with reading(tmp_path, "a", ring, start_at="beginning") as (receiver, _):
        await until(lambda: records(receiver))
    found = records(receiver)
    assert [(r.resource["racktel.log.writer"], r.severity, r.body) for r in found] == [
        ("kernel", (9, "info"), "Linux version 6.1"),
        ("kernel", (17, "err"), "EDAC MC0: 1 CE; café\\x0a2,9,9,-;forged"),
        ("user", (17, "err"), "EDAC MC0: 1 UE"),
    ]
    assert found[1].attributes["kernel.device"] == "+edac:mc0"
    assert found[1].time_ns - found[0].time_ns == 5_140_900_000


async def test_it_goes_on_where_it_was_and_begins_anew_after_a_reboot(tmp_path):
    async def bodies(boot, ring, more):
        async with reading(tmp_path, boot, ring) as (receiver, write):
            write(more)
            await until(lambda: records(receiver) and records(receiver)[-1].body == "last")
        return [record.body[:5] for record in records(receiver)], receiver.stats.dropped

    assert await bodies("a", RING, b"4,2,7,-;last\n") == (["last"], {})
    ring = RING + b"4,2,7,-;last\n4,3,8,-;while\n"
    lost = {("overwritten", "logs"): 5}
    assert await bodies("a", ring, b"4,9,9,-;last\n") == (["while", "last"], lost)
    assert await bodies("b", RING, b"4,2,7,-;last\n") == (["Linux", "EDAC ", "last"], {})


@pytest.mark.parametrize("has_device", [False, True])
async def test_it_starts_without_the_device_or_a_place_for_its_position(tmp_path, has_device):
    if has_device:
        (tmp_path / "dev").mkdir()
        (tmp_path / "dev/kmsg").write_bytes(RING)
    keys = {"root_path": str(tmp_path), "storage": "absent", "start_at": "beginning"}
    receiver = build(KernelLogReceiver, keys)
    receiver.validate()
    await receiver.start()
    await until(lambda: len(records(receiver)) == 2 * has_device)
    await receiver.stop()
    assert not receiver.stats.errors
    assert ("cannot read" in receiver.stats.skipped) != has_device
