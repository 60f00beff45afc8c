"""The scrapers of CPUs, memory, swap, block devices and the network."""

import contextlib
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from types import MappingProxyType

from racktel.system import kernel_files

from ..host.metrics import TCP_STATES
from ..host.sockets import tcp_states_by_netlink
from .scraper import PAGE, TICKS, Row, Scraper, share
from .settings import is_wanted

_CPU_STATES = "user", "nice", "system", "idle", "wait", "interrupt", "softirq", "steal"
_SECTOR = 512
_PAGING_FACTOR = 4096  # the Collector's, whatever the unit of the kernel's count


class CpuScraper(Scraper):
    kind = "cpu"
    _before: Mapping[str, list[int]] = MappingProxyType({})

    def rows(self) -> Iterator[Row]:
        now = {
            words[0]: [int(word) for word in words[1 : 1 + len(_CPU_STATES)]]
            for words in self.lines("proc/stat")
            if words and re.fullmatch("cpu[0-9]+", words[0])
        }
        before, self._before = self._before, now
        for cpu, ticks in now.items():
            for state, count in zip(_CPU_STATES, ticks, strict=False):
                yield "time", count / TICKS, (cpu, state)
            change = [
                max(new - old, 0) for new, old in zip(ticks, before.get(cpu, ()), strict=False)
            ]
            for state, count in zip(_CPU_STATES, change, strict=False):
                yield "utilization", share(count, sum(change)), (cpu, state)
        yield "logical.count", len(now), ()
        if self.wants("physical.count"):
            siblings = "sys/devices/system/cpu/{}/topology/thread_siblings_list"
            cores = {kernel_files.text(self.host.path(siblings.format(cpu))) for cpu in now}
            yield "physical.count", len(cores - {""}) or None, ()
        for words in self.lines("proc/cpuinfo") if self.wants("frequency") else ():
            if words[:1] == ["processor"]:
                cpu = f"cpu{words[-1]}"
            elif words[:2] == ["cpu", "MHz"]:
                yield "frequency", float(words[-1]) * 1e6, (cpu,)


class LoadScraper(Scraper):
    kind = "load"

    def rows(self) -> Iterator[Row]:
        cpus = self.cpus() if self.own.cpu_average else 1
        for key, load in zip(("1m", "5m", "15m"), self.lines("proc/loadavg")[0], strict=False):
            yield key, share(float(load), cpus), ()


class SystemScraper(Scraper):
    kind = "system"

    def rows(self) -> Iterator[Row]:
        yield "uptime", float(self.lines("proc/uptime")[0][0]), ()


class MemoryScraper(Scraper):
    kind = "memory"

    def rows(self) -> Iterator[Row]:
        info = self.counts("proc/meminfo")
        total, cached = info["MemTotal"], info.get("Cached", 0) + info.get("SReclaimable", 0)
        states = {
            "used": total - info.get("MemAvailable", info["MemFree"] + cached),
            "free": info["MemFree"],
            "buffered": info.get("Buffers"),
            "cached": cached,
            "slab_reclaimable": info.get("SReclaimable"),
            "slab_unreclaimable": info.get("SUnreclaim"),
        }
        for state, size in states.items():
            yield "memory.usage", size, (state,)
            yield "memory.utilization", size and share(size, total), (state,)
        yield "memory.limit", total, ()
        yield "memory.page_size", PAGE, ()
        huge = "memory.linux.hugepages"
        for key, name in {
            "linux.memory.available": "MemAvailable",
            "linux.memory.dirty": "Dirty",
            "memory.linux.shared": "Shmem",
            f"{huge}.limit": "HugePages_Total",
            f"{huge}.page_size": "Hugepagesize",
            f"{huge}.reserved": "HugePages_Rsvd",
            f"{huge}.surplus": "HugePages_Surp",
        }.items():
            yield key, info.get(name), ()
        if (free := info.get("HugePages_Free")) is not None:
            pages = info["HugePages_Total"]
            for state, count in ("free", free), ("used", pages - free):
                yield f"{huge}.usage", count, (state,)
                yield f"{huge}.utilization", share(count, pages), (state,)


class PagingScraper(Scraper):
    kind = "paging"

    def rows(self) -> Iterator[Row]:
        with contextlib.suppress(FileNotFoundError):  # a kernel without swap
            for device, _, size, used, *_ in self.lines("proc/swaps")[1:]:
                for state, kib in ("used", int(used)), ("free", int(size) - int(used)):
                    yield "usage", kib * 1024, (device, state)
                    yield "utilization", share(kib, int(size)), (device, state)
        counts = {name: n * _PAGING_FACTOR for name, n in self.counts("proc/vmstat").items()}
        for way in "in", "out":
            yield "operations", counts.get(f"pswp{way}"), (f"page_{way}", "major")
            yield "operations", counts.get(f"pgpg{way}"), (f"page_{way}", "minor")
        if (major := counts.get("pgmajfault")) is not None:
            yield "faults", major, ("major",)
            yield "faults", counts["pgfault"] - major, ("minor",)


class DiskScraper(Scraper):
    kind = "disk"

    def rows(self) -> Iterator[Row]:
        for words in self.lines("proc/diskstats"):
            numbers = [int(word) for word in words[3:14]]
            if len(numbers) < 11 or not any(numbers):
                continue
            if not is_wanted(device := words[2], self.own.include, self.own.exclude):
                continue
            for way, (done, merged, sectors, ms) in ("read", numbers[:4]), ("write", numbers[4:8]):
                yield "operations", done, (device, way)
                yield "merged", merged, (device, way)
                yield "io", sectors * _SECTOR, (device, way)
                yield "operation_time", ms / 1000, (device, way)
            yield "pending_operations", numbers[8], (device,)
            yield "io_time", numbers[9] / 1000, (device,)
            yield "weighted_io_time", numbers[10] / 1000, (device,)


class NetworkScraper(Scraper):
    kind = "network"

    def rows(self) -> Iterator[Row]:
        for line in self._table("dev")[2:]:
            device, _, rest = line.strip().rpartition(":")
            if is_wanted(device, self.own.include, self.own.exclude):
                for way, words in ("receive", rest.split()), ("transmit", rest.split()[8:]):
                    for key, word in zip(
                        ("io", "packets", "errors", "dropped"), words, strict=False
                    ):
                        yield key, int(word), (device, way)
        if self.wants("connections"):
            states = self._tcp_states()
            for number, state in enumerate(TCP_STATES, 1):
                yield "connections", states[number], ("tcp", state.upper())
        for key in "count", "max":
            if self.wants(f"conntrack.{key}"):
                path = self.host.path(f"proc/sys/net/netfilter/nf_conntrack_{key}")
                yield f"conntrack.{key}", kernel_files.number(path), ()

    def _table(self, name: str) -> list[str]:
        return kernel_files.decoded(kernel_files.read_once(self.host.net_path(name))).splitlines()

    def _tcp_states(self) -> Counter[int]:
        if not self.host.root_path.strip("/"):
            with contextlib.suppress(OSError):
                return tcp_states_by_netlink()
        rows = self._table("tcp")[1:]
        with contextlib.suppress(FileNotFoundError):
            rows += self._table("tcp6")[1:]
        return Counter(int(state, 16) for *_, state in {(*row.split()[1:4],) for row in rows})
