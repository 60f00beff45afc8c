"""Telegraf's inputs from its file to their series. Names and sums are those of its source."""

import asyncio
import json
import socket
import socketserver
import threading
from http.server import BaseHTTPRequestHandler

import pytest
import yaml

from racktel.convert.telegraf import Conversion
from racktel.system import registry
from racktel.testing import build, points, poll, running, value
from tests import otlp_data as data
from tests.support import free_port, racktel

OTLP = "[[outputs.opentelemetry]]\n"


def converted(toml):
    """The receiver's class and settings."""
    conversion = Conversion({"telegraf.conf": toml + "\n" + OTLP})
    assert not [note for note in conversion.notes if "not carried" in note or "left out" in note]
    ((kind, settings),) = yaml.safe_load(conversion.as_yaml())["receivers"].items()
    return registry.load("receivers", kind), settings


def series(found):
    return {
        (one.metric.name, *map(one.attributes.get, sorted(one.attributes))): one.value
        for one in found
        if not one.metric.name.startswith("racktel")
    }


def write(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(text.encode())


def stat(state, threads):
    return f"1 (a) b) {state} " + "0 " * 16 + f"{threads} 0\n"


PORT = "sys/class/infiniband/mlx5_0/ports/1"
HWMON = "sys/class/hwmon/hwmon0"
MACHINE = {
    "proc/net/netstat": "TcpExt: ListenDrops Zero\nTcpExt: 3 0\n",
    "proc/net/snmp": "Tcp: MaxConn InSegs\nTcp: -1 90\nUdp: NoPorts\nUdp: 2\n",
    "proc/net/snmp6": "Ip6InReceives      \t7\nIp6Zero 0\n",
    "proc/meminfo": "MemTotal: 9 kB\nSwapTotal: 4000 kB\nSwapFree: 3000 kB\n",
    "proc/vmstat": "pswpin 2\npswpout 3\n",
    "proc/1/stat": stat("S", 4),
    "proc/22/stat": stat("t", 1),
    f"{PORT}/counters/port_rcv_data": "123456789012\n",
    f"{PORT}/counters/symbol_error": "N/A (no PMA)\n",
    f"{PORT}/hw_counters/out_of_buffer": "5\n",
    f"{HWMON}/name": "coretemp\n",
    f"{HWMON}/temp1_input": "45500\n",
    f"{HWMON}/temp1_label": "Core 0\n",
    f"{HWMON}/temp1_crit": "100000\n",
    f"{HWMON}/temp2_input": "",
    "sys/class/thermal/thermal_zone0/type": "acpitz\n",
    "sys/class/thermal/thermal_zone0/temp": "-2000\n",
}
NONE = "running blocked zombies dead paging idle unknown".split()


@pytest.mark.parametrize(
    ("toml", "right"),
    [
        (
            "[[inputs.nstat]]",
            {
                ("nstat_TcpExtListenDrops", "netstat"): 3,
                ("nstat_TcpMaxConn", "snmp"): -1,
                ("nstat_TcpInSegs", "snmp"): 90,
                ("nstat_UdpNoPorts", "snmp"): 2,
                ("nstat_Ip6InReceives", "snmp6"): 7,
            },
        ),
        (
            "[[inputs.swap]]",
            {("swap_total",): 4096000, ("swap_free",): 3072000, ("swap_used",): 1024000}
            | {("swap_used_percent",): 25, ("swap_in",): 8192, ("swap_out",): 12288},
        ),
        (
            "[[inputs.processes]]",
            {("processes_sleeping",): 1, ("processes_stopped",): 1, ("processes_total",): 2}
            | {("processes_total_threads",): 5, **{(f"processes_{name}",): 0 for name in NONE}},
        ),
        (
            "[[inputs.infiniband]]\ngather_rdma = true",
            {
                ("infiniband_port_rcv_data", "mlx5_0", "1"): 123456789012,
                ("infiniband_out_of_buffer", "mlx5_0", "1"): 5,
            },
        ),
        ("[[inputs.temp]]", {("temp_temp", "coretemp_core_0"): 45.5}),
        (
            "[[inputs.temp]]\nmetric_format = 'v1'\nthermal_zones = true",
            {
                ("temp_temp", "coretemp_core0_input"): 45.5,
                ("temp_temp", "coretemp_core0_crit"): 100,
                ("temp_temp", "acpitz_input"): -2,
            },
        ),
    ],
)
def test_the_kernels_numbers(tmp_path, toml, right):
    write(tmp_path, MACHINE)
    kind, settings = converted(toml)
    found = poll(kind, settings | {"root_path": str(tmp_path)})
    assert series(found) == right
    counters = {one.metric.name for one in found if one.metric.monotonic}
    assert counters & {name for name, *_ in right} <= {"swap_in", "swap_out"}


def test_line_protocol_has_telegrafs_measurements_and_fields(tmp_path):
    write(tmp_path, MACHINE)
    receivers = {name: {"root_path": str(tmp_path)} for name in ("nstat", "temp", "infiniband")}
    (tmp_path / "c.yaml").write_text(json.dumps({"receivers": receivers}))
    rows = racktel("collect", tmp_path / "c.yaml", "--format", "influx").stdout.splitlines()
    found = {(row.split(",")[0], field) for row in rows for field in row.split()[1].split(",")}
    assert found >= {
        ("nstat", "TcpExtListenDrops=3i"),
        ("temp", "temp=45.5"),
        ("infiniband", "port_rcv_data=123456789012i"),
    }


@pytest.mark.parametrize(
    ("keys", "text", "right"),
    [
        (
            "name_override='temp'\nvalue_field_name='temp'\ndata_format='value'\nfile_tag='sensor'",
            "\ufeffnow 61\r\n\r\n",
            {("temp_temp", "good"): 61},
        ),
        (
            "data_format='json'\ntag_keys=['id']\njson_query='all'",
            json.dumps({"all": [{"id": 7, "t": {"a": 1, "b": [2.5]}, "ok": True, "s": "x"}]}),
            {("file_t_a", "7"): 1, ("file_t_b_0", "7"): 2.5},
        ),
        (
            "name_prefix='dpu_'\n[inputs.file.tags]\nrack='r1'",
            "fan,id=1 rpm=900i\r\nnonsense\r\n",
            {("dpu_fan_rpm", "1", "r1"): 900},
        ),
    ],
)
def test_files_are_read_and_a_bad_one_costs_only_itself(tmp_path, keys, text, right):
    write(tmp_path, {"good": text, "bad": "secret{"})
    found = poll(*converted(f"[[inputs.file]]\nfiles=['{tmp_path}/*', '/none']\n{keys}"))
    assert series(found) == right
    assert value(found, "racktel.source.problems", reason="unreadable_file") == 1
    assert len({frozenset(one.resource.items()) for one in found}) == 1


async def until(check):
    async with asyncio.timeout(60):
        while not check():
            await asyncio.sleep(0.01)


@pytest.mark.parametrize("scheme", ["tcp", "udp", "unix", "unixgram"])
async def test_sockets_take_lines(tmp_path, scheme):
    is_unix, is_stream = "unix" in scheme, scheme in ("tcp", "unix")
    address = str(tmp_path / "s") if is_unix else ("127.0.0.1", free_port())
    written = address if is_unix else "{}:{}".format(*address)
    receiver = build(
        *converted(f"[[inputs.socket_listener]]\nservice_address='{scheme}://{written}'")
    )
    await receiver.start()
    family = socket.AF_UNIX if is_unix else socket.AF_INET
    pieces = [b"a v=1\nbroken\nb,host=n7 v=", b"2i\n", b"x" * 140_000, b" v=9\nc v=3"]
    with socket.socket(family, socket.SOCK_STREAM if is_stream else socket.SOCK_DGRAM) as sender:
        sender.connect(address)
        for piece in pieces if is_stream else [pieces[0] + pieces[1], b"\xff", b"c v=3"]:
            await asyncio.to_thread(sender.sendall, piece)

    def found():
        return [one for batch in receiver.context.outlet.batches for one in points(batch)]

    await until(lambda: ("c_v",) in series(found()))
    await receiver.stop()
    assert series(found()) == {("a_v",): 1, ("b_v",): 2, ("c_v",): 3}
    assert [one.resource["host.name"] for one in found() if one.metric.name == "b_v"] == ["n7"]
    assert receiver.stats.dropped.total() == 2


async def test_strings_on_a_socket_become_logs():
    port = free_port()
    toml = f"[[inputs.socket_listener]]\nservice_address='tcp://127.0.0.1:{port}'\n"
    toml += "data_format='value'\ndata_type='string'\n"
    config = yaml.safe_load(Conversion({"t": toml + OTLP}).as_yaml())
    assert list(config["service"]["pipelines"]) == ["logs"]
    receiver = build(*converted(toml))
    await receiver.start()
    with socket.create_connection(("127.0.0.1", port)) as sender:
        sender.sendall(b"deployed v2\r\n")
    await until(lambda: receiver.context.outlet.batches)
    await receiver.stop()
    assert data.log_texts(receiver.context.outlet.batches[0]) == ["deployed v2"]


async def test_internal_counts_what_the_collector_did():
    config = """
        receivers: {internal: {collection_interval: 20ms}}
        exporters: {nop: }
        service: {pipelines: {metrics: {receivers: [internal], exporters: [nop]}}}
    """
    async with running(config) as service:
        source = next(one for one in service.components if one.id == "internal")
        await until(lambda: source.stats.items.total())
        before = source.stats.items.total()
        found = list(points(await source.poll_now()))
        gathered = value(found, "internal_gather_metrics_gathered", input="internal")
        assert before <= gathered <= source.stats.items.total()
    assert value(found, "internal_write_metrics_written", output="nop") == gathered
    assert value(found, "internal_agent_metrics_written") == gathered


def simulated_docker(path):
    polls = iter(range(1, 100))

    def stats():
        turn = next(polls)
        usage = {"total_usage": 50 * turn, "percpu_usage": [20, 30, 0]}
        net = dict.fromkeys(
            (f"{w}x_{k}" for w in "rt" for k in ("bytes", "packets", "errors", "dropped")), 4
        )
        reads = [{"major": 8, "minor": n, "op": "Read", "value": 10} for n in (0, 16)]
        return {
            "cpu_stats": {"cpu_usage": usage, "system_cpu_usage": 400 * turn, "online_cpus": 2},
            "memory_stats": {"usage": 600, "limit": 1000, "stats": {"inactive_file": 100}},
            "networks": {"eth0": net, "eth1": net},
            "blkio_stats": {"io_service_bytes_recursive": reads, "io_serviced_recursive": None},
        }

    names = "web", "gone", "broken", "other"
    listed = [
        {"Id": name, "Names": ["/a/link", f"/{name}"], "Image": "reg:5000/web", "State": "running"}
        | {"Labels": {"team": "io", "secret": "s"}}
        for name in names
    ]
    state = {"Status": "running", "Pid": 9, "StartedAt": "1970-01-01T00:00:01.500000001Z"}
    replies = {
        "/info": lambda: {"Name": "n1", "ServerVersion": "28", "NCPU": 2, "Containers": 4},
        "/containers/json": lambda: listed,
        "/containers/web/json": lambda: {
            "Config": {},
            "State": state | {"FinishedAt": "0001-01-01T00:00:00Z"},
        },
        "/containers/web/stats": stats,
        "/containers/broken/json": lambda: {"State": 5},
    }

    class Engine(BaseHTTPRequestHandler):
        def do_GET(self):
            reply = replies.get(self.path.partition("?")[0])
            self.send_response(200 if reply else 404)
            self.end_headers()
            self.wfile.write(json.dumps(reply() if reply else {"message": "none"}).encode())

        def log_message(self, *_):
            pass

    return socketserver.ThreadingUnixStreamServer(path, Engine)


async def test_docker(tmp_path):
    toml = f"[[inputs.docker]]\nendpoint='unix://{tmp_path}/d'\ndocker_label_exclude=['sec*']"
    source = build(*converted(toml + "\ncontainer_name_exclude=['other']"))
    with simulated_docker(f"{tmp_path}/d") as engine:
        threading.Thread(target=engine.serve_forever, args=(0.05,), daemon=True).start()
        await source.open()
        first, found = [list(points(await source.poll_now())) for _ in range(2)]
        await source.close()
        engine.shutdown()
    assert "docker_container_cpu_usage_percent" not in {one.metric.name for one in first}
    assert value(found, "docker_container_cpu_usage_percent", cpu="cpu-total") == 25
    assert value(found, "docker_container_cpu_usage_total", cpu="cpu1") == 30
    assert value(found, "docker_container_mem_usage_percent") == 50
    assert value(found, "docker_container_net_rx_bytes", network="total") == 8
    assert value(found, "docker_container_blkio_io_service_bytes_recursive_read") == 20
    assert value(found, "docker_n_containers") == 4
    assert value(found, "racktel.source.problems", reason="container") == 2
    (started,) = (one for one in found if one.metric.name == "docker_container_status_started_at")
    assert started.value == 1_500_000_000
    assert started.attributes == {
        "engine_host": "n1", "server_version": "28", "container_name": "web", "team": "io",
        "container_image": "reg:5000/web", "container_version": "unknown",
        "container_status": "running",
    }  # fmt: skip
