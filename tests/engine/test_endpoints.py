"""Several endpoints for one exporter: failover, return and spreading."""

import asyncio
import contextlib
import json
import logging
import time
from collections import defaultdict

import pytest

from racktel.component.stats import Stats
from racktel.config.settings import setting
from racktel.engine.delivery.exporter import Exporter, PushSettings
from racktel.engine.delivery.router import Route, Router
from racktel.engine.delivery.sender import Sender
from racktel.errors import BadData, ConfigError, TryAgain
from racktel.exporters.otlp_http import OtlpHttpExporter
from racktel.model.signal import Signal
from racktel.net.otlp_status import http_error
from racktel.testing import build, running
from tests.engine.test_disk_queue import until
from tests.faults import Destination, post
from tests.otlp_data import log_texts, logs
from tests.support import free_port

HOSTS = [f"node{n}" for n in range(90)]


class ReplicaSettings(PushSettings):
    endpoint: str = setting("Its name.", default="unused default")


@contextlib.asynccontextmanager
async def replicas(**settings):
    got, down, hung, running = defaultdict(list), set(), set(), set()

    class Replica(Exporter[ReplicaSettings]):
        async def start(self):
            running.add(self)

        async def stop(self):
            running.remove(self)

        async def send(self, batch):
            if self.settings.endpoint in hung:
                await asyncio.Event().wait()
            if self.settings.endpoint in down:
                raise OSError("down")
            if "poison" in log_texts(batch):
                raise BadData("no poison here")
            got[self.settings.endpoint] += log_texts(batch)

    quick = {"retry_on_failure": {"initial_interval": "10ms"}}
    sender = Sender(build(Replica, quick | settings), Signal.LOGS)
    router = Router({Signal.LOGS: [Route([], [sender], [])]})
    router.stats = Stats(logging.getLogger("test"))
    router.got, router.down, router.hung, router.sender = got, down, hung, sender
    sender.start()
    yield router
    await sender.stop(0)
    assert not running


def states(router):
    return [one["state"] for one in router.sender.status()["endpoints"]]


async def round_of(router):
    """Where each host's record went."""
    router.got.clear()
    await asyncio.gather(*(router.deliver(logs(h, resource={"host.name": h}), 30) for h in HOSTS))
    assert sorted(sum(router.got.values(), [])) == sorted(HOSTS)
    return {host: endpoint for endpoint, hosts in router.got.items() for host in hosts}


async def test_failover_passes_a_dead_and_a_hung_endpoint_and_leaves_them_to_rest():
    async with replicas(endpoints=["a", "b", "c"], timeout="200ms") as router:
        await router.deliver(logs("1"), 30)
        assert states(router) == ["active", "standby", "standby"]
        router.down.add("a")
        router.hung.add("b")
        await router.deliver(logs("2"), 30)
        router.down.clear()
        await router.deliver(logs("3"), 30)
        assert router.got == {"a": ["1"], "c": ["2", "3"]}
        assert states(router) == ["failing", "failing", "active"]
        assert json.loads(json.dumps(router.sender.status()))["failing_since"] is None


async def test_a_standby_that_failed_with_the_first_does_not_stay_failing():
    async with replicas(endpoints="a, b", failback_interval="20ms") as router:
        router.down.update("ab")
        router.offer(logs("kept"))
        await until(lambda: states(router) == ["failing", "failing"])
        router.down.remove("a")
        await until(lambda: states(router) == ["active", "standby"])


async def test_it_returns_to_the_first_and_waits_out_a_failure_of_all():
    async with replicas(endpoints="a, b", failback_interval="20ms") as router:
        router.down.update("ab")
        router.offer(logs("kept"))
        while not router.sender.dispatcher.failing_since:
            await asyncio.sleep(0.01)
        router.down.remove("b")
        while not router.got:
            await asyncio.sleep(0.01)
        assert router.got == {"b": ["kept"]}
        router.down.clear()
        while not router.got["a"]:
            await router.deliver(logs("more"), 30)
        assert states(router) == ["active", "standby"]


async def test_spreading_keeps_each_host_on_one_replica_and_moves_only_a_dead_ones():
    spread = {"endpoint_strategy": "spread", "failback_interval": "1ms"}
    async with replicas(endpoints=["a", "b", "c"], **spread) as router:
        home = await round_of(router)
        assert all(len(hosts) > 15 for hosts in router.got.values()) and len(router.got) == 3
        router.down.add("b")
        away = await round_of(router)
        assert {h for h in HOSTS if away[h] != home[h]} == {h for h in HOSTS if home[h] == "b"}
        router.down.clear()
        deadline = time.monotonic() + 30
        while await round_of(router) != home:
            assert time.monotonic() < deadline
    async with replicas(endpoints=["c", "a", "b"], **spread) as other:
        assert await round_of(other) == home


async def test_a_rejection_by_one_replica_repeats_nothing_at_the_others():
    async with replicas(endpoints=["a", "b", "c"], endpoint_strategy="spread") as router:
        texts = [*HOSTS[:20], "poison"]
        deliveries = (router.deliver(logs(t, resource={"host.name": t}), 30) for t in texts)
        results = await asyncio.gather(*deliveries, return_exceptions=True)
        assert results[:-1] == [None] * 20 and isinstance(results[-1], BadData)
        assert sorted(sum(router.got.values(), [])) == sorted(texts[:-1])
        assert router.sender.exporter.stats.items["sent", Signal.LOGS] == 20


async def test_otlp_fails_over_and_its_status_shows_no_secret():
    port = free_port()
    with contextlib.closing(Destination()) as standby:
        config = f"""
        receivers: {{otlp: {{protocols: {{http: {{endpoint: "127.0.0.1:{port}"}}}}}}}}
        exporters:
          otlp_http:
            compression: none
            endpoint: http://127.0.0.1:{free_port()}/?token=hunter2
            endpoints: ["http://127.0.0.1:{standby.port}"]
        service: {{pipelines: {{logs: {{receivers: [otlp], exporters: [otlp_http]}}}}}}
        """
        async with running(config) as service:
            assert await asyncio.to_thread(post, port, "logs", [1]) == 200
            status = service.senders["otlp_http", Signal.LOGS].status()
        assert standby.arrived["logs"] == [1]
    assert [one["state"] for one in status["endpoints"]] == ["failing", "active"]
    assert "hunter2" not in json.dumps(status)


@pytest.mark.parametrize(
    ("kind", "settings", "message"),
    [
        (OtlpHttpExporter, {"endpoints": ["http://a", "ftp://b"]}, "http"),
        (OtlpHttpExporter, {"endpoints": "http://a,http://b", "logs_endpoint": "http://c"}, "comb"),
        (OtlpHttpExporter, {"endpoints": [f"http://n{n}" for n in range(65)]}, "at most 64"),
        (type("Plain", (Exporter,), {"settings_class": PushSettings}), {"endpoints": "a"}, "only"),
    ],
)
def test_wrong_endpoints_stop_the_start(kind, settings, message):
    with pytest.raises(ConfigError, match=message):
        build(kind, settings)


def test_only_a_verdict_on_the_data_ends_its_retries():
    codes = 301, 302, 307, 400, 401, 403, 404, 407, 413, 429, 500, 502, 503, 504
    final = [code for code in codes if not isinstance(http_error(code, b"", 0), TryAgain)]
    assert final == [400, 404, 413, 500]
