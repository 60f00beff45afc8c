import asyncio
import contextlib
import gzip
import json
import os
import random
import shutil
import subprocess
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from racktel.errors import BadData, ConfigError, RacktelError, TryAgain
from racktel.extensions.file_storage import FileStorage
from racktel.receivers.filelog import placing, tracker
from racktel.receivers.filelog.globs import Globs
from racktel.receivers.filelog.receiver import FilelogReceiver
from racktel.receivers.filelog.splitting import Splitter
from racktel.testing import build
from tests.log_records import records, until
from tests.support import eventually, program, racktel


@contextlib.asynccontextmanager
async def following(folder, include="app.log", refusal=None, **keys):
    """Its positions outlive it. Yields the receiver."""
    storage = build(FileStorage)
    storage.context.section = "extensions"
    defaults = {"start_at": "beginning", "poll_interval": "10ms", "storage": "test"}
    defaults["retry_on_failure"] = {"initial_interval": "10ms", "max_interval": "10ms"}
    receiver = build(FilelogReceiver, defaults | {"include": [f"{folder}/{include}"]} | keys)
    receiver.context.components = [storage]
    receiver.context.outlet.refusal = refusal
    try:
        await receiver.start()
        yield receiver
    finally:
        await receiver.stop()
        await storage.stop()


def bodies(receiver):
    return [record.body for record in records(receiver)]


async def settled(receiver, last):
    """Its bodies, once `last` has come and it has looked a few times more."""
    await until(lambda: last in bodies(receiver), 20)
    await asyncio.sleep(0.1)
    return bodies(receiver)


def append(path, *lines):
    with open(path, "a") as file:
        file.writelines(f"{line}\n" for line in lines)


def rotate(path, how):
    """As logrotate does it. The newest generation is `.1`."""
    for number in range(9, 0, -1):
        for suffix in "", ".gz":
            with contextlib.suppress(FileNotFoundError):
                os.rename(f"{path}.{number}{suffix}", f"{path}.{number + 1}{suffix}")
    if "copy" in how:
        shutil.copyfile(path, f"{path}.1")
        os.truncate(path, 0)
    else:
        os.rename(path, f"{path}.1")
        path.touch()
    if "gzip" in how:
        subprocess.run([program("gzip"), f"{path}.1"], check=True)


WAYS = ["rename", "copy", "rename and gzip", "copy and gzip"]


@pytest.mark.parametrize("include", ["app.log", "app.log*"])
@pytest.mark.parametrize("how", WAYS)
async def test_each_line_comes_once_and_in_order_through_rotations(tmp_path, how, include):
    log, written = tmp_path / "app.log", []

    async def write(count):
        await asyncio.sleep(0.02)  # a file's time has a coarse clock
        lines = [f"line {len(written) + n} " + "x" * 40 for n in range(count)]
        written.extend(lines)
        append(log, *lines)

    await write(3)
    async with following(tmp_path, include) as receiver:
        await settled(receiver, written[-1])
        await write(50)
        rotate(log, how)
        await write(2)
        seen = await settled(receiver, written[-1])
        rotate(log, how)  # it stops on an empty file
        await asyncio.sleep(0.1)
    for count in 5, 40, 1:
        await write(count)
        rotate(log, how)
    await write(4)
    async with following(tmp_path, include) as receiver:
        seen += await settled(receiver, written[-1])
    assert seen == written


def logrotate(folder, pattern, *directives):
    rules = folder / "logrotate.conf"
    rules.write_text("\n".join([f"{folder}/{pattern} {{", "rotate 9", *directives, "}\n"]))
    rules.chmod(0o644)
    subprocess.run(
        [program("logrotate"), "-f", "-s", folder / "logrotate.state", rules], check=True
    )


@pytest.mark.parametrize("include", ["app.log", "app*"])
@pytest.mark.parametrize("how", ["create", "copytruncate"])
@pytest.mark.parametrize(
    "naming", ["", "compress", "extension .log", "extension .log\ncompress", "addextension .old"]
)
async def test_logrotate_works_on_old_and_new_logs_during_a_stop(
    tmp_path, monkeypatch, naming, how, include
):
    monkeypatch.setattr("racktel.receivers.filelog.rotation._MOST_RELATIVES", 4)
    written = []

    async def write(folders):
        await asyncio.sleep(0.02)  # a file's time has a coarse clock
        for folder in folders:
            (tmp_path / folder).mkdir(mode=0o755, exist_ok=True)
            written.append(f"{folder} {len(written):02}")
            append(tmp_path / folder / "app.log", written[-1])

    await write("abcdef")
    async with following(tmp_path, f"*/{include}") as receiver:
        seen = await settled(receiver, written[-1])
    for _ in range(2):
        await write("abcdefg")
        logrotate(tmp_path, "*/app.log", how, naming)
    await write("abcdefg")
    async with following(tmp_path, f"*/{include}") as receiver:
        await until(lambda: {*seen, *bodies(receiver)} == set(written), 20)
        seen += await settled(receiver, written[-1])
    assert sorted(seen, key=lambda line: line[0]) == sorted(written)


