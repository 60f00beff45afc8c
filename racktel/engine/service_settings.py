"""The keys under `service`, other than its pipelines and extensions."""

from collections.abc import Iterator
from typing import Literal

from racktel.config.settings import Duration, Settings, setting, unhonoured
from racktel.net.address import join_address, split_address


class LogSettings(Settings):
    level: Literal["debug", "info", "warn", "warning", "error"] = setting(
        "The least severe message to log.", default="info"
    )
    encoding: Literal["console", "json"] = setting("Text, or JSON lines.", default="console")


class ConstantLabels(Settings):
    included: list[str] = setting("Must be empty: they are on `target_info` alone.", default=[])
    excluded: list[str] = setting("Has no effect, as none is included.", default=[])

    def check(self) -> None:
        if self.included:
            raise ValueError("`included` must be empty: join on `target_info` for those labels")


class PrometheusReader(Settings):
    host: str = setting("Address to listen on.", default="localhost")
    port: int = setting("Its port.", default=8888)
    without_units: bool = unhonoured("names get no unit added", default=True, unless=[True])
    without_type_suffix: bool = setting("Off adds `_total` to counters.", default=True)
    without_scope_info: bool = unhonoured(
        "there are no `otel_scope_*` labels", default=True, unless=[True]
    )
    with_resource_constant_labels: ConstantLabels = setting(
        "Resource attributes to repeat on each series.", default=ConstantLabels()
    )

    def check(self) -> None:
        split_address(self.endpoint())

    def endpoint(self) -> str:
        return join_address(self.host.strip("[]"), self.port)


class ReaderExporter(Settings):
    prometheus: PrometheusReader = setting("Serves `/metrics`.")


class PullReader(Settings):
    exporter: ReaderExporter = setting("How they are served.")


class OwnMetricsReader(Settings):
    pull: PullReader = setting("To push them, scrape this with the `prometheus` receiver.")


class OwnMetricsSettings(Settings):
    level: Literal["none", "basic", "normal", "detailed"] = setting(
        "`none` switches `readers` off; the others are alike.", default="normal"
    )
    readers: list[OwnMetricsReader] = setting(
        "Ports of their own; `health_check` serves them too.", default=[]
    )
    address: str = setting("The older form of one reader, as host:port.", default="")

    def check(self) -> None:
        self.listeners()

    def unhonoured_keys(self) -> Iterator[tuple[str, str]]:
        if self.level in ("basic", "detailed"):
            yield "level", "every level but `none` gives the same metrics"

    def listeners(self) -> list[PrometheusReader]:
        found = [reader.pull.exporter.prometheus for reader in self.readers]
        if self.address:
            host, port = split_address(self.address)
            found.append(PrometheusReader(host=host, port=port))
        return [] if self.level == "none" else found


class TelemetrySettings(Settings):
    logs: LogSettings = setting("The collector's own log.", default=LogSettings())
    metrics: OwnMetricsSettings = setting("Its `otelcol_*` metrics.", default=OwnMetricsSettings())
    resource: dict[str, str] = setting("Labels for their `target_info`.", default={})


class ServiceSettings(Settings):
    shutdown_timeout: Duration = setting(
        "How long queues may drain after SIGTERM.", default=Duration(10)
    )
    max_clock_ahead: Duration = setting(
        "Pushed metrics that are dated further ahead are refused; 0 switches off the judging of "
        "senders' times.",
        default=Duration(600),
    )
    telemetry: TelemetrySettings = setting(
        "What the collector says about itself.", default=TelemetrySettings()
    )
