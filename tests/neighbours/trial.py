"""Good hosts send through real tiers while bad neighbours do their worst, and the books.

    good and bad --> node --> cluster --> Prometheus, VictoriaMetrics, PostgreSQL, an OTLP backend
    good and bad ---------------^

All of them share one address, as the processes of a node do. All data is simulated.
"""

import contextlib
import itertools
import json
import random
import re
import resource
import socket
import subprocess
import sys
import threading
import time
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlencode

from tests.brokers.servers import Mosquitto, RabbitMq
from tests.job_data import postgres
from tests.neighbours import misdeeds, probe
from tests.neighbours import requests as otlp
from tests.neighbours.tier import BadPage, Server, Tier, mqtt_client
from tests.support import eventually, fetch, free_port, program, racktel

MUST_BE_EMPTY = "missing", "late", "good_refused", "good_blamed", "bad_unnamed", "over_the_limit"
_LIMIT_MIB = 400
_PAUSE_SECONDS = 0.25
_REPORTS_PER_JOB = 40


class Trial:
    def __init__(self, processes, seed, with_rabbitmq=False, on_time_seconds=10):
        self.random = random.Random(seed)
        self.acknowledged = defaultdict(set)  # numbers, by good host
        self.refusals = Counter()  # of good hosts
        self.waits = Counter()  # the most seconds until an answer or a record's arrival
        self.holds = Counter()  # the most CPU seconds that /live waited through, by misdeed
        self._processes, self._with_rabbitmq = processes, with_rabbitmq
        self._records = defaultdict(set)  # what reached the OTLP backend
        self._sent_at = {}
        self._on_time_seconds = on_time_seconds
        self._delays = defaultdict(dict)  # seconds until first seen, by host and place, and number
        self._doing, self._told, self._named = {}, set(), {"dropped": set(), "refused": set()}
        self._ended = threading.Event()
        self._stack = contextlib.ExitStack()
        self._began = time.time()
        self._page_turns, self._culprits = itertools.count(), itertools.count()

    def __enter__(self):
        with self._stack as stack:
            stack.callback(self._processes.stop_all)
            limits = resource.getrlimit(resource.RLIMIT_NOFILE)
            resource.setrlimit(resource.RLIMIT_NOFILE, (limits[1], limits[1]))
            stack.callback(resource.setrlimit, resource.RLIMIT_NOFILE, limits)
            self._start_destinations()
            self._start_tiers()
            self._start_good_hosts()
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_):
        self._stack.close()

    def _start_destinations(self):
        processes, port = self._processes, free_port()
        window = {"storage": {"tsdb": {"out_of_order_time_window": "6h"}}}
        prometheus = processes.prometheus(window, "--web.enable-remote-write-receiver")
        flags = f"-httpListenAddr=127.0.0.1:{port}", "-search.latencyOffset=1ms"
        processes.start(program("victoria-metrics"), *flags, port=port)
        self._stores = {"prometheus": prometheus.port, "victoria": port}
        self._database = self._stack.enter_context(postgres())()
        self._backend = self._closing(Server(self._take))

    def _closing(self, server):
        return self._stack.enter_context(contextlib.closing(server))

    def _start_tiers(self):
        processes, brokers = self._processes, {}
        for name, kind in [("mqtt", Mosquitto), *[("amqp", RabbitMq)] * self._with_rabbitmq]:
            (processes.folder / name).mkdir()
            broker = brokers[name] = kind(processes.folder / name)
            if name == "amqp":
                processes.started.append(broker.mapper)
            self._stack.callback(broker.kill)
            broker.start()
        write = {name: f"http://127.0.0.1:{at}/api/v1/write" for name, at in self._stores.items()}
        victoria = {"endpoint": write["victoria"], "sending_queue": {"storage": "file_storage"}}
        stores = ["prometheus_remote_write", "prometheus_remote_write/victoria"]
        pipelines = {
            kind: {"receivers": ["otlp", *brokers]} for kind in ("metrics", "logs", "traces")
        }
        pipelines["metrics"]["exporters"] = ["prometheus", *stores, "job_store"]
        overlay = {
            "receivers": {name: broker.settings() for name, broker in brokers.items()},
            "exporters": {stores[1]: victoria, "otlp_http/backend": {"compression": "none"}},
            "service": {"pipelines": pipelines, "shutdown_timeout": "1s"},
        }
        variables = {"REMOTE_WRITE": write["prometheus"], "BACKEND": self._backend.url}
        self.cluster = Tier(
            processes, "cluster", _LIMIT_MIB, overlay, brokers, JOBS_DB=self._database, **variables
        )
        good_page, bad_page = self._closing(Server(self._good_page)), self._closing(BadPage())
        self._pages = {"good-page": good_page.server_port, "bad-page": bad_page.server_port}
        variables = {
            "HOST": "good-node",
            "CLUSTER": f"http://127.0.0.1:{self.cluster.ports['http']}",
            "SCRAPE": f"{good_page.url},{bad_page.url}",
            "SPDK": f"unix://{processes.folder}/no-spdk",
            "SEND_JITTER": "0s",
            "INTERVAL": "2s",
        }
        overlay = {"service": {"shutdown_timeout": "1s"}}
        self.node = Tier(processes, "node", _LIMIT_MIB, overlay, {}, **variables)
        self.node.bad_page = bad_page
        self.cluster.mqtt = self._stack.enter_context(mqtt_client(brokers["mqtt"].port))
        for tier in self.cluster, self.node:
            tier.wait_until_ready()
        # Until it has subscribed, a broker discards what is published.
        log = self.cluster.process.log
        eventually(lambda: log.read_text().count("connected to the broker") >= len(brokers))
        self._stack.callback(self._processes.stop_all)  # before their destinations go

    def _take(self, _path, body):
        for host, number in re.findall(rb"\[(good-[a-z-]+) (\d+)\]", body):
            key = host.decode(), int(number)
            self._records[key[0]].add(key[1])
            self._arrived(*key, "the backend")
        return b""

    def _arrived(self, host, number, place):
        if number not in (delays := self._delays[host, place]):
            delays[number] = time.time() - self._sent_at[host, number]
            self._waited(f"{host} for arrival", self._sent_at[host, number])

    def _watch_stores(self):
        while not self._ended.wait(1):
            for store in self._stores:
                self._stored(store, f"{time.time() - self._oldest_awaited(store) + 5:.0f}s")

    def _oldest_awaited(self, store):
        """When the oldest point was sent that the store has not yet shown."""
        times = [time.time()]
        for host, numbers in self.acknowledged.copy().items():
            if host not in self._recorded:
                awaited = numbers.copy() - self._delays[host, store].keys()
                times += [self._sent_at[host, number] for number in awaited]
        return min(times)

    def _good_page(self, *_):
        number = next(self._page_turns)
        self._sent_at["good-page", number] = time.time()
        if not self._ended.is_set():
            self.acknowledged["good-page"].add(number)
        return b'good{who="good-page"} %d\n' % number

    def _start_good_hosts(self):
        node, cluster = self.node, self.cluster
        channel = self._stack.enter_context(node.channel())
        syslog = self._closing(socket.create_connection(("127.0.0.1", node.ports["syslog"])))

        def metrics(host, number, **more):
            point = otlp.number_point(number, who=host)
            start = otlp.metric("job.start_time", otlp.number_point(int(self._began)))
            return otlp.request(host, otlp.scope(otlp.metric("good", point), start), **more)

        def as_json(host, number):
            entry = {
                "scopeLogs": [{"logRecords": [{"body": {"stringValue": f"[{host} {number}]"}}]}]
            }
            return json.dumps({"resourceLogs": [entry]}).encode()

        def spans(host, number):
            return otlp.request(host, otlp.scope(otlp.span(f"[{host} {number}]")))

        def lines(host, number):
            return f"good,host={host},who={host} gauge={number}".encode()

        senders = {
            "good-http": lambda *n: node.post("/v1/metrics", metrics(*n, job_id=4711)),
            "good-grpc": lambda *n: node.export("metrics", metrics(*n), channel=channel),
            "good-lines": lambda *n: node.post("/write", lines(*n), port="influx"),
            "good-new-jobs": lambda host, n: node.post(
                "/v1/metrics", metrics(host, n, job_id=5000 + n // _REPORTS_PER_JOB)
            ),
            "good-direct": lambda *n: cluster.post("/v1/metrics", metrics(*n)),
            "good-json": lambda *n: node.post("/v1/logs", as_json(*n), "application/json"),
            "good-spans": lambda *n: node.post("/v1/traces", spans(*n)),
            "good-syslog": lambda host, n: (
                syslog.sendall(f"<14>1 - {host} a - - - text [{host} {n}]\n".encode()) or "ok"
            ),
        }
        for kind in cluster.brokers:
            senders[f"good-{kind}"] = lambda *n, by=kind: cluster.publish(
                by, "metrics", metrics(*n)
            )
        self._recorded = {"good-json", "good-spans", "good-syslog"}
        threads = self._stack.enter_context(ThreadPoolExecutor(len(senders) + 3))
        self._stack.callback(self._ended.set)
        self._work = [threads.submit(self._send, *sender) for sender in senders.items()]
        self._work += [threads.submit(self._probe, tier) for tier in (node, cluster)]
        self._work.append(threads.submit(self._watch_stores))
        eventually(lambda: all(len(self.acknowledged[host]) > 2 for host in senders))
        self.holds.clear()  # the first requests load libraries
        self.waits.clear()

    def _send(self, host, send):
        for number in itertools.count():
            began = self._sent_at[host, number] = time.time()
            if (answer := send(host, number)) == "ok":
                self.acknowledged[host].add(number)
            else:
                self.refusals[f"{host}, during {self._during()}: {answer[:150]}"] += 1
            self._waited(f"{host} for an answer", began)
            if self._ended.wait(_PAUSE_SECONDS):
                return

    def _waited(self, what, since):
        key = f"{what}, during {self._during()}"
        self.waits[key] = max(self.waits[key], round(time.time() - since, 1))

    def _during(self):
        return " and ".join(sorted(self._doing.copy().values()))

    def _probe(self, tier):
        command = sys.executable, probe.__file__, str(tier.process.pid), str(tier.ports["status"])
        with subprocess.Popen(command, stdout=subprocess.PIPE) as prober:
            try:
                while not self._ended.is_set():
                    seconds = round(float(prober.stdout.readline()), 2)
                    key = f"{tier.name}, during {self._during()}"
                    self.holds[key] = max(self.holds[key], seconds)
            finally:
                prober.kill()

    def all_misdeeds(self):
        """Each with its tier, in this seed's order."""
        found = [(self.node, *one) for one in (misdeeds.EVERYWHERE | misdeeds.ON_THE_NODE).items()]
        found += [(self.cluster, *one) for one in misdeeds.EVERYWHERE.items()]
        for kind in self.cluster.brokers:
            found += [(self.cluster, *one) for one in misdeeds.through(kind).items()]
        return self.random.sample(found, len(found))

    def commit(self, tier, name, misdeed, size):
        culprit = f"bad-{next(self._culprits)}"
        label = self._doing[culprit] = f"{name} to the {tier.name}"
        answers = misdeed(tier, culprit, size)
        self._note_names()
        if any(answer.startswith("partial") for answer in answers):
            self._told.add(culprit)
        del self._doing[culprit]
        return label, dict(Counter(answer[:110] for answer in answers))

    def _note_names(self):
        for tier in self.node, self.cluster:
            for component in tier.get("/status")["components"]:
                for one, kind in itertools.product(component["losses"], self._named):
                    if one[kind]:
                        self._named[kind].add(self._host_or_page(one["sender"]))

    def _host_or_page(self, sender):
        pages = (name for name, port in self._pages.items() if re.search(rf":{port}\b", sender))
        return next(pages, sender.partition("/")[0])

    def _stored(self, store, since="1d"):
        """Each good host's numbers, as a store has them."""
        port = self._stores[store]
        with contextlib.suppress(OSError):
            fetch(f"http://127.0.0.1:{port}/internal/force_flush")  # VictoriaMetrics's
        query = urlencode({"query": f"good[{since}]", "nocache": 1})
        rows = json.loads(fetch(f"http://127.0.0.1:{port}/api/v1/query?{query}"))["data"]["result"]
        numbers = defaultdict(set)
        for row in rows:
            numbers[row["metric"]["who"]] |= {float(value) for _, value in row["values"]}
        for host, own in numbers.items():
            for number in own:
                self._arrived(host, number, store)
        return numbers

    def _missing(self):
        missing = {}
        for store in self._stores:
            stored = self._stored(store)
            for host, numbers in self.acknowledged.items():
                arrived = self._records[host] if host in self._recorded else stored[host]
                if lost := numbers - arrived:
                    missing[f"{host} in {store}"] = sorted(lost)[:10]
        return missing

    def _has_job(self):
        shown = racktel("jobs", "show", "4711", "--json", "--db", self._database)
        return shown.returncode == 0 and "good-http" in shown.stdout

    def balance(self, seconds=120):
        self._ended.set()
        for work in self._work:
            work.result()
        began = time.monotonic()
        with contextlib.suppress(AssertionError):
            eventually(lambda: time.sleep(0.5) or not self._missing(), seconds)
        drained = time.monotonic() - began
        self._note_names()
        peaks = {tier.name: tier.peak_mib() for tier in (self.node, self.cluster)}
        missing = self._missing()
        delays = {
            f"{host} in {place}": round(max(own.copy().values()), 1)
            for (host, place), own in self._delays.copy().items()
        }
        return {
            "acknowledged": sum(map(len, self.acknowledged.values())),
            "missing": missing | ({} if self._has_job() else {"job in postgresql": [4711]}),
            "late": {key: most for key, most in delays.items() if most > self._on_time_seconds},
            "longest_delay": max(delays.values()),
            "good_refused": dict(self.refusals),
            "good_blamed": sorted(name for name in self._named["dropped"] if "good" in name),
            "bad_unnamed": sorted(self._told - self._named["dropped"]),
            "over_the_limit": [name for name, peak in peaks.items() if peak > _LIMIT_MIB],
            "peak_mib": peaks,
            "longest_holds": dict(self.holds.most_common(12)),
            "longest_waits": dict(self.waits.most_common(12)),
            "seconds_to_drain": round(drained, 1),
        }
