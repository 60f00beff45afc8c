"""Writes files so that a crash leaves the old content or the new, never a part."""

import contextlib
import errno
import os
from pathlib import Path


def write_atomically(
    path: str | Path, content: bytes, *, mode: int = 0o666, inside: int | None = None
) -> None:
    """Once it returns, the file survives a loss of power. It follows no link at `path` itself.

    With `inside`, a folder's descriptor, `path` is a name in that folder. Use that where the
    folder's owner is less trusted than this process, and could swap it for a link.
    """
    folder = Path(path).parent
    partial = folder / f".racktel-{os.urandom(8).hex()}.tmp"
    descriptor = os.open(partial, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode, dir_fd=inside)
    try:
        with open(descriptor, "wb") as file:
            file.write(content)
            file.flush()
            os.fsync(descriptor)
        os.replace(partial, path, src_dir_fd=inside, dst_dir_fd=inside)
    except BaseException:
        with contextlib.suppress(OSError):
            os.unlink(partial, dir_fd=inside)
        raise
    sync_folder(folder, inside)


def make_folder(folder: Path, mode: int = 0o700) -> None:
    """With its parents, each synced: a file is only as durable as the path to it."""
    if not folder.is_dir():
        make_folder(folder.parent, mode)
        folder.mkdir(mode, exist_ok=True)
        sync_folder(folder.parent)


def sync_folder(folder: Path, inside: int | None = None) -> None:
    try:
        descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY, dir_fd=inside)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.EACCES):  # some network file systems cannot
            raise


def is_at(descriptor: int, path: Path) -> bool:
    """Whether the open file is still the one that a restart would find at `path`."""
    try:
        return os.path.samestat(os.fstat(descriptor), os.stat(path))
    except (FileNotFoundError, NotADirectoryError):
        return False


def require_device(path: Path, device: int) -> None:
    """Raises OSError if `path` would now be made on another file system, as after an unmount."""
    if next(one for one in (path, *path.parents) if one.exists()).stat().st_dev != device:
        raise OSError(errno.ENODEV, "its file system is no longer mounted there")
