"""Writes the dashboards: `python deploy/grafana/generate.py [FOLDER]`."""

import json
import sys
from pathlib import Path

from grafana_foundation_sdk.builders import common, dashboard, prometheus, stat, timeseries
from grafana_foundation_sdk.cog.encoder import JSONEncoder
from grafana_foundation_sdk.models import common as styles
from grafana_foundation_sdk.models import dashboard as models

SOURCE = models.DataSourceRef(type_val="prometheus", uid="${datasource}")
HOST = 'host=~"$host"'
JOB = f'{HOST}, jobid=~"$job"'
COLLECTOR = 'instance=~"$collector"'
Panel = timeseries.Panel | stat.Panel


def rate(metric: str, matchers: str = HOST) -> str:
    return f"rate({metric}{{{matchers}}}[$__rate_interval])"


def total(by: str, metric: str, matchers: str = HOST) -> str:
    return f"sum by ({by}) ({rate(metric, matchers)})"


def graph(title: str, unit: str, queries: dict[str, str]) -> Panel:
    """`queries` maps each legend to its expression."""
    legend = common.VizLegendOptions().show_legend(True)
    legend.display_mode(styles.LegendDisplayMode.LIST).placement(styles.LegendPlacement.BOTTOM)
    panel = timeseries.Panel().title(title).datasource(SOURCE).unit(unit).span(12).height(8)
    panel.min(0).fill_opacity(10).legend(legend)
    panel.tooltip(common.VizTooltipOptions().mode(styles.TooltipDisplayMode.MULTI))
    for letter, (text, expression) in zip("ABCDEF", queries.items(), strict=False):
        query = prometheus.Dataquery().expr(expression).legend_format(text).ref_id(letter)
        panel.with_target(query.range())
    return panel


def number(title: str, unit: str, expression: str, bad: bool = False) -> Panel:
    """One value. A `bad` one is red from 1 up."""
    steps = [models.Threshold(value=None, color="green")]
    steps += [models.Threshold(value=1, color="red")] if bad else []
    colours = dashboard.ThresholdsConfig().mode(models.ThresholdsMode.ABSOLUTE).steps(steps)
    query = prometheus.Dataquery().expr(expression).legend_format(title).ref_id("A").instant()
    panel = stat.Panel().title(title).datasource(SOURCE).unit(unit).span(6).height(4)
    panel.reduce_options(common.ReduceDataOptions().calcs(["lastNotNull"]))
    return panel.thresholds(colours).with_target(query)


def choice(name: str, metric: str, label: str, many: bool = True) -> dashboard.QueryVariable:
    variable = dashboard.QueryVariable(name).id(name).label(name.title()).datasource(SOURCE)
    variable.query(f"label_values({metric}, {label})").sort(models.VariableSort.ALPHABETICAL_ASC)
    variable.refresh(models.VariableRefresh.ON_TIME_RANGE_CHANGED)
    if many:
        variable.multi(True).include_all(True).all_value(".*")
        variable.current(models.VariableOption(text="All", value="$__all"))
    return variable


def board(title: str, variables: list[dashboard.QueryVariable], panels: list[Panel]):
    built = dashboard.Dashboard(title).tags(["racktel"]).refresh("10s").time("now-30m", "now")
    built.tooltip(models.DashboardCursorSync.CROSSHAIR)
    others = dashboard.DashboardLink("Dashboards").type(models.DashboardLinkType.DASHBOARDS)
    built.link(others.tags(["racktel"]).keep_time(True))
    source = dashboard.DatasourceVariable("datasource").id("datasource").label("Data")
    built.with_variable(source.type("prometheus"))
    for variable in variables:
        built.with_variable(variable)
    for index, panel in enumerate(panels, 1):
        built.with_panel(panel.id(index))
    return built


