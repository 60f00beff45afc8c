"""What a release stored opens whole with today's code."""

import json
import os
import shutil
import time

import msgspec
import pytest

from racktel.jobs.ingest.tacc_messages import TaccMessages
from racktel.jobs.node.ledger import Ledger
from racktel.jobs.store import JobStore
from racktel.model.schema import request_class
from racktel.receivers.daos.source import DaosSource
from racktel.receivers.jobs.source import JobsSource
from racktel.receivers.redfish.log_position import Position
from racktel.system.paths import state_directory
from racktel.testing import build, points, poll, value
from tests.released import RELEASES, scenes
from tests.support import eventually, free_port, racktel

pytestmark = pytest.mark.parametrize("release", RELEASES, ids=lambda folder: folder.name)


def restricted(found, released):
    """`found` without the keys that were added since."""
    if isinstance(found, dict) and isinstance(released, dict):
        return {key: restricted(found[key], released[key]) for key in released if key in found}
    if isinstance(found, list) and isinstance(released, list) and len(found) == len(released):
        return [restricted(*pair) for pair in zip(found, released, strict=True)]
    return found


def test_a_job_store_is_whole_for_a_reader_and_after_a_writer(old_store):
    url, jobs = old_store
    with JobStore(url, create=False) as reader:
        assert restricted(scenes.contents(reader), jobs) == jobs
        assert reader.job("104") is None
    with JobStore(url) as writer:
        writer.settle()
        assert restricted(scenes.contents(writer), jobs) == jobs
        waited = writer.job("104")
        assert (waited.nodelist, waited.start, waited.state) == ("n6", scenes.START, "ENDED")


def test_a_queue_delivers_its_unsent_batches_and_its_dead_letters(release, processes):
    folder = shutil.copytree(release / "queue", processes.folder / "queue")

    def check(*names):
        for signal in scenes.SIGNALS:
            arrived, sent = request_class(signal)(), request_class(signal)()
            for name in names:
                sent.MergeFrom(scenes.message(signal, name))
            arrived.MergeFromString(b"".join(b for own, b in backend.received if own == signal))
            assert arrived == sent
        return True

    with scenes.Backend(200) as backend:
        processes.racktel(scenes.queue_config(folder, free_port(), backend.port))
        assert eventually(lambda: check(*scenes.UNSENT))
        racktel("queue", "replay", "-d", folder, check=True)
        assert eventually(lambda: check(*scenes.UNSENT, "dead"))


@pytest.fixture
def state(release):
    return shutil.copytree(release / "state", state_directory(), dirs_exist_ok=True)


@pytest.fixture
def same_boot(state, tmp_path, monkeypatch):
    """The `jobs` receiver's settings on the node that wrote the state, a moment later."""
    saved = json.loads((state / "jobs.json").read_text())
    monkeypatch.setattr(time, "time", lambda: saved["time"] + 5)
    boot = tmp_path / "proc/sys/kernel/random/boot_id"
    boot.parent.mkdir(parents=True)
    boot.write_text(saved["boot"])
    return {"root_path": str(tmp_path), "job_id_file": "", "state_file": str(state / "jobs.json")}


def reported(found, job):
    return [point for point in found if point.resource.get("job.id") == job]


def test_hook_notes_give_their_jobs(state, same_boot):
    (state / "jobs.json").unlink()
    found = poll(JobsSource, same_boot)
    for path in (state / "job-notes").iterdir():
        note = json.loads(path.read_text())
        own = reported(found, note["job"])
        assert value(own, "job.start_time" if note["kind"] == "begin" else "job.end_time") == (
            pytest.approx(note["time"], abs=1e-3)
        )
        assert value(own, "job.info", user="user1", uid="1001", account="a1", name="run ü") == 1
        assert value(own, "job.cpu.count") == 4


def test_the_nodes_ledger_carries_on(state, same_boot):
    saved = json.loads((state / "jobs.json").read_text())
    ledger = msgspec.json.decode((state / "jobs.json").read_bytes(), type=Ledger)
    read = json.loads(msgspec.json.encode(ledger, order="deterministic"))
    assert restricted(read, saved) == saved | {"seen_notes": sorted(saved["seen_notes"])}
    found = poll(JobsSource, same_boot)
    assert value(reported(found, "42"), "job.start_time") == saved["jobs"][0]["start"]
    assert not reported(found, "41")  # its last report was made before the upgrade


async def test_a_dump_that_was_counted_is_not_counted_again(release, state, tmp_path, private_ipc):
    dumps = shutil.copytree(release / "dumps", tmp_path / "dumps")
    saved = (state / "dumps-daos.json").read_text().replace("DUMPS", str(dumps))
    (state / "dumps-daos.json").write_text(saved)
    for path, (_, changed_ns, *_) in json.loads(saved)["folders"][str(dumps)].items():
        os.utime(path, ns=(changed_ns, changed_ns))
    for name, files_read in ("daos", 0), ("daos/without_state", 1):
        source = build(DaosSource, {"dump_folders": [str(dumps)]}, name)
        await source.start()
        assert value([*points(await source.poll_now())], "racktel.daos.dumps") == files_read
        await source.stop()


def test_a_bmcs_log_position_is_kept(state):
    position = Position(state / "redfish", "redfish", scenes.BMC)
    position.load()
    assert list(position.known(scenes.BMC_LOG)) == scenes.BMC_ENTRIES


def test_taccs_schemas_still_decode_a_message_that_has_none(state):
    found = list(points(TaccMessages().decode(scenes.tacc(1).encode())))
    assert value(found, "tacc.ethernet") == 600 * 2**20


def test_a_rollup_knows_that_it_has_run_before(state, processes):
    markers = [*(state / "rollup-v1").iterdir()]
    processes.racktel(scenes.state_config(processes.folder, free_port()))
    assert [*(state / "rollup-v1").iterdir()] == markers
