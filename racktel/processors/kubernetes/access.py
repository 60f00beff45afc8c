"""Where the Kubernetes API is, and how to log in to it."""

import base64
import os
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from racktel.api import ClientTls, ConfigError, Secret
from racktel.net.address import join_address
from racktel.system import kernel_files
from racktel.system.textfile import read_text

SERVICE_ACCOUNT = "/var/run/secrets/kubernetes.io/serviceaccount"
MAX_KUBECONFIG_BYTES = 4 * 2**20


class ClusterAccess(NamedTuple):
    url: str
    tls: ClientTls
    token: Secret = Secret()
    token_file: str = ""

    def headers(self) -> dict[str, str]:
        """The kubelet renews the file's token, so it is read for each request."""
        token = kernel_files.text(self.token_file) if self.token_file else self.token.reveal()
        return {"Authorization": f"Bearer {token}"} if token else {}


def find_access(auth_type: str, context: str) -> ClusterAccess:
    """Raises ConfigError."""
    if auth_type == "kubeConfig":
        paths = os.environ.get("KUBECONFIG") or os.path.expanduser("~/.kube/config")
        try:
            return _from_kubeconfig([Path(path) for path in paths.split(":") if path], context)
        except (yaml.YAMLError, AttributeError, TypeError, KeyError, ValueError, RecursionError):
            raise ConfigError(f"{paths} is not a kubeconfig with a usable context") from None
    host, port = (os.environ.get(f"KUBERNETES_SERVICE_{part}", "") for part in ("HOST", "PORT"))
    if not (host and port.isdigit()):
        raise ConfigError(
            "this is not a Kubernetes pod, as KUBERNETES_SERVICE_HOST and _PORT are not set;"
            " use `auth_type: kubeConfig`"
        )
    url, authority = f"https://{join_address(host, int(port))}", f"{SERVICE_ACCOUNT}/ca.crt"
    if auth_type == "none":
        return ClusterAccess(url, ClientTls(ca_file=authority if os.path.exists(authority) else ""))
    return ClusterAccess(url, ClientTls(ca_file=authority), token_file=f"{SERVICE_ACCOUNT}/token")


def _from_kubeconfig(paths: list[Path], context: str) -> ClusterAccess:
    named: dict[tuple[str, str], dict[str, Any]] = {}
    for path in [path for path in paths if path.exists()] or paths[:1]:
        document = yaml.safe_load(read_text(path, MAX_KUBECONFIG_BYTES))
        context = context or document.get("current-context", "")
        for kind in "context", "cluster", "user":
            for entry in document.get(f"{kind}s") or ():
                keys = dict(entry[kind] or {})
                for key in "certificate-authority", "client-certificate", "client-key", "tokenFile":
                    keys[key] = str(path.parent / keys[key]) if keys.get(key) else ""
                named.setdefault((kind, entry["name"]), keys)
    chosen = named["context", context]
    keys = named["cluster", chosen["cluster"]]
    user = named.get(("user", chosen.get("user", "")), {})
    for key in {"exec", "auth-provider", "username", "as"} & user.keys():
        raise ConfigError(f"a kubeconfig's `{key}` is not supported; give a token or a certificate")

    def pem(holder: dict[str, Any], key: str) -> Secret:
        return Secret(base64.b64decode(holder.get(f"{key}-data", "")).decode())

    tls = ClientTls(
        ca_file=keys["certificate-authority"],
        ca_pem=pem(keys, "certificate-authority"),
        cert_file=user.get("client-certificate", ""),
        cert_pem=pem(user, "client-certificate"),
        key_file=user.get("client-key", ""),
        key_pem=pem(user, "client-key"),
        server_name_override=keys.get("tls-server-name", ""),
    )
    tls = replace(tls, insecure_skip_verify=keys.get("insecure-skip-tls-verify") is True)
    token = Secret(user.get("token", ""))
    return ClusterAccess(keys["server"].rstrip("/"), tls, token, user.get("tokenFile", ""))