@pytest.mark.parametrize("include", ["app.log", "app*"])
async def test_an_archive_that_is_not_gzip_is_named_and_not_read_as_text(tmp_path, caplog, include):
    log = tmp_path / "app.log"
    log.touch()
    async with following(tmp_path, include):
        await asyncio.sleep(0.02)
    append(log, "one")
    logrotate(tmp_path, "app.log", "compress", f"compresscmd {program('xz')}", "compressext .xz")
    append(log, "two")
    async with following(tmp_path, include) as receiver:
        assert await settled(receiver, "two") == ["two"]
    assert "app.log.1.xz is not read" in caplog.text


@pytest.mark.parametrize("how", ["create", "copytruncate"])
def test_a_file_written_and_rotated_while_the_tier_is_killed_arrives_whole(
    processes, tmp_path, how
):
    log, written, dice = tmp_path / "app.log", [], random.Random(17)
    log.touch()
    env = {"RACKTEL_LOG_FILES": log, "RACKTEL_ROOT": tmp_path}
    env |= {f"RACKTEL_{name}": "127.0.0.1:0" for name in ("OTLP_GRPC", "OTLP_HTTP", "PROMETHEUS")}
    only_logs = "service: {pipelines: {logs: {receivers: [filelog/files]}}}\n"

    def write():
        lines = [f"line {len(written) + n}" for n in range(dice.randrange(1, 3000))]
        written.extend(lines)
        append(log, *lines)

    def kept():
        return [json.loads(row)["message"] for row in racktel("logs", "--json").stdout.splitlines()]

    for waits in True, False:
        node = processes.racktel("node", only_logs, env=env)
        write()
        if waits:
            eventually(kept)
        write()
        node.kill()
        node.wait()
        write()
        logrotate(tmp_path, "app.log", how)
        write()
    processes.racktel("node", only_logs, env=env)
    assert eventually(lambda: set(kept()) == set(written))


async def test_an_archive_that_is_seen_while_still_empty_is_not_read_as_text(tmp_path):
    log = tmp_path / "app.log"
    append(log, "one")
    async with following(tmp_path) as receiver:
        await settled(receiver, "one")
        (tmp_path / "app.log.1.gz").touch()
        log.rename(tmp_path / "app.log.1")
        append(log, "two")
        await settled(receiver, "two")
        (tmp_path / "app.log.1.gz").write_bytes(gzip.compress(b"one\n") + b"\n")
        append(log, "three")
        assert await settled(receiver, "three") == ["one", "two", "three"]


@pytest.mark.parametrize("is_included", [True, False])
async def test_a_rotation_to_another_folder_is_followed_or_named(tmp_path, is_included):
    log, old = tmp_path / "app.log", tmp_path / "old"
    include = f"app.log, {old}/*" if is_included else "app.log"
    append(log, "one")
    async with following(tmp_path, include) as receiver:
        await settled(receiver, "one")
    append(log, "two")
    old.mkdir()
    log.rename(old / "app.log.1")
    append(log, "three")
    async with following(tmp_path, include) as receiver:
        assert sorted(await settled(receiver, "three")) == ["three", "two"][: 1 + is_included]
    assert ("add that one to `include`" in receiver.stats.last_error) != is_included


async def test_a_copy_made_in_the_middle_of_a_search_is_not_read_again(tmp_path, monkeypatch):
    log, beside = tmp_path / "app.log", tracker.FileTracker._beside

    def racing(self, rotated):
        monkeypatch.setattr(tracker.FileTracker, "_beside", beside)
        append(log, "two")
        rotate(log, "copy")
        append(log, "three")
        return beside(self, {str(log): 0})  # as shortly after an earlier rotation

    append(log, "one")
    async with following(tmp_path) as receiver:
        await settled(receiver, "one")
        monkeypatch.setattr(tracker.FileTracker, "_beside", racing)
        assert await settled(receiver, "three") == ["one", "two", "three"]


async def test_a_pattern_that_matches_nothing_is_named(tmp_path, caplog):
    async with following(tmp_path, "*.lgo"):
        assert f"no file matches {tmp_path}/*.lgo so far" in caplog.messages


async def test_a_position_waits_for_its_lines_to_be_safe(tmp_path):
    append(tmp_path / "app.log", "one", "two")
    async with following(tmp_path, refusal=TryAgain("full")) as receiver:
        await until(lambda: receiver.stats.errors["waiting"] > 2)
    async with following(tmp_path) as receiver:
        assert await settled(receiver, "two") == ["one", "two"]


