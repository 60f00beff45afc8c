"""Puts the captured systems in ../shared back on their feet."""

import gzip
import json
import subprocess
import sys

from tests.support import fetch, free_port, shared


def load_daos_capture(name):
    """Only under the `private_ipc` fixture: the keys are a real installation's."""
    loader = [sys.executable, "-B", shared("daos/load_capture.py")]
    subprocess.run(
        [*loader, "load", shared("daos/captures", name)], check=True, capture_output=True
    )


def read(path):
    return gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()


def spdk_replies(name):
    """The first captured reply to each call, for FakeSpdk."""
    folder, replies = shared("spdk/captures", name), {}
    for call in json.loads((folder / "index.json").read_text())["calls"]:
        if request := call.get("request"):
            key = json.dumps(request.get("params"))
            replies.setdefault(request["method"], {}).setdefault(key, read(folder / call["file"]))
    return {
        method: lambda params, known=known: known.get(json.dumps(params))
        for method, known in replies.items()
    }


class ServedTree:
    def __init__(self, processes, name, *switches):
        port = free_port()
        script, tree = shared("redfish/serve_tree.py"), shared(f"redfish/trees/{name}.json.gz")
        processes.start(sys.executable, "-B", script, tree, "--port", port, *switches, port=port)
        self.url = f"http://127.0.0.1:{port}"
        self.settings = {"targets": [{"endpoint": self.url}], "timeout": "100s"}
        self.settings |= {"username": "root", "password": "password123456"}

    def stats(self):
        return json.loads(fetch(f"{self.url}/_stats"))
