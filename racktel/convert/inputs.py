"""Telegraf's inputs as receivers."""

import json
from collections.abc import Callable
from typing import Any

from racktel.convert.table import Converted, PluginTable, Unsupported


def _host(*parts: str, **settings: Any) -> list[Converted]:
    return [Converted("host", {"parts": list(parts), **settings})]


def _cpu(table: PluginTable) -> list[Converted]:
    table.agrees(collect_cpu_time=False, report_active=False, core_tags=False)
    return _host("cpu", **table.renamed(per_cpu="percpu", total_cpu="totalcpu"))


def _net(table: PluginTable) -> list[Converted]:
    ignored = table.take("ignore_protocol_stats", False)
    return _host("net", protocol_stats=not ignored, **table.renamed("interfaces"))


def _disk(table: PluginTable) -> list[Converted]:
    return _host("disk", ignore_fs=table.texts("ignore_fs"), **table.renamed("mount_points"))


def _diskio(table: PluginTable) -> list[Converted]:
    table.agrees(skip_serial_number=True)
    return _host("diskio", **table.renamed("devices"))


def _ethtool(table: PluginTable) -> list[Converted]:
    table.agrees(down_interfaces="skip")
    return _host(
        "ethtool",
        ethtool_include=table.texts("interface_include"),
        ethtool_exclude=table.texts("interface_exclude"),
        ethtool_per_queue=True,
    )


def _kernel(table: PluginTable) -> list[Converted]:
    extras = table.texts("collect")
    for extra in extras:
        if extra != "psi":
            table.note(f"`{extra}` in `collect` is not carried over")
    return _host("kernel", "pressure") if "psi" in extras else _host("kernel")


def _system(table: PluginTable) -> list[Converted]:
    table.note("users are not counted, so there is no system_n_users")
    return _host("load")


def _nginx(table: PluginTable) -> list[Converted]:
    settings = table.renamed("urls") | table.duration("response_timeout", "timeout")
    return [Converted("nginx", settings | table.client_tls())]


def _dns_query(table: PluginTable) -> list[Converted]:
    if table.take("include_fields"):
        table.note("`include_fields` is not carried over: addresses are strings, not metrics")
    settings = table.renamed("servers", "domains", "record_type", "network", "port")
    return [Converted("dns_query", settings | table.duration("timeout"))]


def _redfish(table: PluginTable) -> list[Converted]:
    if table.take("computer_system_id"):
        table.note("`computer_system_id` is not needed: every system and chassis is read")
    settings = {"targets": [table.renamed(endpoint="address")]}
    settings |= table.renamed("username", "password")
    timeout = table.duration("timeout", "request_timeout")
    return [Converted("redfish", settings | timeout | table.client_tls())]


def _http(table: PluginTable) -> list[Converted]:
    if table.keys.get("data_format") == "prometheus":
        table.take("data_format")
        table.agrees(method="GET")
        return _prometheus(table)
    try:
        method = json.loads(table.take("body", ""))["method"]
    except (ValueError, TypeError, KeyError, RecursionError):
        method = None
    if method not in ("bdev_get_iostat", "bdev_get_bdevs"):
        raise Unsupported("only SPDK's bdev calls and Prometheus pages have a racktel source")
    if table.take("name_override") != "dpu":
        table.note("SPDK's metrics are named dpu_*")
    table.agrees(headers={"Content-Type": "application/json"}, method="POST", tag_keys=["name"])
    for how_to_parse in "data_format", "json_strict", "json_query":
        table.take(how_to_parse)
    shared = table.renamed("username", "password") | table.duration("timeout") | table.client_tls()
    return [Converted("spdk", {"endpoint": url, **shared}) for url in table.texts("urls")]


def _prometheus(table: PluginTable) -> list[Converted]:
    if table.take("metric_version", 1) != 2:
        table.note("metrics keep the exporter's own names")
    settings = table.renamed(targets="urls", headers="http_headers")
    settings |= table.duration("response_timeout", "timeout") | table.duration("timeout")
    return [Converted("prometheus", settings | table.client_tls())]


def _influxdb_listener(table: PluginTable) -> list[Converted]:
    if any(table.keys.get(key) for key in ("basic_username", "token", "token_shared_secret")):
        raise Unsupported(
            "it checks logins; add an `influxdb` receiver whose `auth` names a `basicauth` or"
            " `bearertokenauth` extension"
        )
    table.take("parser_type")
    port = 8086 if "v2" in table.name else 8186
    settings = {"endpoint": table.take("service_address", f":{port}")}
    if size := table.take("max_body_size"):
        settings["max_request_body_size"] = size
    return [Converted("influxdb", settings | table.duration("read_timeout") | table.server_tls())]


