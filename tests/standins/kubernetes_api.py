"""A simulated Kubernetes API: lists that come in pages, watches, expiry and refusals."""

import json
import ssl
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlsplit

import trustme

TOKEN = "simulated-token"


class KubernetesApi(ThreadingHTTPServer):
    daemon_threads = True

    def __init__(self, folder, objects):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.objects = {}  # by plural and uid
        self.events = []  # the resource version is the number of these
        self.oldest = 0
        self.forbidden = set()
        self.requests = []
        self.changed = threading.Condition()
        for plural, one in objects:
            self.put(plural, one)
        authority = trustme.CA()
        self._secure(authority)
        authority.cert_pem.write_to_path(folder / "ca.crt")
        server = {"server": f"https://127.0.0.1:{self.server_port}"}
        self.kubeconfig = folder / "kubeconfig"
        self.kubeconfig.write_text(
            json.dumps(
                {
                    "current-context": "c",
                    "contexts": [{"name": "c", "context": {"cluster": "k", "user": "u"}}],
                    "clusters": [
                        {"name": "k", "cluster": server | {"certificate-authority": "ca.crt"}}
                    ],
                    "users": [{"name": "u", "user": {"token": TOKEN}}],
                }
            )
        )
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()

    def _secure(self, authority):
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        authority.issue_cert("127.0.0.1").configure_cert(context)
        self.socket = context.wrap_socket(self.socket, server_side=True)

    def put(self, plural, one, event="MODIFIED"):
        with self.changed:
            one["metadata"]["resourceVersion"] = str(len(self.events) + 1)
            self.objects[plural, one["metadata"]["uid"]] = one
            if event == "DELETED":
                del self.objects[plural, one["metadata"]["uid"]]
            self.events.append((plural, event, one))
            self.changed.notify_all()

    def delete_unseen(self, plural, uid):
        """As if it went while the client was away for longer than history is kept."""
        with self.changed:
            self.put(plural, self.objects[plural, uid], "DELETED")
            self.oldest = len(self.events)

    def handle_error(self, *_):
        pass  # clients hang up on watches


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        api, url = self.server, urlsplit(self.path)
        plural, query = url.path.rpartition("/")[2], dict(parse_qsl(url.query))
        api.requests.append((url.path, query))
        is_partial = "PartialObjectMetadata" in self.headers.get("Accept", "")
        self.kind = {"kind": "PartialObjectMetadata", "apiVersion": "meta.k8s.io/v1"}
        self.kind = self.kind if is_partial else {"kind": "Pod", "apiVersion": "v1"}
        if self.headers.get("Authorization") != f"Bearer {TOKEN}" or plural in api.forbidden:
            self._begin(403, _status(403, f"{plural} is forbidden"))
        elif "sendInitialEvents" in query:
            self._begin(422, _status(422, "sendInitialEvents is forbidden"))
        elif "watch" in query:
            self._watch(plural, int(query["resourceVersion"]))
        else:
            with api.changed:
                found = [one for (own, _), one in api.objects.items() if own == plural]
                at, version = map(int, query.get("continue", f"0 {len(api.events)}").split())
            meta = {"resourceVersion": str(version)}
            meta["continue"] = f"{at + 2} {version}" if found[at + 2 :] else ""
            kind = self.kind | {"kind": self.kind["kind"] + "List"}
            self._begin(200, kind | {"metadata": meta, "items": found[at : at + 2] or None})

    def _watch(self, plural, version):
        api = self.server
        self._begin(200)
        while True:
            with api.changed:
                if not api.changed.wait_for(lambda at=version: len(api.events) > at, 30):
                    return
                if version < api.oldest:
                    self._line({"type": "ERROR", "object": _status(410, "too old")})
                    return
                own, event, one = api.events[version]
            version += 1
            if own != plural:
                event, one = "BOOKMARK", {"metadata": {"resourceVersion": str(version)}}
            self._line({"type": event, "object": self.kind | one})

    def _begin(self, status, document=None):
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        if document:
            self._line(document)

    def _line(self, document):
        line = json.dumps(document).encode() + b"\n"
        self.wfile.write(line[:20])
        self.wfile.write(line[20:])

    def log_message(self, *_):
        pass


def _status(code, message):
    return {
        "kind": "Status",
        "apiVersion": "v1",
        "status": "Failure",
        "code": code,
        "message": message,
    }
