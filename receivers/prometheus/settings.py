"""The `prometheus` source's settings: a plain list of URLs, or Prometheus's own form."""

import re
from typing import Literal, NamedTuple
from urllib.parse import urlencode

from racktel.api import ByteSize, ClientTls, Duration, Secret, Settings, SourceSettings, setting
from racktel.config.settings import parse_duration
from racktel.model.hostlist import expand_hosts
from racktel.net.address import parse_url, without_login
from racktel.net.http_client import basic_login, header_values

from .relabel import RelabelRule, relabelled

MAX_TARGETS = 20_000


class StaticConfig(Settings):
    targets: list[str] = setting("Each as host:port; ranges such as oss[01-16]:9191 work.")
    labels: dict[str, str] = setting("Added to each of their series.", default={})


class FileSdConfig(Settings):
    files: list[str] = setting("Patterns of .json, .yaml or .yml files. Changes are followed.")
    refresh_interval: Duration = setting("Read them this often anyway.", default=Duration(300))

    def check(self) -> None:
        for name in self.files:
            if not name.lower().endswith((".json", ".yaml", ".yml")):
                raise ValueError(f"`{name}` must end in .json, .yaml or .yml")


class ScrapeLogin(Settings):
    username: str = setting("The login.", default="")
    password: Secret = setting("Its password.", default=Secret())


class Authorization(Settings):
    type: str = setting("The scheme of the header.", default="Bearer")
    credentials: Secret = setting("The token.", default=Secret())


class TlsConfig(Settings):
    ca_file: str = setting("Trust these authorities instead of the system's.", default="")
    cert_file: str = setting("Our certificate, for mutual TLS.", default="")
    key_file: str = setting("Its private key.", default="")
    server_name: str = setting("The name to expect in the certificate.", default="")
    insecure_skip_verify: bool = setting("Accept any certificate.", default=False)

    def as_client(self) -> ClientTls:
        return ClientTls(
            ca_file=self.ca_file,
            cert_file=self.cert_file,
            key_file=self.key_file,
            server_name_override=self.server_name,
            insecure_skip_verify=self.insecure_skip_verify,
        )


class Timing(Settings):
    scrape_interval: Duration = setting("0 means `collection_interval`.", default=Duration(0))
    scrape_timeout: Duration = setting("0 means `timeout`.", default=Duration(0))


class ScrapeConfig(Timing):
    job_name: str = setting("The `job` label.")
    static_configs: list[StaticConfig] = setting("The targets.", default=[])
    file_sd_configs: list[FileSdConfig] = setting("Or files that list them.", default=[])
    relabel_configs: list[RelabelRule] = setting("For each target's labels.", default=[])
    metric_relabel_configs: list[RelabelRule] = setting("For each series'.", default=[])
    scheme: Literal["http", "https"] = setting("How to reach them.", default="http")
    metrics_path: str = setting("The page.", default="/metrics")
    params: dict[str, list[str]] = setting("Its query.", default={})
    honor_labels: bool = setting(
        "A page's own labels win over the target's; else they become `exported_*`.", default=False
    )
    honor_timestamps: bool = setting("Keep the times that a page gives.", default=True)
    basic_auth: ScrapeLogin = setting("A login.", default=ScrapeLogin())
    authorization: Authorization = setting("Or a token.", default=Authorization())
    tls_config: TlsConfig = setting("For https.", default=TlsConfig())
    sample_limit: int = setting("Instead of the shared one.", default=0)

    def check(self) -> None:
        self.headers()

    def headers(self) -> dict[str, str]:
        login, token = self.basic_auth, self.authorization
        if login.username:
            return {"Authorization": basic_login(login.username, login.password)}
        header = f"{token.type} {token.credentials.reveal()}" if token.credentials else ""
        return header_values({"Authorization": Secret(header)})


class ScrapedPage(NamedTuple):
    """One target, with the shared settings filled in."""

    url: str
    job: str
    interval: float
    timeout: float
    tls: ClientTls
    headers: dict[str, str]
    labels: dict[str, str]
    honor_labels: bool
    honor_timestamps: bool
    sample_limit: int
    metric_rules: tuple[RelabelRule, ...] = ()
    address: str = ""  # as it was written

    @property
    def identity(self) -> tuple[str, ...]:
        return self.job, self.url, self.labels.get("job", ""), self.labels.get("instance", "")