def fleet():
    def top(expression: str) -> dict[str, str]:
        return {"{{host}}": f"topk(10, {expression})"}

    busy = f'100 - avg by (host) (cpu_usage_idle{{{HOST}, cpu="cpu-total"}})'
    failing = f"sum(1 - racktel_source_up{{{HOST}}})"
    jobs = f"count(count by (jobid) (client_started_at{{{HOST}}}))"
    return board(
        "Fleet",
        [choice("host", "mem_total", "host")],
        [
            number("Hosts reporting", "none", f"count(count by (host) (mem_total{{{HOST}}}))"),
            number("Sources failing", "none", failing, bad=True),
            number("Unhealthy parts", "none", f"sum(redfish_health{{{HOST}}} > bool 0)", bad=True),
            number("Jobs using DAOS", "none", jobs),
            graph("Busiest CPUs", "percent", top(busy)),
            graph("Fullest memory", "percent", top(f"max by (host) (mem_used_percent{{{HOST}}})")),
            graph("Most received", "Bps", top(total("host", "net_bytes_recv_total"))),
            graph("Most sent", "Bps", top(total("host", "net_bytes_sent_total"))),
            graph("Fullest disks", "percent", top(f"max by (host) (disk_used_percent{{{HOST}}})")),
            graph(
                "Hottest sensors",
                "celsius",
                top(f"max by (host) (redfish_thermal_temperatures_reading_celsius{{{HOST}}})"),
            ),
        ],
    )


def node():
    def each(prefix: str, names: str, matchers: str = HOST) -> dict[str, str]:
        return {name: f"max({prefix}{name}{{{matchers}}})" for name in names.split()}

    def both(by: str, names: dict[str, str]) -> dict[str, str]:
        return {f"{{{{{by}}}}} {text}": total(by, metric) for text, metric in names.items()}

    whole = f'{HOST}, cpu="cpu-total"'
    network = {"in": "net_bytes_recv_total", "out": "net_bytes_sent_total"}
    faults = {"errors": "net_err_in_total", "drops": "net_drop_in_total"}
    disks = {"read": "diskio_read_bytes_total", "written": "diskio_write_bytes_total"}
    return board(
        "Node",
        [choice("host", "mem_total", "host", many=False)],
        [
            number("Uptime", "s", f"time() - max(kernel_boot_time_total{{{HOST}}})"),
            number("CPUs", "none", f"max(system_n_cpus{{{HOST}}})"),
            number("Memory", "bytes", f"max(mem_total{{{HOST}}})"),
            number("Sources failing", "none", f"sum(1 - racktel_source_up{{{HOST}}})", bad=True),
            graph("CPU", "percent", each("cpu_usage_", "user system iowait softirq steal", whole)),
            graph("Load", "short", each("system_", "load1 load5 load15")),
            graph("Memory", "bytes", each("mem_", "used cached buffered free")),
            graph("Disk space used", "percent", {"{{path}}": f"disk_used_percent{{{HOST}}}"}),
            graph("Network", "Bps", both("interface", network)),
            graph("Packets lost on receipt", "pps", both("interface", faults)),
            graph("Disk traffic", "Bps", both("name", disks)),
            graph("TCP sockets", "short", each("netstat_tcp_", "established listen time_wait")),
        ],
    )


def mean_latency(metric: str, by: str, matchers: str) -> str:
    return f"{total(by, f'{metric}_sum', matchers)} / {total(by, f'{metric}_samples', matchers)}"


def daos_jobs():
    read, written = "client_pool_xferred_fetch", "client_pool_xferred_update"
    calls = {
        f"{{{{jobid}}}} {call}": total("jobid", f"client_dfs_ops_{call}", JOB)
        for call in ("read", "write", "open", "stat", "create", "unlink")
    }
    sizes = {
        f"{{{{jobid}}}} {call}": (
            f"histogram_quantile(0.5, {total('jobid, le', f'client_dfs_{call}_bytes_bucket', JOB)})"
        )
        for call in ("read", "write")
    }
    latencies = {
        text: {"{{jobid}} {{size}}": f"{mean_latency(metric, 'jobid, size', JOB)} > 0"}
        for text, metric in (
            ("Read", "client_io_latency_fetch"),
            ("Write", "client_io_latency_update"),
        )
    }
    retries = {
        f"{{{{jobid}}}} {what}": total("jobid", f"client_pool_{what}", JOB)
        for what in ("retry", "resent", "restarted")
    }
    by_host = f"topk(10, {total('jobid, host', written, JOB)})"
    return board(
        "DAOS by job",
        [
            choice("job", "client_started_at", "jobid"),
            choice("host", 'client_started_at{jobid=~"$job"}', "host"),
        ],
        [
            number("Jobs", "none", f"count(count by (jobid) (client_started_at{{{JOB}}}))"),
            number("Hosts", "none", f"count(count by (host) (client_started_at{{{JOB}}}))"),
            number("Reading", "Bps", f"sum({rate(read, JOB)})"),
            number("Writing", "Bps", f"sum({rate(written, JOB)})"),
            graph("Read", "Bps", {"{{jobid}}": total("jobid", read, JOB)}),
            graph("Written", "Bps", {"{{jobid}}": total("jobid", written, JOB)}),
            *(graph(f"{text} latency, mean", "µs", query) for text, query in latencies.items()),
            graph("File calls", "ops", calls),
            graph("I/O size, median", "bytes", sizes),
            graph("Hosts that write most", "Bps", {"{{jobid}} {{host}}": by_host}),
            graph("Requests repeated", "ops", retries),
        ],
    )


