"""MUNGE credentials, through the site's own libmunge. Calls block while they ask munged."""

import contextlib
import ctypes
import os
from collections.abc import Iterator
from functools import cache
from typing import NamedTuple

from racktel.errors import BadData, RacktelError

_SOCKET_OPTION, _READER_OPTION = 8, 9  # MUNGE_OPT_SOCKET and MUNGE_OPT_UID_RESTRICTION
_FIRST_ABOUT_THE_CREDENTIAL = 8  # EMUNGE_BAD_CRED; lower errors are munged's own


class Attested(NamedTuple):
    uid: int  # of the process that made the credential
    payload: bytes


def encode(payload: bytes, socket: str = "", reader: int | None = None) -> str:
    """Only the uid `reader` will be able to decode it. Raises RacktelError."""
    library, credential = _library(), ctypes.c_void_p()
    with _context(socket) as context:
        if reader is not None:
            _check(context, library.munge_ctx_set(context, _READER_OPTION, ctypes.c_uint(reader)))
        try:
            status = library.munge_encode(ctypes.byref(credential), context, payload, len(payload))
            _check(context, status)
            return ctypes.string_at(credential).decode()
        finally:
            ctypes.CDLL(None).free(credential)


def decode(credential: str, socket: str = "") -> Attested:
    """Raises BadData if munged refuses it, and RacktelError if munged cannot be asked."""
    payload, length, uid = ctypes.c_void_p(), ctypes.c_int(), ctypes.c_uint()
    results = map(ctypes.byref, (payload, length, uid))
    with _context(socket) as context:
        try:
            _check(context, _library().munge_decode(credential.encode(), context, *results, None))
            return Attested(uid.value, ctypes.string_at(payload, length.value) if payload else b"")
        finally:
            ctypes.CDLL(None).free(payload)


@cache
def _library() -> ctypes.CDLL:
    try:
        library = ctypes.CDLL("libmunge.so.2")
    except OSError:
        raise RacktelError("MUNGE is not installed here: there is no libmunge.so.2") from None
    library.munge_ctx_create.restype = ctypes.c_void_p
    library.munge_ctx_strerror.restype = library.munge_strerror.restype = ctypes.c_char_p
    return library


@contextlib.contextmanager
def _context(socket: str) -> Iterator[ctypes.c_void_p]:
    library = _library()
    context = ctypes.c_void_p(library.munge_ctx_create())
    if not context:
        raise MemoryError
    try:
        if socket:
            _check(context, library.munge_ctx_set(context, _SOCKET_OPTION, os.fsencode(socket)))
        yield context
    finally:
        library.munge_ctx_destroy(context)


def _check(context: ctypes.c_void_p, status: int) -> None:
    if status:
        text = _library().munge_ctx_strerror(context) or _library().munge_strerror(status)
        kind = BadData if status >= _FIRST_ABOUT_THE_CREDENTIAL else RacktelError
        raise kind(f"MUNGE: {text.decode(errors='replace')}")
