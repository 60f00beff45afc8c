"""TLS settings under the Collector's keys."""

import ssl
import warnings
from typing import Literal

from racktel.config.settings import Settings, setting
from racktel.errors import ConfigError

_VERSIONS = {
    "1.0": ssl.TLSVersion.TLSv1,
    "1.1": ssl.TLSVersion.TLSv1_1,
    "1.2": ssl.TLSVersion.TLSv1_2,
    "1.3": ssl.TLSVersion.TLSv1_3,
}


class ClientTls(Settings):
    insecure: bool = setting("Plain text, for an endpoint that names no scheme.", default=False)
    insecure_skip_verify: bool = setting("Accept any certificate.", default=False)
    ca_file: str = setting("Trust these authorities instead of the system's.", default="")
    cert_file: str = setting("Our certificate, for mutual TLS.", default="")
    key_file: str = setting("Its private key.", default="")
    min_version: Literal["1.0", "1.1", "1.2", "1.3"] = setting("Oldest protocol.", default="1.2")
    cipher_suites: list[str] = setting("OpenSSL cipher names, for old devices.", default=[])

    def check(self) -> None:
        if bool(self.cert_file) != bool(self.key_file):
            raise ValueError("`cert_file` and `key_file` go together")


def client_context(tls: ClientTls) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)
        context.minimum_version = _VERSIONS[tls.min_version]
    loading = "cipher_suites"
    try:
        if tls.cipher_suites or tls.min_version < "1.2":
            # OpenSSL 3 refuses the old protocols at any security level above 0.
            level = ["@SECLEVEL=0"] if tls.min_version < "1.2" else []
            context.set_ciphers(":".join((tls.cipher_suites or ["DEFAULT"]) + level))
        loading = tls.ca_file
        if tls.insecure_skip_verify:
            context.check_hostname = False
            context.verify_mode = ssl.CERT_NONE
        elif tls.ca_file:
            context.load_verify_locations(tls.ca_file)
        else:
            context.load_default_certs()
        loading = f"{tls.cert_file} with {tls.key_file}"
        if tls.cert_file:
            context.load_cert_chain(tls.cert_file, tls.key_file, password="")
    except OSError as error:
        raise ConfigError(f"tls: cannot use {loading}: {error.strerror or error}") from None
    return context