async def test_files_rotated_away_and_deleted_during_an_outage_are_still_read(tmp_path):
    log = tmp_path / "app.log"
    append(log, "a")
    async with following(tmp_path, refusal=TryAgain("full")) as receiver:
        for line in "bc":
            tries = receiver.stats.errors["waiting"]
            await until(lambda tries=tries: receiver.stats.errors["waiting"] > tries + 5)
            log.unlink()
            append(log, line)
        receiver.context.outlet.refusal = None
        assert await settled(receiver, "c") == ["a", "b", "c"]


async def test_a_position_stays_before_lines_that_an_operator_holds(tmp_path):
    joining = [{"type": "recombine", "combine_field": "body", "is_last_entry": "body == 'end'"}]
    state = Path(os.environ["RACKTEL_STATE_DIR"], "queue/positions/test.json")
    append(tmp_path / "app.log", "end")
    async with following(tmp_path, operators=joining) as receiver:
        await settled(receiver, "end")
        append(tmp_path / "app.log", "held")
        await until(lambda: json.loads(state.read_text())["position"][0]["mark"]["offset"])
        await asyncio.sleep(0.1)
        as_at_a_kill = state.read_bytes()
    assert bodies(receiver) == ["end", "held"]
    state.write_bytes(as_at_a_kill)
    append(tmp_path / "app.log", "end")
    async with following(tmp_path, operators=joining) as receiver:
        assert await settled(receiver, "held\nend") == ["held\nend"]


async def test_start_at_end_holds_only_for_the_first_look(tmp_path):
    append(tmp_path / "a.log", "old")
    (tmp_path / "z.log").write_bytes(gzip.compress(b"archived\n"))
    async with following(tmp_path, "*.log", start_at="end") as receiver:
        append(tmp_path / "a.log", "new")
        assert await settled(receiver, "new") == ["new"]
    append(tmp_path / "b.log", "made meanwhile")
    async with following(tmp_path, "*.log", start_at="end") as receiver:
        assert await settled(receiver, "made meanwhile") == ["made meanwhile"]


async def test_equal_files_are_all_read_but_a_copy_is_not(tmp_path):
    banner = "b" * 2000
    for name in "rank1.log", "rank10.log", "out.1", "out.2":
        append(tmp_path / name, banner)
    async with following(tmp_path, "*") as receiver:
        await settled(receiver, banner)
        shutil.copyfile(tmp_path / "rank1.log", tmp_path / "rank1.log.bak")
        os.symlink("rank1.log", tmp_path / "z")
        append(tmp_path / "rank1.log", "done")
        assert await settled(receiver, "done") == [banner] * 4 + ["done"]


@pytest.mark.parametrize(
    ("policy", "again"), [("read_whole_file", ["h" * 20, "new"]), ("read_new", [])]
)
async def test_a_file_that_is_rewritten_with_the_same_beginning(tmp_path, policy, again):
    log = tmp_path / "app.log"
    append(log, "h" * 20, "a long first run")
    async with following(tmp_path, fingerprint_size=16, on_truncate=policy) as receiver:
        await settled(receiver, "a long first run")
    log.write_text("h" * 20 + "\nnew\n")
    async with following(tmp_path, fingerprint_size=16, on_truncate=policy) as receiver:
        append(log, "later")
        assert await settled(receiver, "later") == [*again, "later"]


async def test_a_writer_that_does_not_append_leaves_no_record_of_nuls(tmp_path):
    with open(tmp_path / "app.log", "w", buffering=1) as writer:
        writer.write("x" * 10_000 + "\n")
        async with following(tmp_path) as receiver:
            await settled(receiver, "x" * 10_000)
            os.truncate(writer.name, 0)
            writer.write("after\n")
            assert (await settled(receiver, "after"))[1:] == ["after"]


async def test_a_flooding_file_does_not_starve_the_others(tmp_path):
    (tmp_path / "a.log").write_bytes(b"flood\n" * 5_000_000)
    async with following(tmp_path, "*.log") as receiver:
        batches = receiver.context.outlet.batches
        append(tmp_path / "quiet.log", "heard")
        await until(lambda: any(b"heard" in batch.encode() for batch in batches[-20:]))
        assert sum(batch.items for batch in batches) < 2_500_000


async def test_more_files_than_descriptors_and_than_the_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(placing, "MAX_FILES", 15)
    for number in range(40):
        append(tmp_path / f"{number:02}.log", number)
    before = len(os.listdir("/proc/self/fd"))
    async with following(tmp_path, "*.log", max_concurrent_files=2) as receiver:
        await until(lambda: len(bodies(receiver)) == 30)
        assert len(os.listdir("/proc/self/fd")) < before + 12
        assert "is not read: 15 other files are" in receiver.stats.last_error


