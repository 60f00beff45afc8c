"""Real brokers on loopback, and a load that remembers what was acknowledged."""

import asyncio
import contextlib
import json
import os
import re
import signal
import subprocess
import threading
import time
import urllib.request
from pathlib import Path

import trustme

from racktel.model.signal import Signal
from racktel.testing import build
from tests import otlp_data
from tests.support import eventually, free_port, is_listening, program, unavailable

USER, PASSWORD = "node", "p@ss/w:rd#1"


def certificates(folder):
    authority = trustme.CA()
    issued = authority.issue_cert("localhost")
    authority.cert_pem.write_to_path(folder / "ca.pem")
    issued.cert_chain_pems[0].write_to_path(folder / "cert.pem")
    issued.private_key_pem.write_to_path(folder / "key.pem")


class Broker:
    """Subclasses give `scheme`, `command` and `environment`."""

    environment = None

    def __init__(self, folder):
        self.folder, self.port, self.tls_port = folder, free_port(), free_port()
        self.process = None
        certificates(folder)

    def settings(self, **more):
        endpoint = f"{self.scheme}://127.0.0.1:{self.port}"
        return {"endpoint": endpoint, "username": USER, "password": PASSWORD} | more

    def tls_settings(self, **more):
        endpoint = f"{self.scheme}s://localhost:{self.tls_port}"
        tls = {"ca_file": str(self.folder / "ca.pem")}
        return self.settings(endpoint=endpoint, tls=tls) | more

    def start(self):
        log = self.folder / "broker.log"
        with log.open("ab") as output:
            self.process = subprocess.Popen(
                self.command,
                stdout=output,
                stderr=output,
                cwd=self.folder,
                env=self.environment,
                start_new_session=True,
            )
        eventually(lambda: self.process.poll() is not None or is_listening(self.tls_port), 150)
        assert self.process.poll() is None, log.read_text()
        eventually(lambda: is_listening(self.port))

    def kill(self):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()
        eventually(lambda: not is_listening(self.port) and not is_listening(self.tls_port))


class Mosquitto(Broker):
    scheme = "mqtt"

    def __init__(self, folder, extra=""):
        super().__init__(folder)
        passwords = folder / "passwords"
        passwords.write_text("")
        subprocess.run([program("mosquitto_passwd"), "-b", passwords, USER, PASSWORD], check=True)
        (folder / "acl").write_text(f"user {USER}\ntopic deny forbidden/#\ntopic readwrite #\n")
        (folder / "mosquitto.conf").write_text(
            f"user root\npassword_file {passwords}\nacl_file {folder}/acl\n{extra}\n"
            f"persistence true\npersistence_location {folder}/\nautosave_interval 1\n"
            f"max_queued_messages 0\nlistener {self.port} 127.0.0.1\n"
            f"listener {self.tls_port} 127.0.0.1\n"
            f"certfile {folder}/cert.pem\nkeyfile {folder}/key.pem\n"
        )
        self.command = [program("mosquitto"), "-c", "mosquitto.conf"]


class RabbitMq(Broker):
    scheme = "amqp"

    def __init__(self, folder):
        super().__init__(folder)
        server = Path("/usr/lib/rabbitmq/bin/rabbitmq-server")  # /usr/sbin's changes user
        if not server.exists():
            unavailable("rabbitmq-server")
        mapper_port = str(free_port())
        self.mapper = subprocess.Popen(
            [program("epmd"), "-port", mapper_port, "-address", "127.0.0.1"]
        )
        eventually(lambda: is_listening(int(mapper_port)))
        (folder / "plugins").write_text("[].")
        (folder / "rabbitmq.conf").write_text(
            f"listeners.tcp.1 = 127.0.0.1:{self.port}\n"
            f"listeners.ssl.1 = 127.0.0.1:{self.tls_port}\n"
            f"ssl_options.certfile = {folder}/cert.pem\nssl_options.keyfile = {folder}/key.pem\n"
        )
        (folder / "advanced.config").write_text(
            f'[{{rabbit, [{{default_user, <<"{USER}">>}}, {{default_pass, <<"{PASSWORD}">>}}]}}].'
        )
        self.command = [server]
        self.environment = os.environ | {
            "HOME": str(folder),
            "ERL_EPMD_PORT": mapper_port,
            "ERL_EPMD_ADDRESS": "127.0.0.1",
            "RABBITMQ_NODENAME": "rabbit@localhost",
            "RABBITMQ_DIST_PORT": str(free_port()),
            "RABBITMQ_SERVER_ADDITIONAL_ERL_ARGS": "-kernel inet_dist_use_interface {127,0,0,1} "
            "-start_epmd false +S 1 +sbwt none +sbwtdcpu none +sbwtdio none",
            "RABBITMQ_CONF_ENV_FILE": str(folder / "none"),
            "RABBITMQ_CONFIG_FILE": str(folder / "rabbitmq.conf"),
            "RABBITMQ_ADVANCED_CONFIG_FILE": str(folder / "advanced.config"),
            "RABBITMQ_ENABLED_PLUGINS_FILE": str(folder / "plugins"),
            "RABBITMQ_MNESIA_BASE": str(folder / "data"),
            "RABBITMQ_LOG_BASE": str(folder / "log"),
        }


