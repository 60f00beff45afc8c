"""`racktel convert`."""

import json
import random
import urllib.request

import pytest
import yaml

from racktel.config.document import parse_document
from racktel.convert.telegraf import Conversion
from racktel.engine.loading import load_config
from racktel.engine.service import Service
from racktel.errors import ConfigError
from tests.support import ROOT, eventually, fetch, free_port, parse_exposition, racktel, sample

MIXED = """
[global_tags]
  dc = "${DC:-east}"
[agent]
  interval = 5
[[inputs.cpu]]
  percpu = ${PER_CPU:-false}   # it's "$HOME"
  collect_cpu_time = true
[[inputs.mem]]
[[inputs.disk]]
  interval = "1m"
[[inputs.mysql]]
  servers = ["root:hush@tcp(127.0.0.1)/"]
[[inputs.nginx]]
  urls = ["localhost/status"]
[[inputs.influxdb_v2_listener]]
  token = "hush"
[[inputs.influxdb_listener]]
[[inputs.syslog]]
  server = "udp://127.0.0.1:6514"
[[inputs.prometheus]]
  urls = ["http://127.0.0.1:9191/metrics"]
  password = "hush"
[[processors.rename]]
[[outputs.influxdb]]
  password = 'pa$$w$ORD: #'
[[outputs.http]]
  url = "http://127.0.0.1:9090/api/v1/write"
  data_format = "prometheusremotewrite"
"""


def test_what_is_carried_and_what_is_named():
    conversion = Conversion({"telegraf.conf": MIXED})
    service = Service(load_config(parse_document(conversion.as_yaml(), "converted")))
    settings = {f"{c.context.section[0]}:{c.id}": c.settings for c in service.components}
    host, disk = settings["r:host"], settings["r:host/2"]
    assert (host.parts, host.per_cpu, host.collection_interval) == (["cpu", "mem"], False, 5)
    assert (disk.parts, disk.ignore_fs, disk.collection_interval) == (["disk"], [], 60)
    assert settings["e:influxdb"].v1_compatibility.password.reveal() == "pa$w$ORD: #"
    assert settings["p:attributes"].actions[0].value == "east"
    pipelines = yaml.safe_load(conversion.as_yaml())["service"]["pipelines"]
    assert pipelines["metrics"]["receivers"] == ["host", "host/2", "influxdb", "prometheus"]
    assert pipelines["logs"]["receivers"] == ["syslog"]
    notes = "\n".join(conversion.notes)
    for expected in (
        "inputs.cpu: not carried over: `collect_cpu_time`",
        "inputs.mysql: left out",
        "`localhost/status` is not a URL",
        "inputs.influxdb_v2_listener: left out: it checks logins",
        "inputs.prometheus: not carried over: `password`",
        "processors.rename: not carried over",
    ):
        assert expected in notes
    assert "hush" not in conversion.as_yaml()


@pytest.mark.parametrize(
    ("written", "meant", "note"),
    [
        *((text, text, "") for text in ("pä\"ß'✓ \\", "a\xa0b", "a\x85b", "a${1}${é}", "a$small$")),
        ("$small", "set", ""),
        ("$unset", "$unset", ""),
        ("${small}-${UNSET:-x}", "set-x", ""),
        ("a$${small}$$", "a${small}$", "outputs.influxdb.password: `$$` is taken for one `$`"),
        ("${UNSET:-{x}}", "${UNSET:-{x}}", "is kept as text"),
    ],
)
def test_a_password_means_what_it_meant_to_telegraf(written, meant, note, monkeypatch):
    monkeypatch.setenv("small", "set")
    quoted = json.dumps(written, ensure_ascii=False)
    conversion = Conversion({"f": f"[[inputs.mem]]\n[[outputs.influxdb]]\npassword\xa0= {quoted}"})
    service = Service(load_config(parse_document(conversion.as_yaml(), "converted")))
    (exporter,) = (one for one in service.components if one.id == "influxdb")
    assert exporter.settings.v1_compatibility.password.reveal() == meant
    assert len(conversion.notes) == bool(note) and note in "".join(conversion.notes)


def test_costly_inputs_keep_an_interval_below_the_default():
    text = Conversion({"f": "[agent]\ninterval = 2\n[[inputs.cpu]]\n[[inputs.disk]]"}).as_yaml()
    assert yaml.safe_load(text)["receivers"]["host"]["slow_interval"] == "2s"


