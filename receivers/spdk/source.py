"""The `spdk` source: which calls are made, and when."""

import contextlib
import time
from collections.abc import Callable, Iterator
from fnmatch import fnmatchcase
from typing import Any

from racktel.api import (
    ClientTls,
    Context,
    Duration,
    RacktelError,
    Readings,
    Secret,
    SourceSettings,
    setting,
)
from racktel.net.address import parse_url, without_login

from ..events.witness import WitnessedSource
from . import histogram, metrics, replies
from .rpc import NO_SUCH_METHOD, NOT_STARTED, ProxyTransport, RpcClient, RpcError, SocketTransport

DEFAULT_SOCKET = "/var/tmp/spdk.sock"
DEFAULT_ENDPOINT = f"unix://{DEFAULT_SOCKET}"
_HISTOGRAM_CALLS_PER_POLL = 32
_INVENTORY_RETRY_SECONDS = 60
_HEALTH = "bdev_nvme_get_controller_health_info"

_EVERY_POLL: dict[str, Callable[[Readings, Any], None]] = {
    "thread_get_stats": replies.threads,
    "nvmf_get_stats": replies.nvmf,
    "bdev_nvme_get_transport_statistics": replies.nvme_transports,
    "bdev_lvol_get_lvstores": replies.lvol_stores,
    "bdev_raid_get_bdevs": replies.raid,
}
_PARAMS = {"bdev_raid_get_bdevs": {"category": "all"}}


class SpdkSettings(SourceSettings):
    endpoint: str = setting(
        "The HTTP proxy's URL, or unix:// and the socket's path. If the default socket is not "
        "there, also under a mount such as /host, the source is quiet.",
        default=DEFAULT_ENDPOINT,
    )
    username: str = setting("For the proxy.", default="")
    password: Secret = setting("For the proxy.", default=Secret())
    tls: ClientTls = setting("For an `https` proxy.", default=ClientTls())
    inventory_interval: Duration = setting(
        "For geometry and subsystems, which are also read when bdevs come or go.",
        default=Duration(300),
    )
    health_interval: Duration = setting(
        "For NVMe health, which sends admin commands to the drives.", default=Duration(300)
    )
    histogram_interval: Duration = setting(
        "For latency histograms, which take a call a bdev.", default=Duration(60)
    )
    histograms: list[str] = setting(
        "Patterns of the bdevs to ask for a histogram. racktel never enables one.", default=["*"]
    )

    def socket_path(self) -> str | None:
        path = self.endpoint.strip().removeprefix("unix://").removeprefix("unix:")
        return path if path.startswith("/") or self.endpoint.startswith("unix:") else None

    def check(self) -> None:
        super().check()
        if self.socket_path() is None and parse_url(self.endpoint).username:
            raise ValueError("give the login as `username` and `password`, not in `endpoint`")


class _Known:
    """What was learnt of one run of the target, and the replies of its costly calls."""

    def __init__(self, methods: set[str]) -> None:
        self.methods = methods
        self.version = ""
        self.life: tuple[object, int] = None, 0  # its pid, and how long its reactors have run
        self.names: set[str] = set()
        self.bdevs: list[replies.Reply] = []
        self.subsystems: list[replies.Reply] = []
        self.health: dict[str, replies.Reply] = {}
        self.histograms: dict[str, histogram.RisingHistogram] = {}
        self.due: dict[str, float] = {}
        self.histogram_due: dict[str, float] = {}


