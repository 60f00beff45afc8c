"""With the real journald, in a mount namespace of its own, and the real journalctl."""

import asyncio
import contextlib
import os
import socket
import subprocess

import pytest

from racktel.errors import ConfigError, RacktelError, TryAgain
from racktel.extensions.file_storage import FileStorage
from racktel.receivers.journald import JournaldReceiver
from racktel.testing import build
from tests.log_records import records, until
from tests.support import eventually, program, unavailable


@pytest.fixture
def journal(processes, tmp_path):
    """A function that writes an entry; its `directory` holds the journal."""
    daemon, run = "/lib/systemd/systemd-journald", tmp_path / "run"
    if os.geteuid() or not os.path.exists(daemon):
        unavailable("root and systemd-journald")
    settings = run / "systemd/journald.conf.d/test.conf"
    settings.parent.mkdir(parents=True)
    settings.write_text("[Journal]\nStorage=volatile\nReadKMsg=no\nAudit=no\nForwardToWall=no\n")
    (tmp_path / "id").write_text("1" * 32 + "\n")
    mounts = f"mount --bind {run} /run && mount --bind {tmp_path}/id /etc/machine-id"
    processes.start("unshare", "--mount", "--net", "sh", "-ec", f"{mounts}; exec {daemon}")
    directory = run / "log/journal"
    eventually(lambda: [*directory.glob("*/system.journal")], 20)

    def write(message, name="app"):
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sender, contextlib.chdir(run):
            entry = f"MESSAGE={message}\nPRIORITY=4\nSYSLOG_IDENTIFIER={name}\n"
            sender.sendto(entry.encode(), "systemd/journal/socket")
        show = [program("journalctl"), f"--directory={directory}", "--all", "--output=cat"]
        eventually(lambda: message in subprocess.run(show, capture_output=True, text=True).stdout)

    write.directory = str(directory)
    return write


@contextlib.asynccontextmanager
async def following(journal, refusal=None, **keys):
    storage = build(FileStorage)
    storage.context.section = "extensions"
    keys = {"directory": journal.directory, "identifiers": ["app"], "storage": "test"} | keys
    receiver = build(JournaldReceiver, keys | {"convert_to_semantic_conventions": True})
    receiver.context.components = [storage]
    receiver.context.outlet.refusal = refusal
    try:
        await receiver.start()
        yield receiver
    finally:
        await receiver.stop()
        await storage.stop()


async def bodies(receiver, count):
    await until(lambda: len(records(receiver)) >= count, 20)
    await asyncio.sleep(0.1)
    return [record.body for record in records(receiver)]


async def test_the_cursor_moves_only_past_safe_entries(journal):
    journal("before the start")
    journal("the end is an entry that the filter leaves out", name="other")
    async with following(journal):
        pass
    missed = [f"missed {number}" for number in range(12)]  # journalctl's own tail is ten
    for message in missed:
        journal(message)
    async with following(journal, TryAgain("full")) as receiver:
        await until(lambda: receiver.stats.errors["waiting"])
    async with following(journal) as receiver:
        journal("live")
        assert await bodies(receiver, 13) == [*missed, "live"]
        assert records(receiver)[-1].severity == (13, "warning")
    journal("afterwards")
    async with following(journal) as receiver:
        assert await bodies(receiver, 1) == ["afterwards"]


async def test_the_beginning_with_matches_and_a_long_message(journal):
    journal("a" * 5000)
    journal("second", name="b")
    journal("third", name="c")
    keys = {"matches": [{"SYSLOG_IDENTIFIER": name} for name in ("app", "c")], "identifiers": []}
    async with following(journal, start_at="beginning", all=True, **keys) as receiver:
        assert await bodies(receiver, 2) == ["a" * 5000, "third"]


async def test_a_journal_that_cannot_be_read_is_an_error(tmp_path):
    program("journalctl")
    with pytest.raises(RacktelError, match="journalctl failed: .*No such file"):
        await build(JournaldReceiver, {"directory": str(tmp_path / "none")}).start()
    with pytest.raises(RacktelError, match="set `journalctl_path`"):
        await build(JournaldReceiver, {"journalctl_path": str(tmp_path / "none")}).start()
    with pytest.raises(ConfigError, match="not the name of a journal field"):
        build(JournaldReceiver, {"matches": [{"--rotate": ""}]})
