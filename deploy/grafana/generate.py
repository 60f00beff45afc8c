"""Writes the dashboards: `python deploy/grafana/generate.py [FOLDER]`."""

import json
import sys
from pathlib import Path

from grafana_foundation_sdk.builders import common, dashboard, prometheus, stat, timeseries
from grafana_foundation_sdk.cog.encoder import JSONEncoder
from grafana_foundation_sdk.models import common as styles
from grafana_foundation_sdk.models import dashboard as models

SOURCE = models.DataSourceRef(type_val="prometheus", uid="${datasource}")
CLUSTER = 'cluster=~"$cluster"'  # "All" also matches data that names no cluster
HOST = f'{CLUSTER}, host=~"$host"'
JOB = f'{HOST}, jobid=~"$job"'
COLLECTOR = 'instance=~"$collector"'
# Devices whose traffic others count too, for nodes too old to say so themselves.
VIRTUAL_INTERFACES = "lo|(bond|team|br|virbr|docker|veth|cni|cali|vlan).*|.+[.].+"
VIRTUAL_DISKS = "(md|dm-|loop).*|(sd|vd|xvd)[a-z]+[0-9]+|.+[0-9]p[0-9]+"
STACKED_BDEVS = "(Raid|Logical) Volume|(Split|GPT|Error Injection) Disk|delay|passthru|crypto"
Panel = timeseries.Panel | stat.Panel


def rate(metric: str, matchers: str = HOST) -> str:
    return f"rate({metric}{{{matchers}}}[$__rate_interval])"


def total(by: str, metric: str, matchers: str = HOST) -> str:
    return f"sum by ({by}) ({rate(metric, matchers)})"


def level(by: str, metric: str, matchers: str = HOST) -> str:
    """One line for each part, whichever job's label its series has at the time."""
    return f"max by ({by}) ({metric}{{{matchers}}})"


def physical(metric: str) -> str:
    """Each host's rate, without the devices that are stacked on others."""
    label, virtual, stacked = ("name", VIRTUAL_DISKS, "system_disk_stacked")
    if metric.startswith("net_"):
        label, virtual, stacked = ("interface", VIRTUAL_INTERFACES, "system_network_stacked")
    rates = rate(metric, f'{HOST}, {label}!~"{virtual}"')
    return f"sum by (cluster, host) ({rates} unless on (cluster, host, {label}) {stacked})"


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


def hosts_with(metric: str, many: bool = True) -> list[dashboard.QueryVariable]:
    return [
        choice("cluster", metric, "cluster"),
        choice("host", f"{metric}{{{CLUSTER}}}", "host", many),
    ]


