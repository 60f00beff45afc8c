"""How structured values are stored in a column: a format number, then MessagePack."""

import threading
from typing import Any, TypeVar

import msgspec
import zstandard

from racktel.errors import RacktelError

T = TypeVar("T")

_PLAIN, _COMPRESSED = b"\x01", b"\x02"
_COMPRESS_FROM = 512
_decoders: dict[Any, msgspec.msgpack.Decoder[Any]] = {}


class _Zstd(threading.local):
    """Making a context costs more than a small value's compression."""

    def __init__(self) -> None:
        self.compress = zstandard.ZstdCompressor(level=1).compress
        self.decompress = zstandard.ZstdDecompressor().decompress


_zstd = _Zstd()


class Unreadable(RacktelError):
    """A stored value is damaged, or from a newer racktel."""


def pack(value: object) -> bytes:
    data = msgspec.msgpack.encode(value)
    if len(data) < _COMPRESS_FROM:
        return _PLAIN + data
    return _COMPRESSED + _zstd.compress(data)


def unpack(data: bytes, kind: type[T]) -> T:
    form, body = data[:1], data[1:]
    if form not in (_PLAIN, _COMPRESSED):
        raise Unreadable("the job store holds a value in an unknown format")
    if kind not in _decoders:
        _decoders[kind] = msgspec.msgpack.Decoder(kind)
    try:
        value: T = _decoders[kind].decode(body if form == _PLAIN else _zstd.decompress(body))
    except (msgspec.DecodeError, zstandard.ZstdError) as error:
        raise Unreadable(f"the job store holds a damaged value: {error}") from None
    return value