def daos_servers():
    def calls(metric: str) -> dict[str, str]:
        return {f"rank {{{{rank}}}} {c}": total("rank", metric % c) for c in ("fetch", "update")}

    space = {
        f"{{{{pool}}}} {tier}": (
            f"max by (pool) (engine_pool_vos_space_{tier}_used{{{HOST}}}"
            f" / (engine_pool_vos_space_{tier}_total{{{HOST}}} > 0))"
        )
        for tier in ("scm", "nvme")
    }
    latency = {
        f"{call} {{{{size}}}}": f"{mean_latency(f'engine_io_latency_{call}', 'size', HOST)} > 0"
        for call in ("fetch", "update")
    }
    active = {
        f"rank {{{{rank}}}} {call}": f"sum by (rank) (engine_io_ops_{call}_active{{{HOST}}})"
        for call in ("fetch", "update")
    }
    faults = {
        "rank {{rank}} timed out": total("rank", "engine_net_req_timeout"),
        "rank {{rank}} resent": total("rank", "engine_pool_resent"),
    }
    return board(
        "DAOS servers",
        [choice("host", "engine_started_at", "host")],
        [
            number("Engines", "none", f"count(engine_started_at{{{HOST}}})"),
            number("Pools", "none", "count(count by (pool) (engine_pool_svc_total_ranks))"),
            number("Degraded ranks", "none", "max(engine_pool_svc_degraded_ranks)", bad=True),
            number("Disabled targets", "none", "max(engine_pool_svc_disabled_targets)", bad=True),
            graph("Bandwidth", "Bps", calls("engine_pool_xferred_%s")),
            graph("Requests", "ops", calls("engine_pool_ops_%s")),
            graph("Latency, mean", "µs", latency),
            graph("Requests in flight", "short", active),
            graph("Fullest target of each pool", "percentunit", space),
            graph("Network faults", "ops", faults),
        ],
    )


def spdk():
    def bdevs(**expressions: str) -> dict[str, str]:
        return {f"{{{{host}}}} {{{{name}}}} {text}": one for text, one in expressions.items()}

    def latency(operation: str) -> str:
        only = f'{HOST}, operation="{operation}"'
        seconds = total("host, name", "spdk_bdev_operation_time_seconds_total", only)
        return f"{seconds} / {total('host, name', f'dpu_num_{operation}_ops')} > 0"

    busy = total("host, core", "spdk_reactor_time_seconds_total", f'{HOST}, state="busy"')
    used = f"1 - spdk_lvstore_free_bytes{{{HOST}}} / spdk_lvstore_size_bytes{{{HOST}}}"
    requests = total("host", "spdk_nvmf_completed_requests_total")
    return board(
        "SPDK",
        [choice("host", "dpu_bytes_read", "host")],
        [
            number("Block devices", "none", f"count(dpu_num_blocks{{{HOST}}})"),
            number("Their size", "bytes", f"sum(dpu_num_blocks{{{HOST}}} * dpu_block_size)"),
            number("NVMe-oF I/O queues", "none", f"sum(spdk_nvmf_io_qpairs{{{HOST}}})"),
            number("Degraded RAIDs", "none", f"sum(spdk_raid_degraded{{{HOST}}})", bad=True),
            graph(
                "Bandwidth",
                "Bps",
                bdevs(read=rate("dpu_bytes_read"), write=rate("dpu_bytes_written")),
            ),
            graph(
                "Operations",
                "iops",
                bdevs(read=rate("dpu_num_read_ops"), write=rate("dpu_num_write_ops")),
            ),
            graph("Latency, mean", "s", bdevs(read=latency("read"), write=latency("write"))),
            graph("Reactors busy", "percentunit", {"{{host}} core {{core}}": busy}),
            graph("NVMe-oF requests", "reqps", {"{{host}}": requests}),
            graph("Volume stores used", "percentunit", {"{{host}} {{name}}": used}),
        ],
    )


