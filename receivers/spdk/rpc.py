"""SPDK's JSON-RPC, over its Unix socket or its HTTP proxy. Calls go one at a time."""

import asyncio
import json
from typing import Any, Protocol

import msgspec

from racktel.api import Absent, BadData, ClientTls, HttpClient, RacktelError, Secret, TryAgain
from racktel.net.http_client import basic_login

MAX_REPLY_BYTES = 32 * 2**20
NOT_STARTED, NO_SUCH_METHOD = -1, -32601


class RpcError(RacktelError):
    def __init__(self, method: str, code: object, message: object) -> None:
        super().__init__(f"{method}: {message} ({code})")
        self.code = code


class Transport(Protocol):
    async def exchange(self, request: bytes) -> bytes: ...
    async def close(self) -> None: ...


class SocketTransport:
    def __init__(self, path: str, may_be_absent: bool) -> None:
        self._path = path
        self._may_be_absent = may_be_absent
        self._streams: tuple[asyncio.StreamReader, asyncio.StreamWriter] | None = None

    async def exchange(self, request: bytes) -> bytes:
        if self._streams:
            try:
                return await self._exchange(request)
            except TryAgain:
                pass  # the target restarted since the last call; reading twice does no harm
        try:
            self._streams = await asyncio.open_unix_connection(self._path, limit=MAX_REPLY_BYTES)
        except PermissionError:
            raise RacktelError(
                "permission denied; run as the socket's owner, or give its group write permission "
                "and join that group (systemd: the drop-ins spdk.conf and spdk-target.conf)"
            ) from None
        except OSError as error:
            if self._may_be_absent and isinstance(error, FileNotFoundError):
                raise Absent("no SPDK socket") from None
            raise TryAgain(f"cannot connect: {error.strerror or error}; is SPDK running?") from None
        self._may_be_absent = False  # from now on a missing socket is a target that went down
        return await self._exchange(request)

    async def _exchange(self, request: bytes) -> bytes:
        assert self._streams
        reader, writer = self._streams
        try:
            if writer.is_closing():
                raise ConnectionError
            writer.write(request)
            return await reader.readuntil(b"\n")
        except BaseException as error:
            await self.close()  # also after a timeout, or the late reply would answer the next call
            if isinstance(error, asyncio.LimitOverrunError):
                raise BadData(f"a reply is over the limit of {MAX_REPLY_BYTES:,} bytes") from None
            if isinstance(error, OSError | asyncio.IncompleteReadError):
                raise TryAgain("the target closed the connection") from None
            raise

    async def close(self) -> None:
        if self._streams:
            self._streams[1].close()
            self._streams = None


class ProxyTransport:
    def __init__(self, url: str, username: str, password: Secret, tls: ClientTls) -> None:
        self._url = url
        self._client = HttpClient(tls, MAX_REPLY_BYTES)
        self._headers = {"Content-Type": "application/json"}
        if username:  # up front: the proxy's challenge names no scheme
            self._headers["Authorization"] = basic_login(username, password)

    async def exchange(self, request: bytes) -> bytes:
        try:
            reply = await self._client.request("POST", self._url, self._headers, request)
        except TryAgain as error:
            behind = "; the proxy is up, but is SPDK?" if "no reply" in str(error) else ""
            raise TryAgain(f"{error}{behind}") from None
        if reply.status == 401:
            raise RacktelError("the proxy refused the login; check `username` and `password`")
        if reply.status != 200:
            raise RacktelError(f"the proxy answered HTTP {reply.status}")
        return reply.body

    async def close(self) -> None:
        await self._client.close()


class RpcClient:
    def __init__(self, transport: Transport) -> None:
        self.transport = transport
        self._id = 0

    async def call(self, method: str, **params: object) -> Any:
        self._id += 1
        request: dict[str, object] = {"jsonrpc": "2.0", "id": self._id, "method": method}
        if params:  # some methods refuse even empty ones
            request["params"] = params
        # json.dumps escapes non-ASCII text, which the proxy cannot take raw.
        reply = _parse(method, await self.transport.exchange(json.dumps(request).encode()))
        if isinstance(error := reply.get("error"), dict):
            raise RpcError(method, error.get("code"), error.get("message"))
        return reply.get("result")


def _parse(method: str, raw: bytes) -> dict[str, Any]:
    try:
        try:
            reply = msgspec.json.decode(raw)
        except msgspec.DecodeError:
            reply = json.loads(raw)  # slower, but takes 128-bit integers and lone surrogates
    except (ValueError, RecursionError):
        reply = None
    if not isinstance(reply, dict) or not ("result" in reply or "error" in reply):
        raise TryAgain(f"{method}: the reply is cut short, or is not JSON-RPC")
    return reply
