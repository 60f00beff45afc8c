"""Later requests of a connection, which bypass aiohttp, are treated as its first."""

import asyncio
import contextlib
import gc
import gzip
import http.client
import io
import socket
import ssl
import time

import pytest

from racktel.api import BadData, Rejected, TryAgain
from racktel.net import repeats
from racktel.receivers.otlp.http import OtlpHttpServer
from tests.net.test_security import issue, link
from tests.otlp_data import log_texts, logs


def post(body, *headers, length=None):
    body = logs(body).encode() if isinstance(body, str) else body
    lines = "POST /v1/logs HTTP/1.1", "Host: x", f"Content-Length: {length or len(body)}"
    lines += "Content-Type: application/x-protobuf", *headers
    return "\r\n".join(lines).encode() + b"\r\n\r\n" + body


class Connection:
    """To a real receiver, whose deliveries the test holds up or fails."""

    def __init__(self, receiver):
        self.receiver, self.texts, self.outcome = receiver, [], None
        self.arrived, self.may_pass = asyncio.Event(), asyncio.Event()
        self.may_pass.set()
        receiver.context.outlet.deliver = self._deliver

    async def _deliver(self, batch, _timeout):
        self.origin = batch.origin
        self.arrived.set()
        await self.may_pass.wait()
        if isinstance(self.outcome, Exception):
            raise self.outcome
        self.texts += log_texts(batch)
        return self.outcome

    async def reply(self):
        status, _, rest = (await self.reader.readuntil(b"\r\n\r\n")).partition(b"\r\n")
        headers = dict(http.client.parse_headers(io.BytesIO(rest)))
        body = await self.reader.readexactly(int(headers["Content-Length"]))
        assert headers.pop("Date")
        headers.pop("Server", None)
        return int(status.split()[1]), headers, body

    async def status(self, request):
        self.writer.write(request)
        return (await self.reply())[0]

    async def hold(self, request):
        self.may_pass.clear()
        self.arrived.clear()
        self.writer.write(request)
        await self.arrived.wait()


@pytest.fixture
def parsed(monkeypatch):
    """The requests that went through aiohttp."""
    seen, export = [], OtlpHttpServer._export

    def noting(self, signal, request):
        seen.append(request)
        return export(self, signal, request)

    monkeypatch.setattr(OtlpHttpServer, "_export", noting)
    return seen


@contextlib.asynccontextmanager
async def connected(settings=None, extensions=None, tls=None):
    async with link("http", settings or {}, [{}], extensions) as (_, exporter):
        receiver = next(c for c in exporter.context.components if c.id == "otlp")
        one = Connection(receiver)
        port = receiver.servers["http"].port
        one.reader, one.writer = await asyncio.open_connection("127.0.0.1", port, ssl=tls)
        with contextlib.closing(one.writer):
            async with asyncio.timeout(60):
                yield one


@pytest.mark.parametrize(
    "outcome", [None, Rejected(1, "old"), TryAgain("full", 2.5), TryAgain("now"), BadData("no")]
)
async def test_the_reply_is_that_which_aiohttp_gives(parsed, outcome):
    async with connected() as one:
        assert await one.status(post("first")) == 200
        one.outcome = outcome
        one.writer.write(post("of another length"))
        own = await one.reply()
        assert len(parsed) == 1
        one.writer.write(post("a", "X-Other: head"))
        assert own == await one.reply() and len(parsed) == 2


async def test_a_fault_of_ours_is_retryable_and_tells_nothing(parsed):
    async with connected() as one:
        await one.status(post("a"))
        one.outcome = KeyError("secret")
        one.writer.write(post("b"))
        assert (await one.reply())[::2] == (503, b"internal error\n") and len(parsed) == 1


@pytest.mark.parametrize("patience", [0, 600])
async def test_a_request_can_be_cut_anywhere(parsed, monkeypatch, patience):
    monkeypatch.setattr(repeats, "_BODY_SECONDS", patience)
    async with connected() as one:
        await one.status(post("999"))
        cuts = range(1, len(post("999")))
        for cut in cuts:
            request = post(f"{cut:03}")
            one.writer.write(request[:cut])
            await asyncio.sleep(0.002)
            assert await one.status(request[cut:]) == 200
        assert one.texts[1:] == [f"{cut:03}" for cut in cuts]
        before = len(parsed)
        assert await one.status(post("whole")) == 200 and len(parsed) == before


