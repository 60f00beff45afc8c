"""Metric and label names, as Prometheus and the Collector translate them."""

import re
from dataclasses import dataclass
from typing import Literal

from racktel.model.series import PROMETHEUS_NAME, Kind, Metric

Strategy = Literal[
    "UnderscoreEscapingWithSuffixes",
    "UnderscoreEscapingWithoutSuffixes",
    "NoUTF8EscapingWithSuffixes",
    "NoTranslation",
]

_UNITS = {
    "d": "days", "h": "hours", "min": "minutes", "s": "seconds", "ms": "milliseconds",
    "us": "microseconds", "ns": "nanoseconds", "By": "bytes", "KiBy": "kibibytes",
    "MiBy": "mebibytes", "GiBy": "gibibytes", "TiBy": "tibibytes", "KBy": "kilobytes",
    "MBy": "megabytes", "GBy": "gigabytes", "TBy": "terabytes", "m": "meters", "V": "volts",
    "A": "amperes", "J": "joules", "W": "watts", "g": "grams", "Cel": "celsius", "Hz": "hertz",
    "%": "percent", "1": "",
}  # fmt: skip
_PER_UNITS = {
    "s": "second", "m": "minute", "h": "hour", "d": "day", "w": "week", "mo": "month", "y": "year",
}  # fmt: skip
_WORDS = re.compile(r"[A-Za-z0-9:]+")
LEGACY_METRIC_NAME = re.compile(r"[a-zA-Z_:][a-zA-Z0-9_:]*")


@dataclass(frozen=True)
class Naming:
    """Its methods return an empty name where none can be made."""

    strategy: Strategy = "UnderscoreEscapingWithSuffixes"
    namespace: str = ""

    def metric(self, metric: Metric) -> str:
        exact = dict(metric.metadata).get(PROMETHEUS_NAME)
        if isinstance(exact, str) and LEGACY_METRIC_NAME.fullmatch(exact):
            return self._escaped([exact]) if self.namespace else exact
        if not metric.name:
            return ""
        if self.strategy == "NoTranslation":
            return "_".join(filter(None, (self.namespace, metric.name)))
        if self.strategy == "UnderscoreEscapingWithoutSuffixes":
            name = self._escaped(re.findall(r"[A-Za-z0-9:_]+", metric.name))
            return name if name.strip("_") or name == metric.name else ""
        is_ratio = metric.kind is Kind.GAUGE and metric.unit == "1"
        last = "total" if metric.monotonic else "ratio" if is_ratio else ""
        main, per = _unit_words(metric.unit)
        if self.strategy == "NoUTF8EscapingWithSuffixes":
            name = metric.name
            for suffix in filter(None, (last, per, main)):
                name = name.removesuffix(f"_{suffix}")
            return "_".join(filter(None, (self.namespace, name, main, per, last)))
        words = _WORDS.findall(metric.name)
        units = ["_".join(_WORDS.findall(part)) for part in (main, per)]
        words += [unit for unit in units if unit not in words and unit not in ("", "per")]
        if last:
            words = [word for word in words if word != last] + [last]
        return self._escaped(words)

    def _escaped(self, words: list[str]) -> str:
        name = "_".join(re.findall(r"[A-Za-z0-9:_]+", self.namespace) + words)
        return f"_{name}" if name[:1].isdigit() else name

    def label(self, key: str) -> str:
        if not key.strip("_"):
            return ""
        if self.strategy.startswith("No"):
            return key
        reserved = len(key) >= 4 and key.startswith("__") and key.endswith("__")
        name = re.sub(r"[^A-Za-z0-9]+", "_", key[2:-2] if reserved else key)
        if not name.strip("_"):
            return ""
        return f"__{name}__" if reserved else f"key_{name}" if name[0].isdigit() else name


def _unit_words(unit: str) -> tuple[str, str]:
    main, _, per = (
        "" if "{" in part or "}" in part else part.strip() for part in unit.partition("/")
    )
    return _UNITS.get(main, main), per and f"per_{_PER_UNITS.get(per, per)}"
