"""TLS under the Collector's keys. Each new connection uses the certificates now on disk."""

import contextlib
import ctypes
import os
import re
import ssl
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Literal

from racktel.config.settings import Duration, Secret, Settings, setting, unhonoured
from racktel.errors import BadData, ConfigError
from racktel.net.watched import Watched
from racktel.system.textfile import read_text

HANDSHAKE_SECONDS = 20
_MFD_CLOEXEC = 1
_MAX_PEM_BYTES = 4 * 2**20
_VERSIONS = {
    "1.0": ssl.TLSVersion.TLSv1,
    "1.1": ssl.TLSVersion.TLSv1_1,
    "1.2": ssl.TLSVersion.TLSv1_2,
    "1.3": ssl.TLSVersion.TLSv1_3,
}


class _Tls(Settings):
    ca_file: str = setting("Trust these authorities instead of the system's.", default="")
    cert_file: str = setting("Our certificate, then any intermediate ones.", default="")
    key_file: str = setting("Its private key, with no passphrase.", default="")
    ca_pem: Secret = setting("As `ca_file`, but the text itself.", default=Secret())
    cert_pem: Secret = setting("As `cert_file`, but the text itself.", default=Secret())
    key_pem: Secret = setting("As `key_file`, but the text itself.", default=Secret())
    include_system_ca_certs_pool: bool = setting(
        "Trust the system's authorities as well as `ca_file`.", default=False
    )
    min_version: Literal["1.0", "1.1", "1.2", "1.3"] = setting("Oldest protocol.", default="1.2")
    max_version: Literal["1.0", "1.1", "1.2", "1.3"] = setting("Newest protocol.", default="1.3")
    cipher_suites: list[str] = setting(
        "Ciphers up to TLS 1.2, by their OpenSSL or IANA names.", default=[]
    )
    reload_interval: Duration = setting(
        "The least time between two looks at the files.", default=Duration(1)
    )

    def check(self) -> None:
        for part in "ca", "cert", "key":
            if getattr(self, f"{part}_file") and getattr(self, f"{part}_pem"):
                raise ValueError(f"give `{part}_file` or `{part}_pem`, not both")
        if self.has_certificate != bool(self.key_file or self.key_pem):
            raise ValueError("`cert_file` and `key_file` go together")
        if self.min_version > self.max_version:
            raise ValueError("`min_version` is above `max_version`")

    @property
    def has_certificate(self) -> bool:
        return bool(self.cert_file or self.cert_pem)

    def files(self) -> list[str]:
        return [self.ca_file, self.cert_file, self.key_file]

    def pem(self, part: str) -> bytes:
        """The text of `ca`, `cert`, `key` or `client_ca`; empty if it is not set."""
        path: str = getattr(self, f"{part}_file")
        inline: Secret = getattr(self, f"{part}_pem", Secret())
        try:
            text = read_text(path, _MAX_PEM_BYTES) if path else inline.reveal()
        except BadData as error:
            raise ConfigError(f"tls: {error}") from None
        if (path or inline) and "-----BEGIN " not in text:
            raise ConfigError(f"tls: {path or part + '_pem'} is not PEM: it has no -----BEGIN line")
        # Bundles carry comments in any language, and OpenSSL takes only ASCII.
        return "".join(line.strip() + "\n" for line in text.splitlines()).encode("ascii", "ignore")


class ClientTls(_Tls):
    insecure: bool = setting("Plain text, for an endpoint that names no scheme.", default=False)
    insecure_skip_verify: bool = setting("Accept any certificate.", default=False)
    server_name_override: str = setting("The name to expect in the certificate.", default="")


class ServerTls(_Tls):
    """With no certificate there is no TLS."""

    client_ca_file: str = setting(
        "Mutual TLS: clients must show a certificate from one of these authorities.", default=""
    )
    client_ca_file_reload: bool = unhonoured(
        "changed files are always read again", default=True, unless=[True]
    )

    def check(self) -> None:
        super().check()
        if self.client_ca_file and not self.enabled:
            raise ValueError("`client_ca_file` needs `cert_file` and `key_file`")

    @property
    def enabled(self) -> bool:
        return self.has_certificate

    def files(self) -> list[str]:
        return [self.cert_file, self.key_file, self.client_ca_file]


class _Renewing(ssl.SSLContext):
    """Hands each connection to the newest context: a context cannot forget an authority."""

    newest: Watched[ssl.SSLContext]
    server_name = ""

    def _named(self, options: dict[str, Any]) -> dict[str, Any]:
        return options | {"server_hostname": self.server_name} if self.server_name else options

    def wrap_bio(self, *arguments: Any, **options: Any) -> ssl.SSLObject:
        return self.newest.get().wrap_bio(*arguments, **self._named(options))

    def wrap_socket(self, *arguments: Any, **options: Any) -> ssl.SSLSocket:
        return self.newest.get().wrap_socket(*arguments, **self._named(options))