def bmc():
    def sensors(metric: str) -> dict[str, str]:
        return {"{{address}} {{name}}": f"redfish_{metric}{{{HOST}}}"}

    reading = f"redfish_thermal_temperatures_reading_celsius{{{HOST}}}"
    margin = f"(redfish_thermal_temperatures_upper_threshold_critical > 0) - {reading}"
    return board(
        "BMC",
        [choice("host", "redfish_health", "host")],
        [
            number("BMCs", "none", f"count(count by (address) (redfish_health{{{HOST}}}))"),
            number("Systems on", "none", f"sum(redfish_system_powered{{{HOST}}})"),
            number("Hottest sensor", "celsius", f"max({reading})"),
            number("Unhealthy parts", "none", f"sum(redfish_health{{{HOST}}} > bool 0)", bad=True),
            graph("Temperatures", "celsius", sensors("thermal_temperatures_reading_celsius")),
            graph("Margin to critical", "celsius", {"{{address}} {{name}}": margin}),
            graph("Fans", "rotrpm", sensors("thermal_fans_reading_rpm")),
            graph("Power drawn", "watt", sensors("power_powercontrol_power_consumed_watts")),
            graph("Supplies' input", "watt", sensors("power_powersupplies_power_input_watts")),
            graph("Voltages", "volt", sensors("power_voltages_reading_volts")),
        ],
    )


def pipeline():
    def flow(kind: str, event: str) -> str:
        return total(f"instance, {kind}", f"otelcol_{kind}_{event}_metric_points", COLLECTOR)

    def own(metric: str) -> str:
        return f"otelcol_{metric}{{{COLLECTOR}}}"

    receiver, exporter = "{{instance}} {{receiver}}", "{{instance}} {{exporter}}"
    queued = f"{own('exporter_queue_size')} / {own('exporter_queue_capacity')}"
    failing = f"sum({own('exporter_failing_since_seconds')} > bool 0)"
    not_taken = {
        f"{receiver} refused": flow("receiver", "refused"),
        f"{exporter} given up": flow("exporter", "send_failed"),
        f"{exporter} no room": flow("exporter", "enqueue_failed"),
    }
    polls = f"topk(10, racktel_source_duration_seconds{{{HOST}}})"
    cpu = rate("otelcol_process_cpu_seconds", COLLECTOR)
    return board(
        "Pipeline health",
        [
            choice("collector", "otelcol_process_uptime", "instance"),
            choice("host", "racktel_source_up", "host"),
        ],
        [
            number("Collectors", "none", f"count({own('process_uptime')})"),
            number("Queues failing", "none", failing, bad=True),
            number("Sources failing", "none", f"sum(1 - racktel_source_up{{{HOST}}})", bad=True),
            number("Waiting", "bytes", f"sum({own('exporter_queue_size')})"),
            graph("Points accepted", "cps", {receiver: flow("receiver", "accepted")}),
            graph("Points sent", "cps", {exporter: flow("exporter", "sent")}),
            graph("Points refused or lost", "cps", not_taken),
            graph("Queues used", "percentunit", {exporter + " {{data_type}}": queued}),
            graph("CPU, share of a core", "percentunit", {"{{instance}}": cpu}),
            graph("Memory", "bytes", {"{{instance}}": own("process_memory_rss")}),
            graph("Slowest polls", "s", {"{{host}} {{receiver}} {{target}}": polls}),
            graph(
                "Polls failing", "ops", {"{{host}}": total("host", "racktel_source_errors_total")}
            ),
        ],
    )


def main(folder: Path) -> None:
    for make in fleet, node, daos_jobs, daos_servers, spdk, bmc, pipeline:
        name = make.__name__.replace("_", "-")
        built = json.loads(JSONEncoder().encode(make().uid(f"racktel-{name}").build()))
        # A panel a line keeps the files short and their differences readable.
        panels = ",\n".join(json.dumps(panel, sort_keys=True) for panel in built.pop("panels"))
        text = f'{json.dumps(built, sort_keys=True)[:-1]}, "panels": [\n{panels}\n]}}\n'
        (folder / f"{name}.json").write_text(text)


if __name__ == "__main__":
    main(Path(sys.argv[1]) if sys.argv[1:] else Path(__file__).parent / "dashboards")
