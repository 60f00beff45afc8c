"""Where racktel keeps what must outlive it."""

import contextlib
import os
from pathlib import Path


def state_directory() -> Path:
    """The folder for queues and databases. It is not created here, and may not exist."""
    if chosen := os.environ.get("RACKTEL_STATE_DIR"):
        return Path(chosen).absolute()
    if from_systemd := os.environ.get("STATE_DIRECTORY", "").split(":")[0]:
        return Path(from_systemd)
    if os.geteuid() == 0:
        return Path("/var/lib/racktel")
    xdg = Path(os.environ.get("XDG_STATE_HOME", ""))
    # The XDG specification says to ignore a relative path.
    base = xdg if xdg.is_absolute() else Path(os.path.expanduser("~/.local/state"))
    return base.absolute() / "racktel"


def create_for_the_service(path: Path) -> None:
    """An empty file that root makes in the state directory goes to that folder's owner, who could
    not write it otherwise. For other users and places it does nothing."""
    if os.geteuid() == 0 and path.absolute().parent == state_directory():
        with contextlib.suppress(OSError):  # whoever opens it next reports that
            if (folder := path.parent.stat()).st_uid:
                with open(path, "xb") as file:
                    os.fchown(file.fileno(), folder.st_uid, folder.st_gid)


def why_not_writable(path: Path) -> str:
    """The end of an error's message; empty if no cause is found."""
    folder = path.absolute().parent
    with contextlib.suppress(OSError):
        if os.statvfs(folder).f_flag & os.ST_RDONLY:
            return f"; {folder} is read-only (systemd: a drop-in with ReadWritePaths={folder})"
        for place in folder, path:
            if place.exists() and not os.access(place, os.W_OK):
                return f"; the user {os.geteuid()} may not write to {place}"
    return ""
