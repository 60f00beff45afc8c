"""A built-in tier under a memory cap and few descriptors, and the ways to send to it."""

import asyncio
import contextlib
import http.client
import itertools
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import aio_pika
import grpc
from paho.mqtt import client as paho

from tests.brokers.servers import PASSWORD, USER
from tests.support import RACKTEL, eventually, fetch, free_port, program

_SERVICES = {"metrics": "metrics.v1.Metrics", "logs": "logs.v1.Logs", "traces": "trace.v1.Trace"}
_DESCRIPTORS = 1024


class Server(ThreadingHTTPServer):
    """`answer` gets a request's path and body, and gives the reply's body."""

    def __init__(self, answer, port=0):
        class Handler(BaseHTTPRequestHandler):
            def do_GET(self):
                reply = answer(self.path, self.rfile.read(int(self.headers["Content-Length"] or 0)))
                with contextlib.suppress(OSError):
                    self.send_response(200)
                    self.send_header("Content-Length", str(len(reply)))
                    self.end_headers()
                    self.wfile.write(reply)

            do_POST = do_GET

            def log_message(self, *_):
                pass

        super().__init__(("127.0.0.1", port), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, args=[0.05], daemon=True).start()

    def close(self):
        self.shutdown()
        self.server_close()


class BadPage(Server):
    """A scraped page that is empty between misdeeds."""

    def __init__(self):
        self._waiting, self._turns = [], itertools.count()
        super().__init__(lambda *_: self._waiting.pop() if self._waiting else b"")

    def serve(self, text_of_turn, scrapes):
        self._waiting = [text_of_turn(next(self._turns)).encode() for _ in range(scrapes)]
        eventually(lambda: not self._waiting, 300)


class Tier:
    def __init__(self, processes, name, limit_mib, overlay, brokers, **variables):
        self.name, self.limit_mib, self.brokers = name, limit_mib, brokers
        kinds = "http", "grpc", "status", "prometheus", "influx", "syslog"
        self.ports = {kind: free_port() for kind in kinds}
        keys = "OTLP_HTTP", "OTLP_GRPC", "STATUS", "PROMETHEUS", "INFLUX_LISTEN", "SYSLOG"
        own = {key: f"127.0.0.1:{self.ports[kind]}" for key, kind in zip(keys, kinds, strict=True)}
        own |= {"MEMORY_MIB": limit_mib, "STATE_DIR": processes.folder / name, "PORTAL": ""}
        path = processes.folder / f"{name}.yaml"
        path.write_text(json.dumps(overlay))
        command = program("prlimit"), f"--nofile={_DESCRIPTORS}", *RACKTEL, "run", name, path
        env = {f"RACKTEL_{key}": value for key, value in (own | variables).items()}
        self.process = processes.start(*command, env=env)

    def wait_until_ready(self):
        log = self.process.log
        eventually(lambda: self.process.poll() is not None or "ready:" in log.read_text(), 120)
        assert self.process.poll() is None, log.read_text()

    def peak_mib(self):
        status = Path(f"/proc/{self.process.pid}/status").read_text()
        return int(re.search(r"VmHWM:\s+(\d+)", status)[1]) // 1024

    def get(self, path):
        return json.loads(fetch(f"http://127.0.0.1:{self.ports['status']}{path}"))

    def post(self, path, body, kind="application/x-protobuf", encoding="", port="http"):
        """`ok`, or else the refusal."""
        connection = http.client.HTTPConnection("127.0.0.1", self.ports[port], timeout=300)
        try:
            headers = {"Content-Type": kind, "Content-Encoding": encoding}
            connection.request("POST", path, body, headers)
            reply = connection.getresponse()
            text = re.sub(rb"[^ -~]", b"", reply.read()).decode()
            if reply.status < 300:
                return "ok" if text in ("", "{}") else f"partial {text}"
            return f"{reply.status} {text}"
        except (OSError, http.client.HTTPException) as error:
            return f"cut {error!r}"
        finally:
            connection.close()

    def channel(self):
        options = ("grpc.use_local_subchannel_pool", 1), ("grpc.enable_http_proxy", 0)
        return grpc.insecure_channel(f"127.0.0.1:{self.ports['grpc']}", options)

    @staticmethod
    def method(signal):
        return f"/opentelemetry.proto.collector.{_SERVICES[signal]}Service/Export"

    def export(self, signal, body, gzip=False, channel=None):
        with contextlib.nullcontext(channel) if channel else self.channel() as own:
            try:
                packing = grpc.Compression.Gzip if gzip else None
                reply = own.unary_unary(self.method(signal))(body, 300, compression=packing)
            except grpc.RpcError as error:
                return f"{error.code().name} {error.details()}"
        return f"partial {reply!r}" if reply else "ok"

    def publish(self, kind, signal, body, times=1):
        if kind == "mqtt":
            for _ in range(times):
                self.mqtt.publish(f"racktel/v1/{signal}", body, 1).wait_for_publish()
        else:
            asyncio.run(_publish_amqp(self.brokers[kind].port, signal, body, times))
        return "ok"


@contextlib.contextmanager
def mqtt_client(port):
    """Open it early: paho cannot use a descriptor past 1,023."""
    client = paho.Client(paho.CallbackAPIVersion.VERSION2)
    client.username_pw_set(USER, PASSWORD)
    client.connect("127.0.0.1", port)
    client.loop_start()
    yield client
    client.disconnect()
    client.loop_stop()


async def _publish_amqp(port, signal, body, times):
    login = {"login": USER, "password": PASSWORD}
    async with await aio_pika.connect(host="127.0.0.1", port=port, **login) as connection:
        exchange = (await connection.channel()).default_exchange
        for _ in range(times):
            await exchange.publish(aio_pika.Message(body, type=f"otlp.v1.{signal}"), "racktel")
