"""A few figures read back from the cluster tier's /metrics."""

import http.client
import re
from collections.abc import Callable, Iterable

from rich.table import Table

_Show = Callable[[list[float]], str]
_ROWS: list[tuple[str, str, _Show]] = [
    ("DAOS jobs wrote", "client_pool_xferred_update", lambda v: f"{sum(v) / 2**30:,.2f} GiB"),
    ("DAOS jobs read", "client_pool_xferred_fetch", lambda v: f"{sum(v) / 2**30:,.2f} GiB"),
    ("SPDK bdevs read", "dpu_bytes_read", lambda v: f"{sum(v) / 2**30:,.2f} GiB"),
    ("Hottest sensor", "redfish_thermal_temperatures_reading_celsius", lambda v: f"{max(v):g} °C"),
    ("Fastest fan", "redfish_thermal_fans_reading_rpm", lambda v: f"{max(v):,.0f} RPM"),
    ("Application steps", "solver_steps_total", lambda v: f"{sum(v):,.0f}"),
    ("Sources up", "racktel_source_up", lambda v: f"{sum(v):g} of {len(v)}"),
]


def scrape(port: int) -> list[str]:
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=10)
    try:
        connection.request("GET", "/metrics")
        return connection.getresponse().read().decode().splitlines()
    finally:
        connection.close()


def summarise(lines: Iterable[str]) -> Table:
    values: dict[str, list[float]] = {}
    for line in lines:
        if sample := re.fullmatch(r"(\w+)(?:\{.*\})? (\S+)", line):
            values.setdefault(sample[1], []).append(float(sample[2]))
    series = sum(map(len, values.values()))
    table = Table("", "Now", "Metric", title=f"At the cluster tier: {series:,} series (simulated)")
    for label, name, show in _ROWS:
        table.add_row(label, show(values[name]) if name in values else "waiting", name)
    return table
