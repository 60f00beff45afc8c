import asyncio
import contextlib
import ssl

import pytest
import trustme

from racktel.net.tls import ServerTls
from tests.net.test_security import closed, get, issue, listening


def connect(address, source):
    return asyncio.open_connection(*address, local_addr=(source, 0))


async def test_the_peer_with_most_connections_gives_way():
    async with listening(max_connections=6) as address:
        modest = await connect(address, "127.0.0.2")  # the oldest, and it has said nothing yet
        greedy = []
        for _ in range(20):
            greedy.append(await connect(address, "127.0.0.3"))
            assert await get(greedy[-1]) == b"200"
        assert await get(modest) == b"200"
        assert all([await closed(one) for one in greedy[:15]])


async def test_a_peers_own_limit():
    async with listening(max_connections_per_peer=2) as address:
        other = await connect(address, "127.0.0.2")
        first, *rest = [await connect(address, "127.0.0.3") for _ in range(3)]
        assert await closed(first)
        assert [await get(one) for one in (other, *rest)] == [b"200"] * 3


@pytest.mark.parametrize("opening", [b"", b"\x16\x03\x01"])
async def test_unfinished_handshakes_count_and_give_way(tmp_path, opening):
    authority, trusting = trustme.CA(), ssl.create_default_context()
    authority.configure_trust(trusting)
    files = issue(tmp_path, "server", authority)
    tls = ServerTls(cert_file=files["cert_file"], key_file=files["key_file"])
    async with listening(max_connections=3, tls=tls) as address:
        silent = [await asyncio.open_connection(*address) for _ in range(6)]
        for _, writer in silent:
            with contextlib.suppress(OSError):
                writer.write(opening)
        working = await asyncio.open_connection(*address, ssl=trusting, server_hostname="127.0.0.1")
        assert await get(working) == b"200"
        assert all([await closed(one) for one in silent[:4]])
