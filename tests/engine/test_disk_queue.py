"""The disk queue in this process: its bounds, damage to its files, a full disk, dead letters."""

import asyncio
import contextlib
import logging
import os
import random
import shutil
import struct
import subprocess
import time
import zlib
from pathlib import Path

import pytest

from racktel.component.stats import Stats
from racktel.engine.delivery.control import try_lock
from racktel.engine.delivery.inspection import find_queues
from racktel.engine.delivery.records import Mark, Payload
from racktel.engine.delivery.router import Route, Router
from racktel.engine.delivery.segments import SegmentLog
from racktel.engine.delivery.sender import Sender
from racktel.errors import ConfigError, RacktelError, TryAgain
from racktel.extensions.file_storage import FileStorage, file_system_of
from racktel.model.signal import Signal
from racktel.system.paths import state_directory
from racktel.testing import build
from tests.engine.test_delivery import Destination
from tests.faults import SmallDisk
from tests.otlp_data import logs


@contextlib.asynccontextmanager
async def queue_in(folder, is_open=True, settings=None, **queue):
    storage = build(FileStorage, {"directory": str(folder), "timeout": "0s"}, "disk")
    storage.context.section = "extensions"
    own = {"retry_on_failure": {"initial_interval": "10ms"}} | (settings or {})
    destination = build(Destination, own | {"sending_queue": {"storage": "disk", **queue}})
    destination.context.components = [storage]
    if not is_open:
        destination.failures = [OSError("down")] * 100_000
    sender = Sender(destination, Signal.LOGS)
    router = Router({Signal.LOGS: [Route([], [sender], [])]})
    router.stats = Stats(logging.getLogger("test"))
    destination.sender = sender
    await storage.start()
    try:
        sender.start()
        yield router, destination
    finally:
        await sender.stop(0)
        await storage.stop()


async def until(check):
    async with asyncio.timeout(60):
        while not check():
            await asyncio.sleep(0.005)


async def drained(destination):
    destination.failures.clear()
    await until(lambda: not destination.sender.queue)
    return destination.texts


def noise(label, size=1000):
    return f"{label}:{random.Random(label).randbytes(size).hex()}"


def labels(texts):
    return [text.partition(":")[0] for text in texts]


def dropped(destination):
    return {reason: items for (reason, _), items in destination.stats.dropped.items()}


def stored_bytes(folder, lane="*"):
    return sum(path.stat().st_size for path in folder.glob(f"**/{lane}/*.seg"))


async def test_it_acknowledges_during_an_outage_and_drains_in_order_after_a_restart(tmp_path):
    async with queue_in(tmp_path, is_open=False) as (router, destination):
        for number in range(0, 20, 2):
            await router.deliver(logs(str(number)), 30)
            router.offer(logs(str(number + 1)))
        await until(lambda: destination.sender.dispatcher.failing_since)
        destination.sender.check_room([logs("more")])
    assert not dropped(destination)
    async with queue_in(tmp_path) as (router, destination):
        status = destination.sender.status()
        assert (status["batches"], status["items"], status["durable"]) == (20, 20, True)
        assert await drained(destination) == [str(number) for number in range(20)]
    assert not stored_bytes(tmp_path)
    async with queue_in(tmp_path) as (router, destination):
        await router.deliver(logs("new"), 30)
        assert await drained(destination) == ["new"] and not destination.stats.errors


async def test_a_backlog_is_compressed_and_not_kept_in_memory(tmp_path):
    texts = [f"{number}:{'x' * 2**20}" for number in range(30)]
    async with queue_in(tmp_path, is_open=False) as (router, destination):
        for text in texts:
            await router.deliver(logs(text), 30)
        assert destination.sender.queue.bytes == stored_bytes(tmp_path) < 100_000
        assert max(lane.window_memory for lane in destination.sender.queue._lanes) < 10 * 2**20
        assert await drained(destination) == texts


