from spool_source import SpoolSource

from racktel.testing import poll, value


def test_files_are_counted(tmp_path):
    (tmp_path / "letter").touch()
    points = poll(SpoolSource, {"folder": str(tmp_path)})
    assert value(points, "spool.files") == 1