class SpdkSource(WitnessedSource[SpdkSettings]):
    """Reads an SPDK target: bdevs, reactors, NVMe-oF, lvol stores, RAID and NVMe health.

    It asks only for methods that the target lists, and changes nothing on it.
    """

    metrics = metrics.ALL

    def __init__(self, settings: SpdkSettings, context: Context) -> None:
        super().__init__(settings, context)
        self.name = without_login(settings.endpoint.strip())
        path = settings.socket_path()
        self._rpc = RpcClient(
            ProxyTransport(settings.endpoint, settings.username, settings.password, settings.tls)
            if path is None
            else SocketTransport(path, may_be_absent=path.endswith(DEFAULT_SOCKET))
        )
        self._known: _Known | None = None

    async def close(self) -> None:
        await self._rpc.transport.close()

    async def collect(self, readings: Readings) -> None:
        try:
            await self._collect(readings)
        except RacktelError:
            self._known = None  # it may come back as another program
            raise

    async def _collect(self, out: Readings) -> None:
        known = await self._recognise(out)
        out.add(metrics.INFO, 1, version=known.version)
        names = known.names
        if (iostat := await self._ask(known, out, "bdev_get_iostat")) is not None:
            with _reading(out, "bdev_get_iostat"):
                replies.iostat(out, iostat, self.name)
                names = {str(bdev["name"]) for bdev in iostat["bdevs"]}
        for method, read in _EVERY_POLL.items():
            if (
                reply := await self._ask(known, out, method, **_PARAMS.get(method, {}))
            ) is not None:
                with _reading(out, method):
                    read(out, reply)
        await self._inventory(known, out, names)
        await self._health(known, out)
        await self._histograms(known, out)

    async def _recognise(self, out: Readings) -> _Known:
        """Read the reactors, which also tell whether the target has restarted."""
        known = self._known or await self._meet(out)
        if (reply := await self._ask(known, out, "framework_get_reactors")) is not None:
            with _reading(out, "framework_get_reactors"):
                replies.reactors(out, reply)
                life = reply.get("pid"), sum(r["busy"] + r["idle"] for r in reply["reactors"])
                if known.life[1] and (life[0] != known.life[0] or life[1] < known.life[1]):
                    known = await self._meet(out)
                known.life = life
        return known

    async def _meet(self, out: Readings) -> _Known:
        methods = await self._rpc.call("rpc_get_methods")
        if not isinstance(methods, list):
            raise RacktelError("rpc_get_methods did not give a list; is this SPDK?")
        known = self._known = _Known(set(map(str, methods)))
        if (reply := await self._ask(known, out, "spdk_get_version")) is not None:
            with _reading(out, "spdk_get_version"):
                known.version = str(reply["version"])
        return known

    async def _ask(self, known: _Known, out: Readings, method: str, **params: object) -> Any:
        """None if the target lacks the method or the call fails; the rest of the poll goes on."""
        if method not in known.methods:
            return None
        try:
            return await self._rpc.call(method, **params)
        except RpcError as error:
            # -1 is also EPERM, which a method with parameters can give for its own reasons.
            if error.code == NOT_STARTED and not params:
                raise RacktelError("SPDK is waiting for framework_start_init") from None
            if error.code == NO_SUCH_METHOD:
                known.methods.discard(method)
            elif method != "bdev_get_histogram":  # for which an error means "not enabled"
                out.problem("call_failed", str(error))
            return None

    async def _inventory(self, known: _Known, out: Readings, names: set[str]) -> None:
        if names != known.names or time.monotonic() >= known.due.get("inventory", 0):
            # Set first: a call too slow for the timeout must not spoil every poll from now on.
            now, interval = time.monotonic(), self.settings.inventory_interval
            known.due["inventory"] = now + min(interval, _INVENTORY_RETRY_SECONDS)
            known.names = names
            # If the call fails, what was known of the bdevs that remain still holds.
            known.bdevs = [bdev for bdev in known.bdevs if str(bdev["name"]) in names]
            with _reading(out, "bdev_get_bdevs"):
                if (bdevs := await self._ask(known, out, "bdev_get_bdevs")) is not None:
                    known.bdevs = sorted(bdevs, key=lambda bdev: str(bdev["name"]))
                    known.due["inventory"] = now + interval
            known.subsystems = await self._ask(known, out, "nvmf_get_subsystems") or []
        with _reading(out, "bdev_get_bdevs"):
            replies.geometry(out, known.bdevs, self.name)
        with _reading(out, "nvmf_get_subsystems"):
            replies.subsystems(out, known.subsystems)

    async def _health(self, known: _Known, out: Readings) -> None:
        with _reading(out, _HEALTH):
            if _HEALTH in known.methods and time.monotonic() >= known.due.get("health", 0):
                known.due["health"] = time.monotonic() + self.settings.health_interval
                known.health = {}
                for controller in await self._ask(known, out, "bdev_nvme_get_controllers") or []:
                    if reply := await self._ask(known, out, _HEALTH, name=controller["name"]):
                        known.health[str(controller["name"])] = reply
        for name, reply in known.health.items():
            with _reading(out, _HEALTH):
                replies.nvme_health(out, reply, name)

    async def _histograms(self, known: _Known, out: Readings) -> None:
        now, settings = time.monotonic(), self.settings
        wanted = [n for n in known.names if any(fnmatchcase(n, p) for p in settings.histograms)]
        due = known.histogram_due = {name: known.histogram_due.get(name, 0) for name in wanted}
        known.histograms = {name: kept for name, kept in known.histograms.items() if name in due}
        ready = sorted((when, name) for name, when in due.items() if when <= now)
        for _, name in ready[:_HISTOGRAM_CALLS_PER_POLL]:
            due[name] = now + max(settings.inventory_interval, settings.histogram_interval)
            if reply := await self._ask(known, out, "bdev_get_histogram", name=name):
                with _reading(out, "bdev_get_histogram"):
                    counts = histogram.fold(reply)
                    # Old releases answer with zeros for a bdev that has none.
                    if counts.any() or name in known.histograms:
                        known.histograms.setdefault(name, histogram.RisingHistogram()).update(
                            counts
                        )
                        due[name] = now + settings.histogram_interval
        for name, kept in sorted(known.histograms.items()):
            out.add_histogram(metrics.LATENCY, histogram.BOUNDS, kept.counts, name=name)


@contextlib.contextmanager
def _reading(out: Readings, method: str) -> Iterator[None]:
    """A reply of an unexpected shape costs only its own readings."""
    try:
        yield
    except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError) as error:
        out.problem("bad_reply", f"{method}: unexpected reply ({type(error).__name__}: {error})")
