"""Numbers as people read them."""

import math
import time


def duration(seconds: float) -> str:
    whole = round(seconds)
    if whole < 60:
        return f"{seconds:.1f} s".replace(".0 ", " ")
    minutes, hours, days = whole // 60 % 60, whole // 3600 % 24, whole // 86400
    if days:
        return f"{days} d {hours} h"
    return f"{hours} h {minutes:02d} min" if hours else f"{minutes} min {whole % 60:02d} s"


def moment(seconds: float) -> str:
    """In UTC, since a finding's text is stored, and read in any zone."""
    return time.strftime("%Y-%m-%d %H:%M UTC", time.gmtime(min(max(seconds, 0), 2**37)))


def size(count: float) -> str:
    power = min(int(math.log2(max(count, 1)) // 10), 5)
    return f"{number(count / 1024**power)} {('B', 'KiB', 'MiB', 'GiB', 'TiB', 'PiB')[power]}"


def number(value: float) -> str:
    """Three significant digits, but never fewer than the whole part."""
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def with_unit(value: float, unit: str) -> str:
    if unit == "s":
        return duration(value)
    if unit == "B":
        return size(value)
    if unit == "GiB" and 0 < value < 0.01:
        return size(value * 2**30)
    return f"{number(value)} {unit.removeprefix('1')}".strip()


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
