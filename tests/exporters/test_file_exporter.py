import json
import os

import pytest
import zstandard

from racktel.errors import RacktelError
from racktel.exporters.file import FileExporter
from racktel.model.batch import Batch
from racktel.model.signal import Signal
from racktel.testing import build
from tests.otlp_data import log_texts, logs


async def write(settings, *texts):
    exporter = build(FileExporter, settings)
    await exporter.start()
    for text in texts:
        await exporter.send(logs(text))
    await exporter.stop()


async def test_json_lines_are_truncated_or_appended(tmp_path):
    path = tmp_path / "out.json"
    await write({"path": str(path)}, "lost")
    await write({"path": str(path)}, "a")
    await write({"path": str(path), "append": True}, "b")
    lines = [json.loads(line) for line in path.read_text().splitlines()]
    records = [line["resourceLogs"][0]["scopeLogs"][0]["logRecords"][0] for line in lines]
    assert [record["body"]["stringValue"] for record in records] == ["a", "b"]


async def test_packed_protobuf_rotates(tmp_path):
    rotation = {"max_megabytes": 0.00001, "max_backups": 2}
    settings = {"path": str(tmp_path / "out.pb"), "format": "proto", "compression": "zstd"}
    await write(settings | {"rotation": rotation}, *"abcde")
    kept = []
    for path in sorted(tmp_path.iterdir()):
        record = path.read_bytes()
        assert int.from_bytes(record[:4]) == len(record) - 4
        kept += log_texts(Batch.decode(Signal.LOGS, zstandard.decompress(record[4:])))
    assert kept == ["c", "d", "e"]


@pytest.mark.parametrize("form", [{}, {"format": "proto"}])
async def test_half_a_record_from_a_crash_does_not_spoil_the_next(tmp_path, form):
    path = tmp_path / "out"
    settings = {"path": str(path), "append": True, **form}
    await write(settings, "one", "two")
    path.write_bytes(path.read_bytes()[:-5])
    torn = path.read_bytes()
    await write(settings, "three")
    if form:
        [aside] = set(tmp_path.iterdir()) - {path}
        assert aside.read_bytes() == torn
        assert log_texts(Batch.decode(Signal.LOGS, path.read_bytes()[4:])) == ["three"]
    else:
        assert "three" in str(json.loads(path.read_text().splitlines()[2]))


async def test_a_pipe_with_no_reader_is_an_error_and_not_a_hang(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(RacktelError, match="nothing reads"):
        await write({"path": str(tmp_path / "pipe")})


@pytest.mark.parametrize("rotation", [{"max_megabytes": 0}, {"max_backups": -1}])
def test_rotation_that_would_delete_nearly_everything_is_refused(rotation):
    with pytest.raises(RacktelError, match="max_megabytes"):
        build(FileExporter, {"path": "out", "rotation": rotation})