def test_the_agents_hostname_leaves_other_senders_theirs(processes, tmp_path):
    listener, page = (f"127.0.0.1:{free_port()}" for _ in range(2))
    (tmp_path / "relay.conf").write_text(f"""
        [agent]
        hostname = "relay"
        [[inputs.mem]]
        [[inputs.influxdb_listener]]
        service_address = "{listener}"
        [[outputs.prometheus_client]]
        listen = "{page}"
    """)
    racktel("convert", tmp_path / "relay.conf", "-o", tmp_path / "relay.yaml")
    processes.racktel(tmp_path / "relay.yaml")

    def each_has_its_own():
        urllib.request.urlopen(f"http://{listener}/write", b"mem,host=n1 free=1i").close()
        series = parse_exposition(fetch(f"http://{page}/metrics"))
        return sample(series, "mem_free", host="relay") > sample(series, "mem_free", host="n1") == 1

    eventually(each_has_its_own)


def test_a_windows_file_and_a_folder_convert_and_run(processes, tmp_path):
    port, output = free_port(), tmp_path / "racktel.yaml"
    (tmp_path / "main.conf").write_text(
        '[agent]\r\nhostname = "dpu1"\r\n[global_tags]\r\nrack = "7"\r\n[[inputs.mem]]\r\n',
        "utf-16",
    )
    (tmp_path / "d").mkdir()
    (tmp_path / "d/out.conf").write_text(
        f'[[outputs.prometheus_client]]\nlisten = "127.0.0.1:{port}"'
    )
    command = "convert", tmp_path / "main.conf", tmp_path / "d", "-o", output
    assert racktel(*command).returncode == 0 and output.stat().st_mode & 0o077 == 0
    assert "exists already" in racktel(*command).stderr
    processes.racktel(output)
    url = f"http://127.0.0.1:{port}/metrics"
    eventually(lambda: sample(parse_exposition(fetch(url)), "mem_free", host="dpu1", rack="7") > 0)


@pytest.mark.parametrize(
    "text, cause",
    [
        ("[[inputs.cpu]]\npercpu = yes", "line 2"),
        ("[[inputs.mysql]]", "no input that racktel can read"),
        ("inputs = 1", "needs a plugin's name"),
        ("a = " + "[" * 5000, "nested too deeply"),
    ],
    ids=lambda given: given[:20],
)
def test_wrong_files(text, cause):
    with pytest.raises(ConfigError, match=cause):
        Conversion({"telegraf.conf": text})


def test_the_shipped_file_writes_to_the_compose_node():
    conversion = Conversion({"telegraf.conf": (ROOT / "deploy/telegraf.conf").read_text()})
    endpoint = yaml.safe_load(conversion.as_yaml())["exporters"]["influxdb"]["endpoint"]
    assert endpoint == "${env:RACKTEL_INFLUX:-http://node1:8086}"
    assert not [note for note in conversion.notes if "left out" in note]


def test_fuzz():
    dice, converted = random.Random(6), 0
    values = ["1", "true", '""', "[]", "[[1]]", "{a = 1}", "12:00:00", "1979-05-27", '"\\n#"', "'"]
    for _ in range(60):
        lines = MIXED.split("\n")
        at = dice.choice([n for n, line in enumerate(lines) if "=" in line])
        lines[at] = f"{lines[at].partition('=')[0]}= {dice.choice(values)}"
        try:
            assert yaml.safe_load(Conversion({"f": "\n".join(lines)}).as_yaml())["receivers"]
            converted += 1
        except ConfigError as error:
            assert str(error)
    assert converted > 30


@pytest.mark.parametrize(
    "plugin, lists, key, kept",
    [
        ("nginx", 'urls = ["http+unix:///s:/p", "http://a/s"]', "urls", ["http://a/s"]),
        ("nginx", 'urls = ["ftp://u:hush@b", "${URL}"]', "urls", ["${env:URL}"]),
        ("prometheus", 'urls = ["unix:///s?path=/m", "http://a/m"]', "targets", ["http://a/m"]),
        ("dns_query", 'servers = ["::1"]\ndomains = ["a..b", "a.b"]', "domains", ["a.b"]),
    ],
)
def test_a_bad_entry_of_a_list_costs_only_itself(plugin, lists, key, kept):
    converted = Conversion({"t.conf": f"[[inputs.{plugin}]]\n{lists}"}).as_yaml()
    assert yaml.safe_load(converted)["receivers"][plugin][key] == kept
    assert "entry 1 of" in converted and "entry 2" not in converted and "hush" not in converted


def test_an_output_is_written_to_at_its_first_usable_url():
    text = '[[inputs.mem]]\n[[outputs.influxdb]]\nurls = ["udp://a:8089", "http://b:8086"]'
    exporters = yaml.safe_load(Conversion({"t.conf": text}).as_yaml())["exporters"]
    assert exporters["influxdb"]["endpoint"] == "http://b:8086"
