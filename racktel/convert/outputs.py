"""Telegraf's outputs as exporters."""

from collections.abc import Callable
from typing import Any

from racktel.convert.table import Converted, PluginTable, Unsupported


def _file(table: PluginTable) -> list[Converted]:
    table.take("data_format")
    exporters = []
    for path in table.texts("files") or ["stdout"]:
        if path in ("stdout", "stderr"):
            table.note(f"{path} gets a line a point in the `debug` exporter's format")
            printing = {"verbosity": "normal", "use_internal_logger": path == "stderr"}
            exporters.append(Converted("debug", printing))
        else:
            table.note("files are written as OTLP/JSON")
            exporters.append(Converted("file", {"path": path, "append": True}))
    return exporters


def _opentelemetry(table: PluginTable) -> list[Converted]:
    address = str(table.take("service_address", "localhost:4317"))
    settings = {"endpoint": address, **table.renamed("compression", "headers")}
    settings |= table.duration("timeout") | table.client_tls()
    if address.startswith(("http://", "https://")):
        settings["metrics_endpoint"] = settings.pop("endpoint")
        return [Converted("otlp_http", settings)]
    return [Converted("otlp_grpc", settings | {"tls": settings.get("tls", {"insecure": True})})]


def _influx_connection(table: PluginTable) -> dict[str, Any]:
    url, *others = table.texts("urls") or ["http://localhost:8086"]
    if others:
        table.note("only the first of `urls` is written to")
    settings = {"endpoint": url, **table.renamed(headers="http_headers")}
    if table.take("content_encoding") == "identity":
        settings["compression"] = "none"
    return settings | table.duration("timeout") | table.client_tls()


def _influxdb(table: PluginTable) -> list[Converted]:
    table.agrees(skip_database_creation=False)
    v1 = {"enabled": True, "db": table.take("database", "telegraf")}
    v1 |= table.renamed("retention_policy", "username", "password")
    return [Converted("influxdb", _influx_connection(table) | {"v1_compatibility": v1})]


def _influxdb_v2(table: PluginTable) -> list[Converted]:
    place = table.renamed("bucket", "token", org="organization")
    return [Converted("influxdb", _influx_connection(table) | place)]


def _prometheus_client(table: PluginTable) -> list[Converted]:
    if table.keys.get("basic_username") or table.keys.get("ip_range"):
        raise Unsupported(
            "it restricts who may read; add a `prometheus` exporter whose `auth` names a"
            " `basicauth` extension"
        )
    table.agrees(path="/metrics")
    table.take("metric_version")
    table.note("counters gain `_total`, as through the OpenTelemetry Collector")
    settings = {"endpoint": table.take("listen", ":9273")}
    settings |= table.renamed(send_timestamps="export_timestamp")
    settings |= table.duration("expiration_interval", "metric_expiration")
    return [Converted("prometheus", settings | table.server_tls())]


def _http(table: PluginTable) -> list[Converted]:
    if table.take("data_format") != "prometheusremotewrite":
        raise Unsupported("only the format `prometheusremotewrite` has a racktel exporter")
    table.agrees(method="POST")
    of_protocol = ("content-type", "content-encoding", "x-prometheus-remote-write-version")
    headers = {k: v for k, v in table.take("headers", {}).items() if k.lower() not in of_protocol}
    table.note("counters gain `_total`, as through the OpenTelemetry Collector")
    settings = table.renamed(endpoint="url") | table.duration("timeout") | table.client_tls()
    return [Converted("prometheus_remote_write", settings | {"headers": headers})]


OUTPUTS: dict[str, Callable[[PluginTable], list[Converted]]] = {
    "file": _file,
    "http": _http,
    "influxdb": _influxdb,
    "influxdb_v2": _influxdb_v2,
    "opentelemetry": _opentelemetry,
    "prometheus_client": _prometheus_client,
}
