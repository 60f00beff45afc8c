"""A rotation's steps, put between the system calls of the polls that follow it."""

import gzip
import itertools
import os
import random
import shutil

import pytest

from racktel.receivers.filelog.receiver import FilelogReceiver
from racktel.receivers.filelog.splitting import Splitter
from racktel.receivers.filelog.tracker import FileTracker
from racktel.receivers.filelog.turns import TurnReader
from racktel.testing import build

CALLS = "scandir", "listdir", "stat", "lstat", "open", "fstat", "pread"
WAYS = ["rename", "copy", "rename and gzip", "copy and gzip"]


class Writer:
    """A program and logrotate. Its generators yield the name of each step once it is done."""

    def __init__(self, folder, how, tick_ns):
        self.log, self.how, self.tick_ns = folder / "app.log", how, tick_ns
        self.lines, self.now_ns, self.generations = [], 10**18, 0

    def append(self, path, data):
        with open(path, "ab") as file:
            file.write(data)
        self.stamp(path)

    def stamp(self, path):
        self.now_ns += self.tick_ns  # 0 if a whole rotation fits in one tick of the clock
        os.utime(path, ns=(self.now_ns, self.now_ns))

    def write(self, count):
        lines = [f"line {len(self.lines) + n} " + "x" * 40 for n in range(count)]
        self.lines += lines
        self.now_ns += 10**6
        self.append(self.log, "".join(f"{line}\n" for line in lines).encode())
        yield f"write {count}"

    def fill(self, path, data):
        for start, end in (0, 0), (0, 1), (1, len(data) // 2), (len(data) // 2, len(data)):
            self.append(path, data[start:end])
            yield f"{end} bytes in {os.path.basename(path)}"

    def rotate(self, is_busy):
        log, suffix = self.log, ".gz" * ("gzip" in self.how)
        for number in range(self.generations, 0, -1):
            os.rename(f"{log}.{number}{suffix}", f"{log}.{number + 1}{suffix}")
            yield f"rename .{number}"
        self.generations += 1
        data = log.read_bytes()
        if "copy" in self.how:
            yield from self.fill(f"{log}.1", data)
            os.truncate(log, 0)
            self.stamp(log)
            yield "truncate"
        else:
            os.rename(log, f"{log}.1")
            yield "rename"
            self.append(log, b"")
            yield "create"
        if is_busy:
            yield from self.write(2)
        if suffix:
            yield from self.fill(f"{log}.1.gz", gzip.compress(data, 1))
            modified_ns = os.stat(f"{log}.1").st_mtime_ns
            os.utime(f"{log}.1.gz", ns=(modified_ns, modified_ns))
            yield "backdate"
            os.unlink(f"{log}.1")
            yield "unlink"

    def generation(self, count, is_busy):
        yield from self.write(count)
        yield from self.rotate(is_busy)
        yield from self.write(1)


class Reader:
    def __init__(self, settings):
        self.settings, self.splitter, self.lines = settings, Splitter(settings), []
        self.start()

    def start(self):
        self.tracker = FileTracker(self.settings)
        self.turns = TurnReader(self.settings, self.tracker, self.splitter.limit)

    def restart(self, now_ns):
        saved = self.tracker.saved()
        self.tracker.close()
        self.start()
        self.tracker.restore(saved, now_ns)

    def poll(self):
        self.tracker.scan()
        assert not self.tracker.complaints
        while turns := self.turns.round():
            for turn in turns:
                mark = turn.tail.read
                cut = self.splitter.cut(
                    turn.data, is_start=not mark.offset, skipping=mark.skipping, flush=turn.flush
                )
                turn.advance(cut)
                turn.tail.safe = turn.tail.read
                self.lines += cut.bodies


class Race:
    """Before each of the reader's system calls, the dice say how far the writer gets."""

    def __init__(self, monkeypatch):
        self.steps, self.story = None, []
        for name in CALLS:
            monkeypatch.setattr(os, name, self.hooked(name, getattr(os, name)))

    def hooked(self, name, call):
        def racing(*arguments, **keys):
            if self.steps:
                if self.dice.random() < self.chance:
                    self.advance()
                self.story.append(f"  {name} {os.path.basename(str(arguments[0]))}")
            return call(*arguments, **keys)

        return racing

    def advance(self):
        steps, self.steps = self.steps, None  # the writer's own calls do not count
        for _ in range(self.dice.randint(1, self.stride)):
            if not (step := next(steps, None)):
                return
            self.story.append(step)
        self.steps = steps

    def run(self, dice, steps, reader, writer):
        self.dice, self.steps = dice, steps
        self.chance, self.stride = dice.choice([0.1, 0.2, 0.5]), dice.choice([1, 3, 6, 12])
        while self.steps:
            if dice.random() < 0.1:
                self.story.append("restart")
                reader.restart(writer.now_ns)
                self.advance()
            self.story.append("poll")
            reader.poll()


def begin(folder, settings, how, tick_ns):
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    writer, reader = Writer(folder, how, tick_ns), Reader(settings)
    list(writer.write(3))
    reader.poll()
    return writer, reader


def play(race, folder, settings, how, seed):
    """What was read, and what was written."""
    dice = random.Random(seed)
    writer, reader = begin(folder, settings, how, tick_ns=dice.choice([0, 10**6]))
    race.story.clear()
    for count in 50, 5, 30:
        race.run(dice, writer.generation(count, dice.random() < 0.5), reader, writer)
        for _ in range(dice.choice([0, 2, 6]) if count != 30 else 2):
            race.story.append("quiet poll")
            reader.poll()
        if reader.lines != writer.lines[: len(reader.lines)]:
            break
    reader.tracker.close()
    return reader.lines, writer.lines


@pytest.fixture(params=["app.log", "app.log*"])
def settings(request, tmp_path):
    keys = {"include": f"{tmp_path}/logs/{request.param}", "force_flush_period": "0s"}
    return build(FilelogReceiver, keys).settings


@pytest.mark.parametrize("how", WAYS)
def test_each_line_comes_once_whichever_two_steps_are_seen(tmp_path, settings, how):
    for seen in itertools.combinations_with_replacement(range(13), 2):
        writer, reader = begin(tmp_path / "logs", settings, how, tick_ns=10**6)
        for number, _ in enumerate(writer.generation(50, is_busy=False)):
            if number in seen:
                reader.poll()
        reader.poll()
        reader.tracker.close()
        assert reader.lines == writer.lines, seen
        if seen[0] > number:
            break


@pytest.mark.parametrize("how", WAYS)
def test_each_line_comes_once_wherever_a_poll_is_interrupted(tmp_path, monkeypatch, settings, how):
    race = Race(monkeypatch)
    for seed in range(60):
        read, written = play(race, tmp_path / "logs", settings, how, seed)
        assert read == written, "\n".join([f"seed {seed}", *race.story])