async def test_senders_share_a_sync(tmp_path, monkeypatch):
    async with queue_in(tmp_path) as (router, destination):
        await router.deliver(logs("first"), 30)
        syncs, sync = [], os.fdatasync
        monkeypatch.setattr(os, "fdatasync", lambda file: syncs.append(sync(file)))
        await asyncio.gather(*(router.deliver(logs(str(n)), 30) for n in range(200)))
        assert 1 <= len(syncs) <= 2


async def test_the_polls_of_one_tick_share_a_sync_and_a_request(tmp_path, monkeypatch):
    monkeypatch.setattr("racktel.engine.delivery.disk_queue._GATHER_SECONDS", 3600)
    async with queue_in(tmp_path) as (router, destination):
        for text in "abc":
            router.offer(logs(text))
            await asyncio.sleep(0.01)
        assert not stored_bytes(tmp_path)
        router.offer(logs("x" * 2**20))
        assert len(await drained(destination)) == 4 and len(destination.requests) == 1
        router.offer(logs("last"))
        await destination.sender.stop(time.monotonic() + 60)
        assert destination.texts[4:] == ["last"]


async def test_a_stop_finishes_the_request_in_flight(tmp_path):
    async with queue_in(tmp_path) as (router, destination):
        destination.open.clear()
        await router.deliver(logs("a"), 30)
        await asyncio.sleep(0.02)
        asyncio.get_running_loop().call_later(1.2, destination.open.set)
        await destination.sender.stop(time.monotonic() + 60)
        assert destination.texts == ["a"]
    assert not stored_bytes(tmp_path)


async def test_a_stop_does_not_wait_for_a_dead_destination(tmp_path):
    async with queue_in(tmp_path, is_open=False) as (router, destination):
        await router.deliver(logs("a"), 30)
        await asyncio.wait_for(destination.sender.stop(time.monotonic() + 3600), 60)
    assert stored_bytes(tmp_path) and not dropped(destination)


async def test_at_the_bound_senders_are_refused_and_only_polled_data_is_dropped(tmp_path):
    async with queue_in(tmp_path, is_open=False, max_bytes="64KiB") as (router, destination):
        await router.deliver(logs(noise("a0")), 30)
        for number in range(200):
            router.offer(logs(noise(f"p{number}")))
            await asyncio.sleep(0.001)
        taken = ["a0"]
        with pytest.raises(TryAgain, match="is full"):
            for number in range(1, 200):
                await router.deliver(logs(noise(f"a{number}")), 30)
                taken.append(f"a{number}")
        assert len(taken) > 17  # its share of the half that polled data leaves
        await until(lambda: 48 * 1024 < stored_bytes(tmp_path) <= 64 * 1024)
        arrived = labels(await drained(destination))
        assert [label for label in arrived if label[0] == "a"] == taken
        kept = len(arrived) - len(taken)
        assert kept > 20 and dropped(destination) == {"queue_full": 200 - kept}
        assert [x for x in arrived if x[0] == "p"] == [f"p{n}" for n in range(200 - kept, 200)]
        await router.deliver(logs("again"), 30)


async def test_a_batch_in_flight_is_not_counted_as_dropped_if_it_arrives(tmp_path):
    async with queue_in(tmp_path, queue_size=3) as (router, destination):
        destination.open.clear()
        router.offer(logs("0"))
        await until(
            lambda: any(e.sending for e in destination.sender.queue._polled.ordinary.window)
        )
        for text in "123456":
            router.offer(logs(text))
        await until(lambda: dropped(destination) == {"queue_full": 3})
        destination.open.set()
        assert await drained(destination) == list("0456")
        assert dropped(destination) == {"queue_full": 3}


async def test_a_full_disk_refuses_senders_passes_polled_data_and_recovers(tmp_path):
    with contextlib.closing(SmallDisk(tmp_path / "small", "1m")) as disk:
        async with queue_in(disk.path) as (router, destination):
            await router.deliver(logs(noise("before")), 30)
            disk.fill()
            with pytest.raises(TryAgain, match="No space left"):
                await router.deliver(logs(noise("refused", 20_000)), 30)
            assert destination.sender.status()["disk_error"] == "No space left on device"
            router.offer(logs(noise("polled", 20_000)))
            await until(lambda: "polled" in labels(destination.texts))
            disk.free()
            await until(
                lambda: not destination.sender.queue.disk_error
            )  # with no traffic to show it
            await router.deliver(logs(noise("after")), 30)
            assert labels(await drained(destination)) == ["before", "polled", "after"]
        async with queue_in(disk.path) as (router, destination):
            assert not destination.sender.queue and not destination.stats.errors


