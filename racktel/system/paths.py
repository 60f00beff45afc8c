"""Where racktel keeps what must outlive it."""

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
