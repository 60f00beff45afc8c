"""LIKWID's lock file. Whoever owns it may use the counters; its content plays no part."""

import contextlib
import os
import pwd

from racktel.api import RacktelError


def foreign_owner(path: str) -> str:
    """Who holds the lock, if not we. A missing one is made, where we may: until then anyone can."""
    try:
        owner = os.stat(path).st_uid
    except FileNotFoundError:
        with contextlib.suppress(OSError):
            os.close(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o644))
        return ""
    except OSError as error:
        raise RacktelError(f"cannot tell who owns {path}: {error.strerror}") from None
    if owner == os.getuid():  # LIKWID compares the real uid, and refuses root too
        return ""
    try:
        return f"{pwd.getpwuid(owner).pw_name} (uid {owner})"
    except KeyError:
        return f"uid {owner}"