async def test_a_failed_sync_is_never_acknowledged(tmp_path, monkeypatch):
    def fail(_):
        raise OSError(5, "Input/output error")

    async with queue_in(tmp_path, is_open=False) as (router, destination):
        await router.deliver(logs("safe"), 30)
        with monkeypatch.context() as patch, pytest.raises(TryAgain, match="Input/output"):
            patch.setattr(os, "fdatasync", fail)
            await router.deliver(logs("unsafe"), 30)
    async with queue_in(tmp_path) as (router, destination):
        assert await drained(destination) == ["safe"]


async def test_a_queue_deleted_under_the_collector_is_made_again(tmp_path):
    async with queue_in(tmp_path, is_open=False) as (router, destination):
        await router.deliver(logs("gone"), 30)
        shutil.rmtree(tmp_path / "test")
        await router.deliver(logs("kept"), 30)
    async with queue_in(tmp_path) as (router, destination):
        assert await drained(destination) == ["kept"]
        assert dropped(destination) == {"queue_damaged": 1}


async def test_a_rejected_batch_becomes_a_dead_letter_alone_and_they_are_bounded(tmp_path):
    async with queue_in(tmp_path, False, dead_letter_max_bytes="16KiB") as (router, destination):
        for text in "a", "poison", "old", "b":
            await router.deliver(logs(text), 30)
        assert await drained(destination) == ["a", "old", "b"]
        (found,) = find_queues(tmp_path)
        assert [payload.note for _, payload in found.contents(True)] == [b"no poison here"]
        for number in range(40):
            await router.deliver(logs("poison", noise(number)), 30)
        await drained(destination)
        assert 8 < destination.sender.status()["dead_letters"] < 16
        assert stored_bytes(tmp_path, "dead") <= 16 * 1024
        assert destination.stats.errors["dead_letter_lost"]


async def test_data_whose_retries_ran_out_can_be_replayed_after_a_stop(tmp_path):
    settings = {"retry_on_failure": {"enabled": False}}
    async with queue_in(tmp_path, False, settings) as (router, destination):
        await router.deliver(logs("a", "b"), 30)
        await until(lambda: dropped(destination) == {"retries_exhausted": 2})
    (found,) = find_queues(tmp_path)
    assert found.perform("replay") == (1, 2, 0)
    async with queue_in(tmp_path) as (router, destination):
        assert await drained(destination) == ["a", "b"]
        assert destination.sender.status()["dead_letters"] == 0


async def test_any_damage_costs_only_the_records_it_touches_and_is_counted(tmp_path):
    texts = [noise(number, 300) for number in range(40)]
    async with queue_in(tmp_path / "whole", is_open=False, max_bytes="128KiB") as (router, _):
        for text in texts:
            await router.deliver(logs(text), 30)
    records = list(SegmentLog(tmp_path / "whole/test/logs/acknowledged").records(Mark()))
    for seed in range(60):
        rng = random.Random(seed)
        folder = shutil.copytree(tmp_path / "whole", tmp_path / str(seed))
        victim = rng.choice(sorted(folder.rglob("*.seg")))
        data, base = victim.read_bytes(), int(victim.name[:16], 16)
        start = rng.randrange(len(data))
        end = min(len(data), start + rng.choice([1, 1, 100, 1500]))
        match rng.choice(["flip", "flip", "truncate", "delete"]):
            case "flip":
                victim.write_bytes(
                    data[:start] + bytes(b ^ 1 for b in data[start:end]) + data[end:]
                )
            case "truncate":
                victim.write_bytes(data[:start])
                end = len(data)
            case "delete":
                victim.unlink()
                start, end = 0, len(data)
        spared = [
            text
            for text, record in zip(texts, records, strict=True)
            if record.end.offset <= base + start or base + end <= record.start.offset
        ]
        assert next(find_queues(folder)).summary()["damaged_batches"] == 40 - len(spared)
        async with queue_in(folder) as (router, destination):
            await router.deliver(logs("new"), 30)
            assert await drained(destination) == [*spared, "new"], seed
            assert dropped(destination) == {"queue_damaged": 40 - len(spared)}, seed


