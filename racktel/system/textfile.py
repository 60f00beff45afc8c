"""Reads text files as people really save them."""

import codecs
from pathlib import Path

from racktel.errors import BadData, TooLarge

_BYTE_ORDER_MARKS = (
    (codecs.BOM_UTF8, "utf-8-sig"),
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def decode_text(raw: bytes, name: str) -> str:
    """The text of a file, without byte order mark and with `\\n` line ends."""
    encoding = next((e for mark, e in _BYTE_ORDER_MARKS if raw.startswith(mark)), "utf-8")
    try:
        text = raw.decode(encoding)
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise BadData(f"{name}:{line}: this is not UTF-8 text; save the file as UTF-8") from None
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_text(path: str | Path, limit: int) -> str:
    """Read a whole file of at most `limit` bytes. Raises BadData, naming the cause."""
    try:
        with open(path, "rb") as file:
            raw = file.read(limit + 1)
    except (OSError, ValueError) as error:
        raise BadData(f"cannot read {path}: {getattr(error, 'strerror', error)}") from None
    if len(raw) > limit:
        raise TooLarge(f"{path} is larger than the limit of {limit:,} bytes")
    return decode_text(raw, str(path))
