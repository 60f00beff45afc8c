"""System V shared memory, through the C library."""

import ctypes
import os
from typing import NamedTuple

LISTING = "/proc/sysvipc/shm"
_HOST_NAMESPACE = 0xEFFF_FFFF  # the kernel gives its first IPC namespace this inode

_IPC_CREAT, _IPC_EXCL, _IPC_RMID, _SHM_RDONLY = 0o1000, 0o2000, 0, 0o10000

_libc = ctypes.CDLL(None, use_errno=True)
_libc.shmget.argtypes = [ctypes.c_int, ctypes.c_size_t, ctypes.c_int]
_libc.shmat.argtypes = [ctypes.c_int, ctypes.c_void_p, ctypes.c_int]
_libc.shmat.restype = ctypes.c_ssize_t
_libc.shmdt.argtypes = [ctypes.c_void_p]
_libc.shmctl.argtypes = [ctypes.c_int, ctypes.c_int, ctypes.c_void_p]


class Listed(NamedTuple):
    """A line of the kernel's listing."""

    key: int  # 0 once it is removed; it lives on while anyone is attached
    shmid: int
    size: int
    creator_pid: int  # 0 if the creator is outside our pid namespace
    last_pid: int  # who last attached or detached
    attached: int
    detached_at: int
    changed_at: int  # creation, or change of owner

    @property
    def identity(self) -> tuple[int, int, int]:
        """What stays the same for a segment's life. Keys are reused, and lost on removal."""
        return self.shmid, self.size, self.creator_pid


def read_listing() -> bytes:
    with open(LISTING, "rb", buffering=0) as listing:
        return listing.readall()


def parse_listing(text: bytes) -> list[Listed]:
    rows = (line.split() for line in text.splitlines()[1:])
    return [
        Listed(int(r[0]) & 0xFFFF_FFFF, int(r[1]), *map(int, (*r[3:7], *r[12:14]))) for r in rows
    ]


def segment_limit() -> int:
    """How many segments may exist at once (kernel.shmmni)."""
    try:
        with open("/proc/sys/kernel/shmmni", "rb") as limit:
            return int(limit.read())
    except OSError:
        return 4096


def in_host_namespace() -> bool:
    try:
        return os.stat("/proc/thread-self/ns/ipc").st_ino == _HOST_NAMESPACE
    except OSError:  # a kernel without namespaces
        return True


def _checked(result: int) -> int:
    if result == -1:
        code = ctypes.get_errno()
        raise OSError(code, os.strerror(code))
    return result


def create(key: int, size: int, mode: int) -> int:
    """A new segment's id. Raises FileExistsError rather than reuse a key."""
    return _checked(_libc.shmget(key, size, _IPC_CREAT | _IPC_EXCL | mode))


def find(key: int) -> int:
    return _checked(_libc.shmget(key, 0, 0))


def remove(shmid: int) -> None:
    """The key is free at once; the memory goes when the last process detaches."""
    _checked(_libc.shmctl(shmid, _IPC_RMID, None))


class _Attachment:
    def __init__(self, address: int) -> None:
        self._address = address
        self._detach = _libc.shmdt  # module globals may be gone when the interpreter exits

    def __del__(self) -> None:
        self._detach(self._address)


def attach(shmid: int, size: int, writable: bool = False) -> tuple[memoryview, int]:
    """The segment's bytes and their address. It is detached when the last view of it goes.

    So no array can outlive the memory. `size` must not be more than the segment has.
    """
    address = _checked(_libc.shmat(shmid, None, 0 if writable else _SHM_RDONLY))
    memory = (ctypes.c_ubyte * size).from_address(address)
    memory.attachment = _Attachment(address)  # type: ignore[attr-defined]
    view = memoryview(memory).cast("B")
    return (view if writable else view.toreadonly()), address