@pytest.mark.parametrize("ledger", [None, b"", b"\0" * 64, b"RTLEDGER" + b"junk" * 3000])
async def test_a_lost_ledger_is_reported_and_loses_nothing(tmp_path, ledger, caplog):
    async with queue_in(tmp_path, is_open=False) as (router, _):
        await router.deliver(logs("a"), 30)
    (path,) = tmp_path.glob("**/acknowledged/ledger")
    path.unlink() if ledger is None else path.write_bytes(ledger)
    async with queue_in(tmp_path) as (router, destination):
        assert await drained(destination) == ["a"]
    assert "ledger is missing or damaged" in caplog.text


def test_a_write_cut_off_at_any_byte_leaves_a_log_that_works(tmp_path):
    def append(log, body):
        log.append([Payload.of(body, 1, 1, 1)])
        log.close()

    log = SegmentLog(tmp_path / "log")
    log.append([Payload.of(b"synced", 1, 1, 1)])
    ledger, length = (log.folder / "ledger").read_bytes(), log.tail.offset
    append(log, b"torn")
    for cut in range(length + 1, log.tail.offset):
        folder = shutil.copytree(log.folder, tmp_path / str(cut))
        (folder / "ledger").write_bytes(ledger)
        os.truncate(next(folder.glob("*.seg")), cut)
        reopened = SegmentLog(folder)
        reopened.recover()
        assert "no whole record" in reopened.problems[0]
        append(reopened, b"next")
        assert [r.payload.body for r in SegmentLog(folder).records(Mark())] == [b"synced", b"next"]


async def test_a_queue_of_a_later_version_is_left_alone(tmp_path):
    async with queue_in(tmp_path, is_open=False) as (router, _):
        await router.deliver(logs("a"), 30)
    later, before = b"RTLEDGER" + struct.pack("<I", 2) + bytes(100), stored_bytes(tmp_path)
    (path,) = tmp_path.glob("**/acknowledged/ledger")
    path.write_bytes(later + struct.pack("<I", zlib.crc32(later)))
    with pytest.raises(RacktelError, match="has format 2"):
        async with queue_in(tmp_path):
            pass
    assert stored_bytes(tmp_path) == before


async def test_storage_touches_the_disk_only_when_used_and_must_be_listed(tmp_path):
    storage = build(FileStorage, {"directory": str(tmp_path / "unused")})
    await storage.start()
    await storage.stop()
    assert not (tmp_path / "unused").exists()
    with pytest.raises(ConfigError, match="`disk` is not listed"):
        build(Destination, {"sending_queue": {"storage": "disk"}}).validate()
    with pytest.raises(ConfigError, match="within"):
        build(FileStorage, {"subdirectory": "../other"})


async def test_data_left_by_a_renamed_exporter_is_pointed_out(tmp_path, caplog):
    async with queue_in(tmp_path, is_open=False) as (router, _):
        await router.deliver(logs("a"), 30)
    (tmp_path / "test").rename(tmp_path / "otlp+old")
    async with queue_in(tmp_path):
        assert "no pipeline has the exporter `otlp/old`" in caplog.text


@pytest.mark.parametrize(
    ("kind", "mebibytes", "warning"),
    [("xfs", 1024, ""), ("tmpfs", 32, "a reboot loses all"), ("lustre", 32, "network file")],
)
async def test_the_default_size_suits_the_file_system(
    tmp_path, monkeypatch, caplog, kind, mebibytes, warning
):
    monkeypatch.setattr("racktel.extensions.file_storage.file_system_of", lambda *_: kind)
    async with queue_in(tmp_path) as (_, destination):
        assert destination.sender.status()["capacity_bytes"] == mebibytes * 2**20
    assert warning in caplog.text if warning else not caplog.text