async def test_one_files_rejected_lines_do_not_take_anothers_along(tmp_path):
    append(tmp_path / "a.log", "poison")
    append(tmp_path / "b.log", "fine")
    async with following(tmp_path, "*.log", refusal=TryAgain("not yet")) as receiver:
        outlet = receiver.context.outlet

        async def deliver(batch, timeout):
            if b"poison" in batch.encode():
                raise BadData("no")
            outlet.offer(batch)

        outlet.deliver = deliver
        assert await settled(receiver, "fine") == ["fine"]
        assert receiver.stats.dropped == {("rejected", "logs"): 1}


async def test_odd_things_among_the_files(tmp_path):
    os.mkfifo(tmp_path / "pipe.log")
    os.symlink("loop.log", tmp_path / "loop.log")
    for name in "ab":
        os.symlink(".", tmp_path / name)
    (tmp_path / "folder.log").mkdir()
    (tmp_path / "bad.log").write_bytes(b"\x1f\x8b not gzip")
    (tmp_path / "\udcff.log").write_bytes("\ufeffsaved\r\n".encode())
    (tmp_path / "long.log").write_text("é" * 400_000 + "\n")
    async with following(tmp_path, "**/*.log", max_log_size=500_001) as receiver:
        found = await settled(receiver, "é" * 150_000)
    assert sorted(found) == ["saved", "é" * 150_000, "é" * 250_000]


async def test_damaged_positions_cost_repeats_and_newer_ones_are_left_alone(tmp_path):
    append(tmp_path / "app.log", "one")
    state = Path(os.environ["RACKTEL_STATE_DIR"], "queue/positions/test.json")
    state.parent.mkdir(parents=True)
    state.write_text('{"format": 1, "posi')
    async with following(tmp_path, start_at="end") as receiver:
        assert await settled(receiver, "one") == ["one"]
    state.write_text(newer := '{"format": 2, "position": {}}')
    with pytest.raises(RacktelError, match="newer release"):
        async with following(tmp_path):
            pass
    assert state.read_text() == newer


@pytest.mark.parametrize("text", ["*", "**/*.log", "*/[a-b].{log,txt}", "d/**", "?/[^a]*", r"\*"])
def test_patterns_find_what_the_shell_finds(tmp_path, text):
    for name in "a.log", ".hidden", "*", "d/a.txt", "d/b.log", "d/e/f/c.log", "e/c.log":
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    shell = ["bash", "-O", "globstar", "-O", "dotglob", "-c", f"printf '%s\\n' {tmp_path}/{text}"]
    theirs = set(filter(os.path.isfile, subprocess.check_output(shell, text=True).splitlines()))
    pattern, everything = [f"{tmp_path}/{text}"], [f"{tmp_path}/**"]
    assert set(filter(os.path.isfile, Globs(pattern, []).find(print))) == theirs != set()
    left_out = set(Globs(everything, []).find(print)) - set(Globs(everything, pattern).find(print))
    assert set(filter(os.path.isfile, left_out)) == theirs


@given(
    st.text("ab>\n é", max_size=60),
    st.integers(1, 20),
    st.sampled_from([{}, {"line_start_pattern": "^>"}, {"line_end_pattern": "b$"}]),
)
def test_no_byte_is_lost_however_a_file_grows(text, step, multiline):
    keys = {"preserve_leading_whitespaces": True, "preserve_trailing_whitespaces": True}
    keys |= {"include": "x", "multiline": multiline, "max_log_size": 8}
    splitter, data = Splitter(build(FilelogReceiver, keys).settings), text.encode()
    offset, found = 0, []
    for size in [*range(0, len(data), step), None]:
        cut = splitter.cut(data[offset:size], is_start=False, skipping=False, flush=size is None)
        offset, found = offset + cut.used, found + cut.bodies
    assert "".join(found) == (text if multiline else text.replace("\n", ""))
    assert all(len(body.encode()) <= 8 for body in found)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"include": []}, "names no file"),
        ({"include": "a{b"}, "unclosed"),
        ({"include": "{a,b}" * 20}, "more than 1,000 patterns"),
        ({"delete_after_read": True}, "`delete_after_read` is not supported"),
        ({"encoding": "rot13"}, "not an encoding"),
        ({"multiline": {"line_start_pattern": "("}}, "not a regular expression"),
    ],
)
def test_wrong_settings_are_named(keys, message):
    with pytest.raises(ConfigError, match=message):
        build(FilelogReceiver, {"include": "a"} | keys)
