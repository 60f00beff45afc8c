import os

import pytest

from racktel.system.state_files import write_atomically


def test_the_file_and_then_its_folder_are_synced_and_a_link_is_replaced(tmp_path, monkeypatch):
    (tmp_path / "precious").write_text("kept")
    (tmp_path / "state").symlink_to("precious")
    synced = []
    monkeypatch.setattr(os, "fsync", lambda descriptor: synced.append(os.fstat(descriptor).st_ino))
    write_atomically(tmp_path / "state", b"new")
    assert synced == [(tmp_path / "state").stat().st_ino, tmp_path.stat().st_ino]
    assert {p.name: p.read_text() for p in tmp_path.iterdir()} == {
        "precious": "kept",
        "state": "new",
    }


def test_a_failed_write_leaves_the_old_content_and_nothing_else(tmp_path, monkeypatch):
    def full(descriptor):
        raise OSError(28, "No space left on device")

    write_atomically(tmp_path / "state", b"old")
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="No space"):
        write_atomically(tmp_path / "state", b"new")
    assert {p.name: p.read_text() for p in tmp_path.iterdir()} == {"state": "old"}
