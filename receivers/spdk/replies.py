"""Turns each method's reply into readings. Fields come and go by release, so all are optional."""

from collections.abc import Mapping
from typing import Any

from racktel.api import Metric, Readings

from . import metrics

Reply = dict[str, Any]
_UNSIGNED_NEGATIVE = 2**63  # SPDK writes temperatures unsigned; -273 means no sensor


def _number(value: object, factor: float = 1) -> float | None:
    is_number = isinstance(value, int | float) and not isinstance(value, bool)
    return value * factor if is_number else None  # type: ignore[operator]


def _add_fields(out: Readings, table: Mapping[str, Metric], item: Reply, **labels: str) -> None:
    for field, metric in table.items():
        out.add(metric, _number(item.get(field)), **labels)


def _tick(reply: Reply) -> float:
    return 1 / float(reply["tick_rate"])


def iostat(out: Readings, reply: Reply, url: str) -> None:
    tick = _tick(reply)
    # SPDK's order varies between calls; a steady one keeps the layout.
    for bdev in sorted(reply["bdevs"], key=lambda bdev: str(bdev["name"])):
        name = str(bdev["name"])
        _add_fields(out, metrics.IOSTAT, bdev, name=name, url=url)
        for operation in metrics.OPERATIONS:
            field, labels = f"{operation}_latency_ticks", {"name": name, "operation": operation}
            out.add(metrics.OPERATION_TIME, _number(bdev.get(field), tick), **labels)
            # An extreme of 0 means that there is no sample.
            out.add(metrics.LATENCY_MAX, _number(bdev.get(f"max_{field}"), tick) or None, **labels)
            out.add(metrics.LATENCY_MIN, _number(bdev.get(f"min_{field}"), tick) or None, **labels)
        if "io_error" in bdev:  # the total is there from the start, so a first error is a rise
            out.add(metrics.ERRORS, sum(bdev["io_error"].values()), name=name)
            for status, count in sorted(bdev["io_error"].items()):
                out.add(metrics.ERRORS_BY_STATUS, _number(count), name=name, status=status)
        nvme = bdev.get("driver_specific", {}).get("nvme_error", {})
        for status, count in sorted(nvme.get("status_code", {}).items()):
            out.add(metrics.NVME_ERRORS, _number(count), name=name, status=status)


def geometry(out: Readings, bdevs: list[Reply], url: str) -> None:
    for bdev in bdevs:
        name, uuid = str(bdev["name"]), str(bdev.get("uuid", ""))
        _add_fields(out, metrics.GEOMETRY, bdev, name=name, url=url)
        alias = next((str(alias) for alias in bdev.get("aliases", ()) if alias != uuid), "")
        product = str(bdev.get("product_name", ""))
        out.add(metrics.BDEV_INFO, 1, name=name, uuid=uuid, product=product, alias=alias)


def reactors(out: Readings, reply: Reply) -> None:
    for reactor in reply["reactors"]:
        core = str(reactor["lcore"])
        for state in "busy", "idle":
            seconds = _number(reactor.get(state), _tick(reply))
            out.add(metrics.REACTOR_TIME, seconds, core=core, state=state)
        out.add(metrics.REACTOR_THREADS, len(reactor.get("lw_threads", ())), core=core)


def threads(out: Readings, reply: Reply) -> None:
    for thread in sorted(reply["threads"], key=lambda thread: thread["id"]):
        labels = {"thread": str(thread["name"]), "id": str(thread["id"])}
        for state in "busy", "idle":
            seconds = _number(thread.get(state), _tick(reply))
            out.add(metrics.THREAD_TIME, seconds, **labels, state=state)
        for kind in "active", "timed", "paused":
            count = _number(thread.get(f"{kind}_pollers_count"))
            out.add(metrics.THREAD_POLLERS, count, **labels, kind=kind)


def nvmf(out: Readings, reply: Reply) -> None:
    for group in reply["poll_groups"]:
        name = str(group["name"])
        _add_fields(out, metrics.NVMF, group, group=name)
        for transport in group.get("transports", ()):
            for device in transport.get("devices", ()):
                _add_fields(out, metrics.NVMF_RDMA, device, group=name, device=str(device["name"]))


def subsystems(out: Readings, reply: list[Reply]) -> None:
    for subsystem in reply:
        for field, metric in metrics.SUBSYSTEM.items():
            if field in subsystem:
                out.add(metric, len(subsystem[field]), nqn=str(subsystem["nqn"]))


def nvme_transports(out: Readings, reply: Reply) -> None:
    for group in reply["poll_groups"]:
        for transport in group.get("transports", ()):
            labels = {"thread": str(group["thread"]), "transport": str(transport["trname"])}
            for field, metric in metrics.NVME_TRANSPORT.items():
                parts = transport.get("devices", [transport])  # RDMA counts for each device
                counts = [part[field] for part in parts if field in part]
                out.add(metric, sum(counts) if counts else None, **labels)


def lvol_stores(out: Readings, reply: list[Reply]) -> None:
    for store in reply:
        for field, metric in metrics.LVSTORE.items():
            size = _number(store.get(field), int(store["cluster_size"]))
            out.add(metric, size, name=str(store["name"]))


def raid(out: Readings, reply: list[Reply]) -> None:
    for array in reply:
        labels = {"name": str(array["name"]), "level": str(array.get("raid_level", ""))}
        _add_fields(out, metrics.RAID, array, **labels)
        # A mirror that lost a member stays online, and one being rebuilt has all its members.
        rebuilt = _number(array.get("process", {}).get("progress", {}).get("percent"), 0.01)
        missing = array["num_base_bdevs_discovered"] < array["num_base_bdevs"]
        out.add(metrics.RAID_DEGRADED, int(missing or rebuilt is not None), **labels)
        out.add(metrics.RAID_ONLINE, int(array.get("state") == "online"), **labels)
        out.add(metrics.RAID_REBUILT, rebuilt, **labels)


def nvme_health(out: Readings, reply: Reply, controller: str) -> None:
    fields = {"model": "model_number", "serial": "serial_number", "firmware": "firmware_revision"}
    identity = {label: str(reply.get(field, "")).strip() for label, field in fields.items()}
    out.add(metrics.NVME_INFO, 1, controller=controller, **identity)
    temperature = _number(reply.get("temperature_celsius"))
    if temperature is not None and temperature >= _UNSIGNED_NEGATIVE:
        temperature -= 2**64
    if temperature is not None and temperature > -273:
        out.add(metrics.NVME_TEMPERATURE, temperature, controller=controller)
    for field, (metric, factor) in metrics.NVME_HEALTH.items():
        out.add(metric, _number(reply.get(field), factor), controller=controller)