@contextlib.asynccontextmanager
async def started(kind, settings, name="test"):
    component = build(kind, settings, name)
    await component.start()
    try:
        if hasattr(component, "connected"):
            await until(lambda: component.connected, component)
        yield component
    finally:
        await component.stop()


async def until(check, component=None):
    deadline = time.monotonic() + 50
    while not check():
        assert time.monotonic() < deadline, component and component.stats.last_error
        await asyncio.sleep(0.02)


def texts(receiver):
    batches = receiver.context.outlet.batches
    return [t for b in batches if b.signal is Signal.LOGS for t in otlp_data.log_texts(b)]


class Load:
    """Posts numbered log records to an OTLP receiver, as fast as it takes them."""

    def __init__(self, port):
        self.acknowledged = set()
        self._port, self._stop = port, threading.Event()
        self._threads = [threading.Thread(target=self._post, args=(n,)) for n in range(2)]

    def __enter__(self):
        for thread in self._threads:
            thread.start()
        return self

    def __exit__(self, *_):
        self._stop.set()
        for thread in self._threads:
            thread.join()

    def wait_for(self, more):
        target = len(self.acknowledged) + more
        eventually(lambda: len(self.acknowledged) >= target)

    def _post(self, sender):
        opener, number = urllib.request.build_opener(urllib.request.ProxyHandler({})), 0
        while not self._stop.is_set():
            names = [f"record-{sender}-{number + offset}" for offset in range(10)]
            number += 10
            url, body = f"http://127.0.0.1:{self._port}/v1/logs", otlp_data.logs(*names).encode()
            request = urllib.request.Request(url, body, {"Content-Type": "application/x-protobuf"})
            try:
                opener.open(request, timeout=40).close()
                self.acknowledged.update(names)
            except OSError:
                time.sleep(0.05)


def node_tier(processes, name, settings, disk_queue=False):
    """OTLP in, a broker out. Returns its port."""
    port = free_port()
    settings = settings | {"retry_on_failure": {"initial_interval": "100ms", "max_interval": "1s"}}
    config = {
        "receivers": {"otlp": {"protocols": {"http": {"endpoint": f"127.0.0.1:{port}"}}}},
        "exporters": {name: settings},
        "service": {"pipelines": {"logs": {"receivers": ["otlp"], "exporters": [name]}}},
    }
    if disk_queue:
        settings["sending_queue"] = {"storage": "file_storage"}
        config["extensions"] = {"file_storage": {"directory": str(processes.folder / "queue")}}
        (processes.folder / "queue").mkdir()
        config["service"]["extensions"] = ["file_storage"]
    processes.racktel(json.dumps(config) + "\n")
    return port


def cluster_tier(processes, name, settings, output):
    """A broker in, a file out."""
    config = {
        "receivers": {name: settings},
        "exporters": {"file": {"path": str(output)}},
        "service": {"pipelines": {"logs": {"receivers": [name], "exporters": ["file"]}}},
    }
    process = processes.racktel(json.dumps(config) + "\n")
    eventually(lambda: "connected to the broker" in process.log.read_text())
    return process


def records(*outputs):
    text = "".join(path.read_text() for path in outputs if path.exists())
    return set(re.findall(r'"(record-\d+-\d+)"', text))