class ScrapeSettings(SourceSettings):
    targets: list[str] = setting(
        "URLs, which may hold ranges; without a path it is /metrics.", default=[]
    )
    tls: ClientTls = setting("For `targets`.", default=ClientTls())
    headers: dict[str, Secret] = setting("Sent to `targets`.", default={})
    config: dict[str, list[ScrapeConfig] | Timing] = setting(
        "As in the Collector: `scrape_configs` and `global`.", default={}
    )
    sample_limit: int = setting("A page with more samples is refused.", default=500_000)
    max_body_size: ByteSize = setting("So is a larger one.", default=ByteSize(64 * 2**20))

    def check(self) -> None:
        super().check()
        for key, value in self.config.items():
            if not isinstance(value, {"global": Timing, "scrape_configs": list}.get(key, type)):
                raise ValueError(
                    f"`config` takes `global` and a list `scrape_configs`, not `{key}`"
                )
        if not self.targets and not any(j.static_configs or j.file_sd_configs for j in self.jobs()):
            raise ValueError("name what to scrape with `targets` or `config.scrape_configs`")
        if min(self.intervals()) < 0.01:
            raise ValueError("`scrape_interval` must be at least 10ms")

    def jobs(self) -> list[ScrapeConfig]:
        jobs = self.config.get("scrape_configs")
        return jobs if isinstance(jobs, list) else []

    def intervals(self) -> list[float]:
        of_jobs = [job.scrape_interval or self._plain().interval for job in self.jobs()]
        return of_jobs + [page.interval for page in self.pages()]

    def pages(self) -> list[ScrapedPage]:
        """Those that the configuration itself names."""
        plain = self._plain()
        pages = [plain._replace(url=_url(one)) for one in _expanded(self.targets)]
        for job in self.jobs():
            for group in job.static_configs:
                pages += self.pages_of(job, group.targets, group.labels)
                if len(pages) > MAX_TARGETS:
                    raise ValueError(f"more than {MAX_TARGETS:,} targets are named")
        return list({page.identity: page for page in pages}.values())

    def pages_of(
        self, job: ScrapeConfig, targets: list[str], labels: dict[str, str]
    ) -> list[ScrapedPage]:
        """Those that the job's relabelling keeps. Raises ValueError."""
        plain = self._plain()
        common = plain._replace(
            job=job.job_name,
            tls=job.tls_config.as_client(),
            headers=job.headers(),
            honor_labels=job.honor_labels,
            honor_timestamps=job.honor_timestamps,
            sample_limit=job.sample_limit or self.sample_limit,
            metric_rules=tuple(job.metric_relabel_configs),
        )
        known = {f"__param_{name}": values[0] for name, values in job.params.items() if values}
        known |= {
            "job": job.job_name,
            "__scheme__": job.scheme,
            "__metrics_path__": job.metrics_path,
        }
        known["__scrape_interval__"] = _written(job.scrape_interval or plain.interval)
        known["__scrape_timeout__"] = _written(job.scrape_timeout or plain.timeout)
        # An address that is relabelled may be anything, such as a URL to probe.
        addresses = [
            address
            for target in targets
            for address in ([target] if "/" in target else _expanded([target]))
        ]
        found = (
            relabelled(known | {"__address__": one} | labels, job.relabel_configs)
            for one in addresses
        )
        return [_page(common, own, job.params) for own in found if own is not None]

    def _plain(self) -> ScrapedPage:
        shared = self.config.get("global")
        shared = shared if isinstance(shared, Timing) else Timing()
        interval = shared.scrape_interval or self.collection_interval
        timeout = shared.scrape_timeout or self.timeout
        headers = header_values(self.headers)
        return ScrapedPage(
            "", "", interval, timeout, self.tls, headers, {}, True, True, self.sample_limit
        )


def _written(seconds: float) -> str:
    return f"{seconds:.0f}s" if seconds % 1 == 0 else f"{seconds * 1000:.3f}ms"


def _page(common: ScrapedPage, labels: dict[str, str], params: dict[str, list[str]]) -> ScrapedPage:
    address, path = labels.get("__address__", ""), labels.get("__metrics_path__", "")
    if "/" in address or not address:
        raise ValueError(f"`{without_login(address)}` is not host:port")
    reached = f"localhost{address}" if address.startswith(":") else address  # as in Prometheus
    params = dict(params)
    for name, value in labels.items():
        if (key := name.removeprefix("__param_")) != name:
            params[key] = [value, *params.get(key, [])[1:]]
    query = f"?{urlencode(params, doseq=True)}" if params else ""
    return common._replace(
        url=_url(f"{labels.get('__scheme__', 'http')}://{reached}/{path.lstrip('/')}{query}"),
        address=address,
        labels={name: value for name, value in labels.items() if not name.startswith("__")},
        interval=parse_duration(labels.get("__scrape_interval__", "0")) or common.interval,
        timeout=parse_duration(labels.get("__scrape_timeout__", "0")),
    )


def _expanded(targets: list[str]) -> list[str]:
    """Only the host may hold a range: a query has brackets and commas of its own."""
    found: list[str] = []
    for target in (one for text in targets for one in re.split(r",\s*(?=https?://)", text)):
        scheme, separator, rest = target.strip().partition("://")
        prefix, rest = (scheme + separator, rest) if separator else ("", scheme)
        address, slash, path = rest.partition("/")
        hosts = [address] if "@" in address else expand_hosts(address, MAX_TARGETS) or [""]
        found += [f"{prefix}{host}{slash}{path}" for host in hosts]
        if len(found) > MAX_TARGETS:
            raise ValueError(f"more than {MAX_TARGETS:,} targets are named")
    return found


def _url(target: str) -> str:
    parts = parse_url(target if "://" in target else f"http://{target}")
    return parts._replace(path=parts.path or "/metrics").geturl()