def test_the_file_system_is_that_of_the_nearest_mount():
    mounts = """tmp /run tmpfs rw 0 0
overlay / overlay rw,lowerdir=/run/image,upperdir=/run/rw/upper,workdir=/run/rw/work 0 0
/dev/sda1 /my\\040disk xfs rw 0 0
server:/ /home nfs4 rw 0 0"""
    paths = "/var/lib", "/my disk/q", "/home/u", "/homely"
    assert [file_system_of(Path(p), mounts) for p in paths] == ["tmpfs", "xfs", "nfs4", "tmpfs"]


def test_the_state_directory_suits_whoever_runs_it(monkeypatch):
    names = "XDG_STATE_HOME", "STATE_DIRECTORY", "RACKTEL_STATE_DIR"
    for name in names:
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("HOME", "/home/u")
    found = []
    for user in 0, 1000:
        monkeypatch.setattr(os, "geteuid", lambda user=user: user)
        found.append(str(state_directory()))
    for name, value in zip(names, ("/x", "/one:/two", "/own"), strict=True):
        monkeypatch.setenv(name, value)
        found.append(str(state_directory()))
    assert found[:2] == ["/var/lib/racktel", "/home/u/.local/state/racktel"]
    assert found[2:] == ["/x/racktel", "/one", "/own"]


async def taken(router, text):
    """As a sender does, it tries again until it is acknowledged."""
    async with asyncio.timeout(60):
        while True:
            with contextlib.suppress(TryAgain):
                return await router.deliver(logs(text), 30)
            await asyncio.sleep(0.05)


@pytest.mark.parametrize("vanish", [shutil.rmtree, lambda path: path.rename(path.with_name("old"))])
async def test_after_its_folder_vanishes_all_that_is_acknowledged_is_found(tmp_path, vanish):
    state = tmp_path / "state"
    async with queue_in(state / "queue", is_open=False) as (router, destination):
        await router.deliver(logs("gone"), 30)
        vanish(state)
        await taken(router, "kept")
        assert try_lock(state / "queue") is None
        await until(lambda: destination.context.components[0].stats.errors["folder_lost"])
    async with queue_in(state / "queue") as (router, destination):
        assert await drained(destination) == ["kept"]
        assert dropped(destination) == {"queue_damaged": 1}


async def test_a_folder_that_another_collector_has_taken_is_not_written(tmp_path):
    async with queue_in(tmp_path / "queue", is_open=False) as (router, _):
        shutil.rmtree(tmp_path / "queue")
        async with queue_in(tmp_path / "queue"):
            with pytest.raises(TryAgain, match="has its folder"):
                await router.deliver(logs("refused"), 30)
        await taken(router, "later")


@pytest.mark.parametrize(
    ("command", "cause"),
    [(["umount", "-l"], "no longer mounted"), (["mount", "-o", "remount,ro"], "Read-only")],
)
async def test_a_disk_that_goes_or_turns_read_only_is_not_acknowledged_into(
    tmp_path, monkeypatch, command, cause
):
    with contextlib.closing(SmallDisk(tmp_path / "small", "1m")) as disk:
        # With the lock file open for writing, the kernel would refuse to remount.
        monkeypatch.setattr(os, "O_RDWR", os.O_RDONLY)
        async with queue_in(disk.path / "queue") as (router, destination):
            enter = ["nsenter", "-t", disk.path.parts[2], "-U", "-m", "--preserve-credentials"]
            await until((disk.path / "queue/racktel.sock").exists)
            subprocess.run([*enter, *command, tmp_path / "small"], check=True)
            with pytest.raises(TryAgain, match=cause):
                await router.deliver(logs("refused"), 30)
            router.offer(logs("polled"))
            assert await drained(destination) == ["polled"]
            assert not list((tmp_path / "small").iterdir())
