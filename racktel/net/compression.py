"""HTTP content encodings, with a limit that holds after decompression."""

import contextlib
import zlib

import zstandard

from racktel.component.budget import COPIES, TRIFLE, Claim
from racktel.errors import BadData, TooLarge

_PLAIN = ("", "identity", "none")
_ZLIB_WINDOW_BITS = {"gzip": 31, "x-gzip": 31, "deflate": 15, "zlib": 15}
_MAX_FRAMES = 64
_LIKELY_RATIO = 20
_MAX_ZSTD_WINDOW = 32 * 2**20

_zstd_compressor = zstandard.ZstdCompressor(level=1)
_zstd_decompressor = zstandard.ZstdDecompressor(max_window_size=_MAX_ZSTD_WINDOW)


def compress(encoding: str, data: bytes) -> bytes:
    """Not thread-safe. Level 1: higher levels cost several times the CPU for little."""
    if encoding == "zstd":
        return _zstd_compressor.compress(data)
    if encoding == "none":
        return data
    return zlib.compress(data, 1, _ZLIB_WINDOW_BITS[encoding])


async def decompress_in_turn(
    encoding: str, data: bytes, limit: int, claim: Claim, cost_per_byte: int = COPIES
) -> bytes:
    """A stranger's data, charged to `claim` before it is inflated."""
    declared = min(_declared_size(encoding, data), limit)
    # What declares the limit or more is about to be refused, and should not wait for room first.
    claim.raise_to(declared * cost_per_byte if declared < limit else limit)
    await claim.turn()
    try:
        plain = decompress(encoding, data, declared)
    except TooLarge:  # it has several parts, names no size, or lies
        if declared == limit:
            raise
        claim.raise_to(min(limit, len(data) * _LIKELY_RATIO) + TRIFLE)
        await claim.turn()
        plain = decompress(encoding, data, limit)
    claim.raise_to(len(plain) * cost_per_byte)
    if encoding == "zstd" and len(data) < len(plain):
        claim.zstd_body = data, len(plain)
    return plain


def _declared_size(encoding: str, data: bytes) -> int:
    """What the data says that it will decompress to. It can be wrong."""
    if encoding in ("gzip", "x-gzip"):
        # That of a cut or damaged body is any number, but gzip cannot expand more than this.
        return min(int.from_bytes(data[-4:], "little"), 1032 * len(data))
    if encoding == "zstd":
        with contextlib.suppress(zstandard.ZstdError):
            if (size := zstandard.frame_content_size(data)) > 0:
                return size
    return len(data) * (1 if encoding in _PLAIN else _LIKELY_RATIO)


def decompress(encoding: str, data: bytes, limit: int) -> bytes:
    """Not thread-safe. Raises TooLarge without ever holding much more than `limit` bytes."""
    encoding = encoding.strip().lower()
    if encoding in _PLAIN or not data:
        return data
    try:
        if encoding == "zstd":
            plain = _unzstd(data, limit)
        elif encoding in _ZLIB_WINDOW_BITS:
            plain = _inflate(data, _ZLIB_WINDOW_BITS[encoding], limit)
        else:
            raise BadData(f"unsupported Content-Encoding `{encoding[:30]}`; use gzip or zstd")
    except (zlib.error, zstandard.ZstdError) as error:
        raise BadData(f"the body is not valid {encoding}: {error}") from None
    if len(plain) > limit:
        raise TooLarge(f"the body is larger than the limit of {limit:,} bytes once decompressed")
    return plain


def _inflate(data: bytes, window_bits: int, limit: int) -> bytes:
    plain = b""
    for _ in range(_MAX_FRAMES):
        inflater = zlib.decompressobj(window_bits)
        plain += inflater.decompress(data, limit + 1 - len(plain))
        data = inflater.unused_data
        if len(plain) > limit or (inflater.eof and not data):
            return plain
        if not inflater.eof:
            raise zlib.error("it is cut short")
    raise zlib.error(f"it has more than {_MAX_FRAMES} members")


def _unzstd(data: bytes, limit: int) -> bytes:
    if 0 < zstandard.frame_content_size(data) <= limit:
        try:
            return _zstd_decompressor.decompress(data, allow_extra_data=False)
        except zstandard.ZstdError:
            pass  # several frames, or damage that the slower way will name
    # A reader bounds the output but does not notice a cut frame; a decompressobj does the reverse.
    size = 0
    with _zstd_decompressor.stream_reader(data, read_across_frames=True) as reader:
        while piece := reader.read(2**18):
            size += len(piece)
            if size > limit:
                raise TooLarge(f"the body is over the limit of {limit:,} bytes once decompressed")
    frames = []
    for _ in range(_MAX_FRAMES):
        frame = _zstd_decompressor.decompressobj()
        frames.append(frame.decompress(data))
        if not frame.eof:
            raise zstandard.ZstdError("it is cut short")
        if not (data := frame.unused_data):
            return b"".join(frames)
    raise zstandard.ZstdError(f"it has more than {_MAX_FRAMES} frames")
