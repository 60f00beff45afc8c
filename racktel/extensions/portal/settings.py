"""The `portal` extension's settings."""

import ipaddress
from collections.abc import Iterator

from racktel.api import ListenerSettings, Secret, setting
from racktel.net.address import split_address


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


class PortalSettings(ListenerSettings):
    endpoint: str = setting("Loopback only, unless visitors log in.", default="localhost:8080")
    url: Secret = setting("The job store, as for the `job_store` exporter.", default=Secret())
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
    administrators: list[str] = setting("Visitors who see every job, not just theirs.", default=[])

    @property
    def has_login(self) -> bool:
        return bool(self.auth.authenticator or self.user_header)

    def unhonoured_keys(self) -> Iterator[tuple[str, str]]:
        yield from super().unhonoured_keys()
        if self.auth.authenticator and self.user_header and not self.proxy_logins:
            instead = "a login wins over the header; if the proxy has one, list it in"
            yield "user_header", f"{instead} `proxy_logins`"

    def check(self) -> None:
        super().check()
        for network in self.trusted_proxies:
            ipaddress.ip_network(network, strict=False)
        if not (self.has_login or is_loopback(split_address(self.endpoint)[0])):
            raise ValueError("to listen beyond loopback, set `auth` or `user_header`")
        if self.administrators and not self.has_login:
            raise ValueError("without `auth` or `user_header` all visitors are `administrators`")