def client_context(tls: ClientTls) -> ssl.SSLContext:
    """Raises ConfigError. Changes made to the result have no effect."""
    context = _Renewing(ssl.PROTOCOL_TLS_CLIENT)
    context.newest = Watched(tls.files(), lambda: _load_client(tls), tls.reload_interval)
    context.server_name = tls.server_name_override
    context.check_hostname = not tls.insecure_skip_verify  # some libraries look at these two
    context.verify_mode = context.newest.get().verify_mode
    return context


def server_context(
    tls: ServerTls | None, on_failure: Callable[[str], None] | None = None
) -> ssl.SSLContext | None:
    """For `ssl=` of a listener; None without TLS. `on_failure` hears why a handshake failed."""
    if tls is None or not tls.enabled:
        return None
    context = _Renewing(ssl.PROTOCOL_TLS_SERVER)
    context.newest = Watched(tls.files(), lambda: load_server(tls, on_failure), tls.reload_interval)
    return context


def _load_client(tls: ClientTls) -> ssl.SSLContext:
    context = _load_common(tls, ssl.PROTOCOL_TLS_CLIENT)
    if tls.insecure_skip_verify:
        context.check_hostname = False
        context.verify_mode = ssl.CERT_NONE
        return context
    if authorities := tls.pem("ca"):
        with _using(tls.ca_file or "ca_pem"):
            context.load_verify_locations(cadata=authorities.decode())
    if not authorities or tls.include_system_ca_certs_pool:
        context.load_default_certs()
    return context


def load_server(tls: ServerTls, on_failure: Callable[[str], None] | None = None) -> ssl.SSLContext:
    """The files as they are now. Raises ConfigError."""
    context = _load_common(tls, ssl.PROTOCOL_TLS_SERVER)
    if tls.client_ca_file:
        context.verify_mode = ssl.CERT_REQUIRED
        with _using(tls.client_ca_file):
            context.load_verify_locations(cadata=tls.pem("client_ca").decode())

    class Reporting(ssl.SSLObject):  # event loops drop a failed handshake without a word
        def do_handshake(self) -> None:
            try:
                super().do_handshake()
            except ssl.SSLError as error:
                if on_failure and error.errno == ssl.SSL_ERROR_SSL:
                    on_failure(explain(error))
                raise

    context.sslobject_class = Reporting
    return context


def _load_common(tls: _Tls, protocol: int) -> ssl.SSLContext:
    context = ssl.SSLContext(protocol)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)
        context.minimum_version = _VERSIONS[tls.min_version]
        context.maximum_version = _VERSIONS[tls.max_version]
    if tls.cipher_suites or tls.min_version < "1.2":
        # OpenSSL 3 refuses the old protocols at any security level above 0.
        level = ["@SECLEVEL=0"] if tls.min_version < "1.2" else []
        names = [_openssl_name(name) for name in tls.cipher_suites] or ["DEFAULT"]
        with _using("cipher_suites"):
            context.set_ciphers(":".join(names + level))
    if tls.has_certificate:
        pair = f"{tls.cert_file or 'cert_pem'} with {tls.key_file or 'key_pem'}"
        key = tls.pem("key")
        if b"ENCRYPTED" in key:
            raise ConfigError(f"tls: cannot use {pair}: the key has a passphrase")
        # OpenSSL reads only from a path; this one is in memory, so the key is never written out.
        with _using(pair), open(_memory_file(), "wb") as file:
            file.write(tls.pem("cert") + key)
            file.flush()
            context.load_cert_chain(f"/proc/self/fd/{file.fileno()}", password="")
    return context


def _memory_file() -> int:
    """Pythons that are built to run anywhere, as the bundle's is, lack os.memfd_create."""
    descriptor: int = ctypes.CDLL(None, use_errno=True).memfd_create(b"tls", _MFD_CLOEXEC)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return descriptor


def _openssl_name(name: str) -> str:
    """TLS_ECDHE_RSA_WITH_AES_128_GCM_SHA256 is ECDHE-RSA-AES128-GCM-SHA256."""
    if "_WITH_" not in name:
        return name
    name = name.removeprefix("TLS_").removeprefix("RSA_WITH_").replace("_WITH_", "_")
    name = name.replace("AES_", "AES").replace("_CBC", "").replace("POLY1305_SHA256", "POLY1305")
    return name.replace("_", "-")


@contextlib.contextmanager
def _using(what: str) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError) as error:
        raise ConfigError(f"tls: cannot use {what}: {explain(error)}") from None


def explain(error: BaseException) -> str:
    """OpenSSL's reason, without its codes and source lines."""
    if why := getattr(error, "verify_message", ""):
        return f"certificate: {why}"
    if why := getattr(error, "reason", ""):
        plain = {"HTTP_REQUEST": "plain HTTP was sent to a TLS port"}
        return plain.get(why, str(why).replace("_", " ").lower())
    return re.sub(r" \(_ssl.c:\d+\)", "", str(getattr(error, "strerror", "") or error))


def certificate_name(certificate: Mapping[str, Any] | None) -> str:
    """Of `getpeercert()`: the common name, or else the first alternative name."""
    if not certificate:
        return ""
    subject = (pair for group in certificate.get("subject", ()) for pair in group)
    names = [name for key, name in subject if key == "commonName"]
    names += [name for _, name in certificate.get("subjectAltName", ())]
    return str(names[0]) if names else ""
