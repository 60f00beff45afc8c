"""Lists one kind of object, and then follows its changes."""

import asyncio
import contextlib
import random
from collections.abc import AsyncIterator, Callable

import aiohttp
import msgspec

from racktel.api import RacktelError, TooLarge, describe

from .access import ClusterAccess
from .objects import ApiFailure, KubeObject, ObjectList, WatchEvent

MAX_OBJECTS = 200_000  # of one kind
MAX_REPLY_BYTES = 64 * 2**20  # a page of a list, or one change

_PAGE = 250
_GONE = 410  # the changes since that version are no longer kept
_WATCH_SECONDS = 300
_LONGEST_PAUSE = 60
_GROUPS = dict.fromkeys(("pod", "namespace", "node"), "api/v1")
_GROUPS |= dict.fromkeys(("job", "cronjob"), "apis/batch/v1")


class _Expired(Exception):
    pass


class ObjectWatch:
    """`changed` is told of each object that comes or changes, and of the uid of each that goes."""

    def __init__(
        self,
        kind: str,
        namespace: str,
        selectors: dict[str, str],
        changed: Callable[[str, KubeObject | None], None],
    ) -> None:
        self.listed = asyncio.Event()
        self.error = ""
        self._kind, self._changed = kind, changed
        within = f"/namespaces/{namespace}" if namespace else ""
        self._path = f"/{_GROUPS.get(kind, 'apis/apps/v1')}{within}/{kind}s"
        self._selectors = {name: value for name, value in selectors.items() if value}
        self._known: set[str] = set()
        self._version = ""

    async def run(
        self, session: aiohttp.ClientSession, access: ClusterAccess, report: Callable[[str], None]
    ) -> None:
        pause = 1.0
        while True:
            try:
                if not self._version:
                    await self._list(session, access)
                self.error = ""
                await self._follow(session, access)
                pause = 1.0
            except _Expired:
                self._version = ""
            except Exception as error:
                self.error = f"cannot read Kubernetes's {self._kind}s: {describe(error)}"
                report(self.error)
                pause = min(2 * pause, _LONGEST_PAUSE)
            await asyncio.sleep(pause * random.random())  # so that nodes do not come back as one

    async def _list(self, session: aiohttp.ClientSession, access: ClusterAccess) -> None:
        # Version 0 is answered from the server's cache, which every node can afford to ask.
        has_node = "nodeName" in self._selectors.get("fieldSelector", "")
        query, seen = {"resourceVersion": "0"} if has_node else {}, set()
        while True:
            async with self._get(session, access, query | {"limit": str(_PAGE)}) as reply:
                page = msgspec.json.decode(await _body(reply), type=ObjectList)
            for one in page.items or ():
                seen.add(one.metadata.uid)
                self._apply(one.metadata.uid, one)
            if not page.metadata.next_page:
                break
            query = {"continue": page.metadata.next_page}
        for uid in self._known - seen:
            self._apply(uid, None)
        self._version = page.metadata.resource_version
        self.listed.set()

    async def _follow(self, session: aiohttp.ClientSession, access: ClusterAccess) -> None:
        query = {"watch": "true", "allowWatchBookmarks": "true", "resourceVersion": self._version}
        query["timeoutSeconds"] = str(random.randint(_WATCH_SECONDS, 2 * _WATCH_SECONDS))
        async with self._get(session, access, query) as reply:
            waiting = bytearray()
            async for piece in reply.content.iter_any():
                waiting += piece
                if b"\n" in piece:
                    *lines, waiting = waiting.split(b"\n")
                    for line in lines:
                        self._event(msgspec.json.decode(line, type=WatchEvent))
                if len(waiting) > MAX_REPLY_BYTES:
                    raise TooLarge(f"a change is larger than {MAX_REPLY_BYTES:,} bytes")

    def _event(self, event: WatchEvent) -> None:
        if event.type == "ERROR":
            raise _failure(bytes(event.object), 0)
        one = msgspec.json.decode(event.object, type=KubeObject)
        if event.type != "BOOKMARK":
            self._apply(one.metadata.uid, None if event.type == "DELETED" else one)
        self._version = one.metadata.resource_version

    def _apply(self, uid: str, one: KubeObject | None) -> None:
        if one is None:
            self._known.discard(uid)
        elif len(self._known) >= MAX_OBJECTS and uid not in self._known:
            raise TooLarge(f"there are more than {MAX_OBJECTS:,}; set `filter`")
        else:
            self._known.add(uid)
        self._changed(uid, one)

    @contextlib.asynccontextmanager
    async def _get(
        self, session: aiohttp.ClientSession, access: ClusterAccess, query: dict[str, str]
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        form = "PartialObjectMetadata" + ("" if "watch" in query else "List")
        accept = "application/json" + f";as={form};g=meta.k8s.io;v=v1" * (self._kind != "pod")
        async with session.get(
            access.url + self._path,
            params=self._selectors | query,
            headers={"Accept": accept, **access.headers()},
            timeout=aiohttp.ClientTimeout(int(query.get("timeoutSeconds", 0)) + 60),
            allow_redirects=False,
        ) as reply:
            if reply.status != 200:
                raise _failure(await _body(reply), reply.status)
            yield reply


async def _body(reply: aiohttp.ClientResponse) -> bytes:
    body = bytearray()
    async for piece in reply.content.iter_any():
        body += piece
        if len(body) > MAX_REPLY_BYTES:
            raise TooLarge(f"the reply is larger than {MAX_REPLY_BYTES:,} bytes")
    return bytes(body)


def _failure(body: bytes, status: int) -> Exception:
    failure = ApiFailure(status)
    with contextlib.suppress(msgspec.DecodeError):
        failure = msgspec.json.decode(body, type=ApiFailure)
    if (status := status or failure.code) == _GONE:
        return _Expired()
    return RacktelError(f"HTTP {status} {failure.message[:300]}".strip())
