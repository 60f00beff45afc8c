"""Answers like SPDK's socket and like its HTTP proxy, from a table of results."""

import base64
import json
import socketserver
import threading


class FakeSpdk:
    """`results` maps a method to a result, to a function of the params, or to raw reply bytes."""

    def __init__(self, results, path=None, login="user:pä$s"):
        self.results, self.calls = results, []
        self.login = b"Basic " + base64.b64encode(login.encode())
        if path:
            self.server = socketserver.ThreadingUnixStreamServer(str(path), _Socket)
            self.endpoint = f"unix://{path}"
        else:
            self.server = socketserver.ThreadingTCPServer(("127.0.0.1", 0), _Proxy)
            self.endpoint = f"http://127.0.0.1:{self.server.server_address[1]}"
        self.server.daemon_threads, self.server.spdk = True, self

    def __enter__(self):
        threading.Thread(target=self.server.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.server.shutdown()
        self.server.server_close()

    def answer(self, raw):
        request = json.loads(raw.decode("ascii"))
        assert request.get("params") != {}
        self.calls.append(request["method"])
        result = ({"rpc_get_methods": list(self.results)} | self.results).get(request["method"])
        if callable(result):
            result = result(request.get("params"))
        if isinstance(result, bytes):
            return result
        error = {"error": {"code": -32603, "message": "failed"}}
        outcome = error if result is None else {"result": result}
        return json.dumps({"jsonrpc": "2.0", "id": request["id"], **outcome}).encode() + b"\n"


class _Socket(socketserver.BaseRequestHandler):
    def handle(self):
        while (raw := self.request.recv(65536)) and (reply := self.server.spdk.answer(raw)):
            self.request.sendall(reply)


class _Proxy(socketserver.StreamRequestHandler):
    def handle(self):
        self.rfile.readline()
        headers = dict(line.rstrip().split(b": ", 1) for line in iter(self.rfile.readline, b"\r\n"))
        raw = self.rfile.read(int(headers[b"Content-Length"]))
        if headers.get(b"Authorization") != self.server.spdk.login:
            self.wfile.write(b"HTTP/1.0 401 Unauthorized\r\nWWW-Authenticate: text/html\r\n\r\n")
        elif reply := self.server.spdk.answer(raw):
            self.wfile.write(b"HTTP/1.0 200 OK\r\nContent-type: text/html\r\n\r\n" + reply)