def count(by: str, metric: str, matchers: str = HOST) -> str:
    return f"count({level(f'cluster, {by}', metric, matchers)})"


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

    def memory_errors(kind: str) -> dict[str, str]:
        counts = level("cluster, host, controller", f"node_edac_{kind}_errors_total")
        return {"{{host}} controller {{controller}}": f"topk(10, {counts})"}

    busy = f'100 - avg by (cluster, host) (cpu_usage_idle{{{HOST}, cpu="cpu-total"}})'
    failing = f"sum(1 - racktel_source_up{{{HOST}}})"
    jobs = f"count(count by (jobid) (client_started_at{{{HOST}}}))"
    return board(
        "Fleet",
        hosts_with("mem_total"),
        [
            number("Hosts reporting", "none", count("host", "mem_total")),
            number("Sources failing", "none", failing, bad=True),
            number("Unhealthy parts", "none", f"sum(redfish_health{{{HOST}}} > bool 0)", bad=True),
            number("Jobs using DAOS", "none", jobs),
            graph("Busiest CPUs", "percent", top(busy)),
            graph(
                "Fullest memory",
                "percent",
                top(f"max by (cluster, host) (mem_used_percent{{{HOST}}})"),
            ),
            graph("Most received", "Bps", top(physical("net_bytes_recv_total"))),
            graph("Most sent", "Bps", top(physical("net_bytes_sent_total"))),
            graph("Most read from disks", "Bps", top(physical("diskio_read_bytes_total"))),
            graph("Most written to disks", "Bps", top(physical("diskio_write_bytes_total"))),
            graph(
                "Fullest disks",
                "percent",
                top(f"max by (cluster, host) (disk_used_percent{{{HOST}}})"),
            ),
            graph(
                "Hottest sensors",
                "celsius",
                top(level("cluster, host", "redfish_thermal_temperatures_reading_celsius")),
            ),
            graph("Corrected memory errors since the boot", "short", memory_errors("correctable")),
            graph(
                "Uncorrected memory errors since the boot", "short", memory_errors("uncorrectable")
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
        hosts_with("mem_total", many=False),
        [
            number("Uptime", "s", f"time() - max(kernel_boot_time_total{{{HOST}}})"),
            number("CPUs", "none", f"max(system_n_cpus{{{HOST}}})"),
            number("Memory", "bytes", f"max(mem_total{{{HOST}}})"),
            number("Sources failing", "none", f"sum(1 - racktel_source_up{{{HOST}}})", bad=True),
            graph("CPU", "percent", each("cpu_usage_", "user system iowait softirq steal", whole)),
            graph("Load", "short", each("system_", "load1 load5 load15")),
            graph("Memory", "bytes", each("mem_", "used cached buffered free")),
            graph("Disk space used", "percent", {"{{path}}": level("path", "disk_used_percent")}),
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
            choice("cluster", "client_started_at", "cluster"),
            choice("job", f"client_started_at{{{CLUSTER}}}", "jobid"),
            choice("host", f'client_started_at{{{CLUSTER}, jobid=~"$job"}}', "host"),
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

    def pools(name: str) -> str:
        """Of all hosts: only the one that leads a pool reports these."""
        return level("pool", f"engine_pool_svc_{name}", CLUSTER)

    ranks = {"{{pool}} all": pools("total_ranks"), "{{pool}} degraded": pools("degraded_ranks")}
    out = {f"{{{{pool}}}} {state}": pools(f"{state}_targets") for state in ("disabled", "draining")}
    deaths = {"seen by rank {{rank}}": level("rank", "engine_events_dead_ranks")}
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
        hosts_with("engine_started_at"),
        [
            number("Engines", "none", f"count(engine_started_at{{{HOST}}})"),
            number("Pools", "none", count("pool", "engine_pool_svc_total_ranks", CLUSTER)),
            number("Degraded ranks", "none", f"max({pools('degraded_ranks')})", bad=True),
            number("Disabled targets", "none", f"max({pools('disabled_targets')})", bad=True),
            graph("Bandwidth", "Bps", calls("engine_pool_xferred_%s")),
            graph("Requests", "ops", calls("engine_pool_ops_%s")),
            graph("Latency, mean", "µs", latency),
            graph("Requests in flight", "short", active),
            graph("Fullest target of each pool", "percentunit", space),
            graph("Network faults", "ops", faults),
            graph("Ranks of each pool", "short", ranks),
            graph("Ranks declared dead", "short", deaths),
            graph("Targets out of service", "short", out),
            graph(
                "Rebuild requests", "ops", {"{{pool}}": total("pool", "engine_pool_ops_migrate")}
            ),
        ],
    )


def spdk():
    def bdevs(**expressions: str) -> dict[str, str]:
        return {f"{{{{host}}}} {{{{name}}}} {text}": one for text, one in expressions.items()}

    def drives(name: str) -> dict[str, str]:
        return {"{{host}} {{controller}}": level("host, controller", f"spdk_nvme_{name}")}

    def latency(operation: str) -> str:
        only = f'{HOST}, operation="{operation}"'
        seconds = total("host, name", "spdk_bdev_operation_time_seconds_total", only)
        return f"{seconds} / {total('host, name', f'dpu_num_{operation}_ops')} > 0"

    busy = total("host, core", "spdk_reactor_time_seconds_total", f'{HOST}, state="busy"')
    free, size = (level("host, name", f"spdk_lvstore_{one}_bytes") for one in ("free", "size"))
    used = f"1 - {free} / {size}"
    stacked = f'spdk_bdev_info{{product=~"{STACKED_BDEVS}"}}'
    sizes = (
        f"dpu_num_blocks{{{HOST}}} * dpu_block_size unless on (cluster, instance, name) {stacked}"
    )
    present, wanted, rebuilt = (
        level("host, name", f"spdk_raid_{one}")
        for one in ("members_present", "members", "rebuilt_ratio")
    )
    whole = f"{rebuilt} or {present} / {wanted}"
    requests = total("host", "spdk_nvmf_completed_requests_total")
    return board(
        "SPDK",
        hosts_with("dpu_bytes_read"),
        [
            number("Block devices", "none", f"count(dpu_num_blocks{{{HOST}}})"),
            number("Size of the lowest layer", "bytes", f"sum({sizes})"),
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
            graph(
                "RAIDs: members present, or share rebuilt",
                "percentunit",
                {"{{host}} {{name}}": whole},
            ),
            graph("Given to logical volumes", "bytes", {"{{host}} {{name}}": f"{size} - {free}"}),
            graph("NVMe temperature", "celsius", drives("temperature_celsius")),
            graph("NVMe life used", "percentunit", drives("wear_ratio")),
            graph("NVMe spare left", "percentunit", drives("spare_ratio")),
            graph("NVMe media errors", "short", drives("media_errors_total")),
        ],
    )


def bmc():
    def sensors(metric: str) -> dict[str, str]:
        return {
            "{{address}} {{name}}": level("address, chassis, member_id, name", f"redfish_{metric}")
        }

    reading = f"redfish_thermal_temperatures_reading_celsius{{{HOST}}}"
    margin = f"(redfish_thermal_temperatures_upper_threshold_critical > 0) - {reading}"
    return board(
        "BMC",
        hosts_with("redfish_health"),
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


def fabric():
    port, name = "host, device, port", "{{host}} {{device}}/{{port}}"

    def worst(metric: str) -> str:
        return f"topk(10, {total(port, f'node_infiniband_{metric}_total')})"

    state = level(f"cluster, {port}", "node_infiniband_state_id")
    busiest = f"topk(10, {total(f'{port}, direction', 'infiniband_io_bytes_total')})"
    errors = {
        f"{name} symbols": worst("symbol_error"),
        f"{name} packets": worst("port_errors_received"),
    }
    return board(
        "Fabric",
        hosts_with("node_infiniband_state_id"),
        [
            number("Ports active", "none", f"sum({state} == bool 4)"),
            number("Ports not active", "none", f"sum({state} < bool 4)"),
            number(
                "Sent",
                "Bps",
                total("", "infiniband_io_bytes_total", f'{HOST}, direction="transmit"'),
            ),
            number("LNet errors", "ops", total("", "lnet_errors_total"), bad=True),
            graph("Busiest ports", "Bps", {name + " {{direction}}": busiest}),
            graph("Ticks waiting for credit", "cps", {name: worst("port_transmit_wait")}),
            graph("Errors", "cps", errors),
            graph("Links going down", "cps", {name: worst("link_downed")}),
            graph(
                "LNet traffic", "Bps", {"{{direction}}": total("direction", "lnet_io_bytes_total")}
            ),
            graph(
                "LNet errors",
                "ops",
                {"{{host}}": f"topk(10, {total('host', 'lnet_errors_total')})"},
            ),
        ],
    )


def file_systems():
    def lustre(by: str, metric: str) -> dict[str, str]:
        return {
            f"{{{{filesystem}}}} {{{{{by}}}}}": total(f"filesystem, {by}", f"lustre_{metric}_total")
        }

    def nfs(metric: str) -> str:
        return total("export", f"node_mountstats_nfs_{metric}_total")

    def busiest_jobs(metric: str, component: str) -> dict[str, str]:
        """Servers are read once a minute, too seldom for Grafana's own interval."""
        rates = f'rate(lustre_job_{metric}_total{{{HOST}, component="{component}"}}[5m])'
        return {"{{filesystem}} {{jobid}}": f"topk(10, sum by (filesystem, jobid) ({rates}))"}

    waits, requests = (
        total("filesystem, service", f"lustre_rpc_{one}_total")
        for one in ("wait_time_seconds", "requests")
    )
    traffic = {f"{{{{export}}}} {way}": nfs(f"total_{way}_bytes") for way in ("read", "write")}
    latency = f"{nfs('operations_request_time_seconds')} / {nfs('operations_requests')} > 0"
    return board(
        "Lustre and NFS",
        hosts_with("racktel_source_up"),
        [
            graph("Lustre traffic", "Bps", lustre("direction", "client_io_bytes")),
            graph("Lustre calls", "ops", lustre("operation", "client_operations")),
            graph(
                "Lustre latency, mean",
                "s",
                {"{{filesystem}} {{service}}": f"{waits} / {requests} > 0"},
            ),
            graph(
                "Hosts that call Lustre most",
                "ops",
                {"{{host}}": f"topk(10, {total('host', 'lustre_client_operations_total')})"},
            ),
            graph("Jobs that read most from the servers", "Bps", busiest_jobs("read_bytes", "ost")),
            graph("Jobs that write most to the servers", "Bps", busiest_jobs("write_bytes", "ost")),
            graph("Jobs with most metadata requests", "ops", busiest_jobs("stats", "mdt")),
            graph("Jobs with most write requests", "ops", busiest_jobs("write_samples", "ost")),
            graph("NFS traffic", "Bps", traffic),
            graph("NFS calls", "ops", {"{{export}}": nfs("operations_requests")}),
            graph("NFS latency, mean", "s", {"{{export}}": latency}),
            graph("NFS timeouts", "ops", {"{{export}}": nfs("operations_major_timeouts")}),
        ],
    )


def gpus():
    def each(metric: str, matchers: str = HOST) -> str:
        return level("cluster, host, gpu", f"gpu_{metric}", matchers)

    def top(expression: str, text: str = "") -> dict[str, str]:
        return {f"{{{{host}}}} GPU {{{{gpu}}}} {text}".strip(): f"topk(16, {expression})"}

    def nvidia(name: str) -> str:
        return level("cluster, host, gpu", f"DCGM_FI_DEV_{name}")

    def rise(name: str) -> str:
        return total("cluster, host, gpu", f"DCGM_FI_DEV_{name}")

    def replaced(rows: str, pages: str) -> str:
        """GPUs before Ampere retire pages instead."""
        return f"{nvidia(f'{rows}_REMAPPED_ROWS')} or {nvidia(f'RETIRED_{pages}')}"

    def errors(kind: str) -> dict[str, str]:
        return top(each("ecc_errors_total", f'{HOST}, type="{kind}"'))

    waiting = f"{nvidia('ROW_REMAP_PENDING')} or {nvidia('RETIRED_PENDING')}"
    return board(
        "GPUs",
        hosts_with("gpu_info"),
        [
            number("GPUs", "none", f"count({each('info')} or {each('up')})"),
            number("Lost", "none", f"sum(1 - {each('up')})", bad=True),
            number("Mean use", "percentunit", f"avg({each('utilization_ratio')})"),
            number("Power", "watt", f"sum({each('power_watts')})"),
            graph("Use", "percentunit", top(each("utilization_ratio"))),
            graph(
                "Memory used",
                "percentunit",
                top(f"{each('memory_usage_bytes')} / {each('memory_limit_bytes')}"),
            ),
            graph("Power", "watt", top(each("power_watts"))),
            graph("Temperature", "celsius", top(each("temperature_celsius"))),
            graph("Clock", "hertz", top(each("clock_hertz", f'{HOST}, domain="sm"'))),
            graph(
                "Time throttled (NVIDIA)",
                "percentunit",
                top(f"{rise('THERMAL_VIOLATION')} / 1e9", "by heat")
                | top(f"{rise('POWER_VIOLATION')} / 1e9", "by its power limit"),
            ),
            graph("Uncorrected memory errors", "short", errors("uncorrected")),
            graph("Corrected memory errors", "short", errors("corrected")),
            graph(
                "Rows or pages of memory replaced (NVIDIA)",
                "short",
                top(replaced("UNCORRECTABLE", "DBE"), "for uncorrected errors")
                | top(replaced("CORRECTABLE", "SBE"), "for corrected errors"),
            ),
            graph(
                "Bad memory still in use (NVIDIA)",
                "bool",
                top(waiting, "needs a reset") | top(nvidia("ROW_REMAP_FAILURE"), "not replaced"),
            ),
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
            *hosts_with("racktel_source_up"),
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
    for make in (
        fleet,
        node,
        daos_jobs,
        daos_servers,
        spdk,
        bmc,
        fabric,
        file_systems,
        gpus,
        pipeline,
    ):
        name = make.__name__.replace("_", "-")
        built = json.loads(JSONEncoder().encode(make().uid(f"racktel-{name}").build()))
        # A panel a line keeps the files short and their differences readable.
        panels = ",\n".join(json.dumps(panel, sort_keys=True) for panel in built.pop("panels"))
        text = f'{json.dumps(built, sort_keys=True)[:-1]}, "panels": [\n{panels}\n]}}\n'
        (folder / f"{name}.json").write_text(text)


if __name__ == "__main__":
    main(Path(sys.argv[1]) if sys.argv[1:] else Path(__file__).parent / "dashboards")
