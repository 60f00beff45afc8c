"""Real Unix users, and a real munged with a key of its own. Changing user needs root."""

import contextlib
import os
import pwd
import subprocess
import tempfile
from pathlib import Path

from tests.support import eventually, program, unavailable


def uid_of(user):
    return user if isinstance(user, int) else pwd.getpwnam(user).pw_uid


def as_user(user):
    """Begins a command. It keeps the right to open files, since Python may lie in root's home."""
    if os.geteuid():
        unavailable("root, to act as other users")
    ids = f"--reuid={uid_of(user)}", "--regid=65534", "--clear-groups"
    return [program("setpriv"), *ids, "--inh-caps=+dac_override", "--ambient-caps=+dac_override"]


@contextlib.contextmanager
def munged(key=b"k" * 64):
    """Yields its socket. Two with one key stand for two hosts of a cluster."""
    with tempfile.TemporaryDirectory(prefix="munge") as name:
        folder = Path(name)
        folder.chmod(0o755)
        (folder / "key").write_bytes(key)
        files = [f"--{kind}-file={folder / kind}" for kind in ("key", "pid", "seed")]
        command = [program("munged"), "-F", "-f", f"--socket={folder}/socket", *files]
        process = subprocess.Popen(command, stderr=subprocess.DEVNULL)
        try:
            eventually((folder / "pid").exists)
            yield f"{folder}/socket"
        finally:
            process.kill()
            process.wait()