async def test_pipelined_requests_are_answered_in_order():
    async with connected() as one:
        await one.status(post("a"))
        await one.hold(post("b"))
        one.writer.write(post(b"\xff") + post("c") + post("d")[:20])
        await asyncio.sleep(0.05)
        one.may_pass.set()
        assert [(await one.reply())[0] for _ in range(3)] == [200, 400, 200]
        assert await one.status(post("d")[20:]) == 200
        assert one.texts == ["a", "b", "c", "d"]


async def test_a_body_that_looks_like_a_request_stays_a_body():
    async with connected() as one:
        inner = post("inner")
        assert await one.status(post("a") + post(b"", length=len(inner))) == 200
        assert await one.status(inner) == 400
        assert one.texts == ["a"]


async def test_the_limits_on_size_and_time_hold():
    settings = {"max_request_body_size": 2000, "read_timeout": "200ms"}
    packed = "Content-Encoding: gzip"
    async with connected(settings) as one:
        assert await one.status(post(gzip.compress(logs("a").encode()), packed)) == 200
        assert await one.status(post(gzip.compress(logs("b").encode()), packed)) == 200
        assert await one.status(post(gzip.compress(logs("c" * 3000).encode()), packed)) == 413
        assert await one.status(post("d")) == 200
        assert await one.status(post("e" * 3000)) == 413
        assert one.texts == ["a", "b", "d"]
    async with connected(settings) as one:
        assert await one.status(post("a")) == 200
        assert await one.status(post("b")[:-1]) == 503


async def test_only_an_idle_connection_is_closed_as_idle(parsed):
    async with connected({"idle_timeout": "1s"}) as one:
        await one.status(post("a"))
        await one.hold(post("b"))
        await asyncio.sleep(1.5)
        one.may_pass.set()
        assert (await one.reply())[0] == 200 and len(parsed) == 1
        assert await one.reader.read() == b""


async def test_a_stop_waits_for_the_request_in_progress(parsed):
    async with connected() as one:
        await one.status(post("a"))
        await one.hold(post("b"))
        stopping = asyncio.create_task(one.receiver.stop())
        await asyncio.sleep(0.1)
        one.may_pass.set()
        assert (await one.reply())[0] == 200 and len(parsed) == 1
        await stopping
        assert await one.reader.read() == b""


async def test_a_withdrawn_token_stops_working_on_an_open_tls_connection(parsed, tmp_path):
    tokens = tmp_path / "tokens"
    tokens.write_text("one alice\n")
    files = issue(tmp_path, "server")
    settings = {"tls": files, "auth": {"authenticator": "bearertokenauth"}}
    extensions = {"bearertokenauth": {"filename": str(tokens)}}
    trusting = ssl.create_default_context(cafile=files["ca_file"])
    async with connected(settings, extensions, trusting) as one:
        for text in "a", "b":
            assert await one.status(post(text, "Authorization: Bearer one")) == 200
        assert one.origin["auth.username"] == "alice" and len(parsed) == 1
        tokens.write_text("two bob\n")
        await asyncio.sleep(1.1)
        assert await one.status(post("c", "Authorization: Bearer one")) == 401
        assert one.texts == ["a", "b"]


async def test_a_sender_that_leaves_in_mid_body_raises_no_error():
    errors = []
    asyncio.get_running_loop().set_exception_handler(lambda _, about: errors.append(about))
    async with connected() as one:
        await one.status(post("a"))
        (server_side,) = one.receiver.servers["http"]._server.repeats.values()
        one.writer.write(post("b")[:-1])
        while not server_side._passed and not server_side._held:
            await asyncio.sleep(0)
        with one.writer.get_extra_info("socket").dup() as own:
            own.shutdown(socket.SHUT_WR)
        time.sleep(2 * repeats._BODY_SECONDS)  # a busy loop then finds both ends in one step
        await one.reader.read()
    gc.collect()
    assert not errors and one.texts == ["a"]
