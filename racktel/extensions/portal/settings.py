"""The `portal` extension's settings."""

import ipaddress
from collections.abc import Iterator

from racktel.api import Duration, ListenerSettings, Secret, Settings, setting
from racktel.net.address import split_address


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


class MungeSettings(Settings):
    enabled: bool = setting("Let Unix users sign in, as `racktel jobs` does.", default=False)
    socket: str = setting("munged's, if it is not the default one.", default="")
    administrators: list[str] = setting(
        "Further Unix users who see every job, by name or as `uid:NUMBER`. Slurm's `MailProg` "
        "runs as its `SlurmUser`, who must be among them.",
        default=["root", "slurm"],
    )

    @property
    def administrator_names(self) -> list[str]:
        """One variable may hold several, and no Unix name has a comma or a space."""
        return " ".join(self.administrators).replace(",", " ").split()


class PortalSettings(ListenerSettings):
    endpoint: str = setting("Loopback only, unless visitors log in.", default="localhost:8080")
    url: Secret = setting("The job store, as for the `job_store` exporter.", default=Secret())
    store_timeout: Duration = setting(
        "How long a page waits for the store. `racktel jobs` gets ten times as long.", default=10.0
    )
    user_header: str = setting(
        "The header in which a trusted proxy names the visitor. Their own login wins over it.",
        default="",
    )
    trusted_proxies: list[str] = setting(
        "The addresses or networks from which that header is believed.",
        default=["127.0.0.1", "::1"],
    )
    proxy_logins: list[str] = setting(
        "The logins or certificate names that are the proxy's, not a visitor's own.", default=[]
    )
    sign_out_url: str = setting(
        "Where the proxy's single sign-on signs visitors out, such as `/oauth2/sign_out`.",
        default="",
    )
    administrators: list[str] = setting("Visitors who see every job, not just theirs.", default=[])
    leaders: dict[str, list[str]] = setting(
        "For each account, the visitors who see all its jobs.", default={}
    )
    slurm_coordinators: bool = setting(
        "Slurm's coordinators lead their accounts too, if `sacctmgr` is on PATH.", default=False
    )
    munge: MungeSettings = setting("Signing in from a login node.", default=MungeSettings())

    @property
    def has_web_login(self) -> bool:
        return bool(self.auth.authenticator or self.user_header)

    @property
    def has_login(self) -> bool:
        return self.has_web_login or self.munge.enabled

    def unhonoured_keys(self) -> Iterator[tuple[str, str]]:
        yield from super().unhonoured_keys()
        if self.auth.authenticator and self.user_header and not self.proxy_logins:
            instead = "a login wins over the header; if the proxy has one, list it in"
            yield "user_header", f"{instead} `proxy_logins`"

    def check(self) -> None:
        super().check()
        if self.store_timeout <= 0:
            raise ValueError("`store_timeout` must be more than 0")
        if self.sign_out_url and not self.sign_out_url.startswith(("/", "http://", "https://")):
            raise ValueError("`sign_out_url` must begin with /, http:// or https://")
        for network in self.trusted_proxies:
            ipaddress.ip_network(network, strict=False)
        if not (self.has_login or is_loopback(split_address(self.endpoint)[0])):
            raise ValueError(
                "to listen beyond loopback, set `auth`, `user_header` or `munge.enabled` "
                "(in the cluster tier, RACKTEL_MUNGE=true)"
            )
        if (self.administrators or self.leaders) and not self.has_login:
            raise ValueError(
                "without `auth`, `user_header` or `munge.enabled` all visitors are `administrators`"
            )