def _syslog(table: PluginTable) -> list[Converted]:
    scheme, _, address = str(table.take("server", "tcp://127.0.0.1:6514")).partition("://")
    transport = scheme.rstrip("46")
    if transport not in ("udp", "tcp"):
        raise Unsupported("only `udp://` and `tcp://` are listened on")
    for recognised in "framing", "syslog_standard":
        table.take(recognised)
    table.note("messages become logs, not metrics")
    listener = {"listen_address": address, **table.server_tls()}
    trailer = table.renamed(non_transparent_framing_trailer="trailer")
    return [Converted("syslog", {transport: listener, **trailer})]


def _opentelemetry(table: PluginTable) -> list[Converted]:
    grpc = {"endpoint": table.take("service_address", "0.0.0.0:4317"), **table.server_tls()}
    return [Converted("otlp", {"protocols": {"grpc": grpc}})]


def _plain(kind: str, *keys: str) -> Callable[[PluginTable], list[Converted]]:
    """An input whose receiver has the same name and keys."""
    return lambda table: [Converted(kind, table.renamed(*keys))]


def _data_format(table: PluginTable) -> dict[str, Any]:
    if table.keys.get("data_format", "influx") not in ("influx", "value", "json"):
        raise Unsupported("only the data formats `influx`, `value` and `json` are read")
    if table.keys.get("json_time_key"):
        table.note("`json_time_key` is not carried over: values get the time of their reading")
    table.agrees(json_strict=True, character_encoding="utf-8", influx_parser_type="internal")
    naming = "name_override", "name_prefix", "name_suffix", "tags"
    parsing = "data_format", "data_type", "value_field_name", "tag_keys", "json_name_key"
    return table.renamed(*naming, *parsing, "json_query")


def _file(table: PluginTable) -> list[Converted]:
    settings = table.renamed("files", "file_tag", "file_path_tag")
    return [Converted("file", settings | _data_format(table))]


def _socket_listener(table: PluginTable) -> list[Converted]:
    table.agrees(content_encoding="identity", splitting_strategy="newline", max_connections=0)
    if table.keys.get("allowed_sources"):
        raise Unsupported("it checks its senders' addresses, which racktel does not")
    if table.keys.get("content_encoding") or table.keys.get("splitting_strategy"):
        raise Unsupported("only plain lines are read")
    settings = table.renamed(
        "service_address", "socket_mode", "max_connections", "read_buffer_size"
    )
    settings |= table.duration("read_timeout") | table.server_tls() | _data_format(table)
    if gives_logs(converted := Converted("socket_listener", settings)):
        table.note("strings become logs, not metrics")
    return [converted]


def gives_logs(receiver: Converted) -> bool:
    """Telegraf's redfish input reads no event logs, so the conversion starts none."""
    kind, settings = receiver
    is_text = settings.get("data_format") == "value" and settings.get("data_type") in (
        "str",
        "string",
    )
    return kind == "syslog" or (kind == "socket_listener" and is_text)


def _docker(table: PluginTable) -> list[Converted]:
    table.agrees(gather_services=False)
    chosen = ("container_name", "container_state", "docker_label")
    lists = (f"{what}_{how}" for what in chosen for how in ("include", "exclude"))
    settings = table.renamed("endpoint", "source_tag", "tag_env", *lists)
    settings |= table.renamed("perdevice_include", "total_include")
    # Older releases had these keys instead.
    if names := table.texts("container_names"):
        settings["container_name_include"] = names + settings.get("container_name_include", [])
    if table.take("perdevice"):
        settings["perdevice_include"] = ["cpu", "network", "blkio"]
    if table.take("total") is False:
        settings["total_include"] = [
            k for k in settings.get("total_include", ["cpu"]) if k == "cpu"
        ]
    table.take("timeout")  # it was for one call; the whole poll has its interval
    return [Converted("docker", settings | table.client_tls())]


def _internal(table: PluginTable) -> list[Converted]:
    table.agrees(collect_memstats=True, collect_gostats=False)
    table.note("it counts points, not lines; of Go's memory figures only `sys_bytes` is there")
    return [Converted("internal", {})]


INPUTS: dict[str, Callable[[PluginTable], list[Converted]]] = {
    "cpu": _cpu,
    "disk": _disk,
    "diskio": _diskio,
    "dns_query": _dns_query,
    "docker": _docker,
    "ethtool": _ethtool,
    "file": _file,
    "http": _http,
    "infiniband": _plain("infiniband", "gather_rdma"),
    "influxdb_listener": _influxdb_listener,
    "influxdb_v2_listener": _influxdb_listener,
    "internal": _internal,
    "kernel": _kernel,
    "mem": lambda table: _host("mem"),
    "net": _net,
    "netstat": lambda table: _host("netstat"),
    "nginx": _nginx,
    "nstat": _plain("nstat", "dump_zeros", "proc_net_netstat", "proc_net_snmp", "proc_net_snmp6"),
    "opentelemetry": _opentelemetry,
    "processes": _plain("processes"),
    "prometheus": _prometheus,
    "redfish": _redfish,
    "socket_listener": _socket_listener,
    "swap": _plain("swap"),
    "syslog": _syslog,
    "system": _system,
    "temp": _plain("temp", "metric_format", "add_device_tag", "thermal_zones"),
}
