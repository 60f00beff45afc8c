"""Fetches resources and collections, so that one bad resource costs only itself."""

import asyncio
from collections.abc import Awaitable, Iterable
from typing import TypeVar
from urllib.parse import unquote

from .client import BmcClient, Body, Unavailable, UnreadableResource, link_in

T = TypeVar("T")

MAX_MEMBERS = 2000  # of one collection
MAX_REQUESTS = 10_000  # in one pass


def identity(link: str) -> str:
    """What two spellings of one link have in common."""
    return unquote(link.partition("#")[0]).rstrip("/")


def links_in(items: object) -> list[str]:
    found = (link_in(item) for item in (items if isinstance(items, list) else ()))
    return list({identity(link): link for link in found if link}.values())[:MAX_MEMBERS]


async def together(jobs: Iterable[Awaitable[T]]) -> list[T]:
    """Like gather, but a failure or a timeout leaves no request running."""
    tasks = [asyncio.ensure_future(job) for job in jobs]
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()


class Abilities:
    """What this BMC was found to do, kept between passes."""

    def __init__(self) -> None:
        self.expand = ""  # the query that it offers, if any
        self.no_expand: set[str] = set()  # collections on which that failed
        self.no_odata: set[str] = set()  # resources that are better without OData-Version


class Walker:
    """One pass over a BMC. It fetches no resource twice."""

    def __init__(self, client: BmcClient, abilities: Abilities) -> None:
        self.client = client
        self.abilities = abilities
        self.bodies: dict[str, Body | None] = {}
        self.failures: list[UnreadableResource] = []
        self.is_seeded = False  # whether `bodies` came from a discovery a moment ago
        self._requests = 0

    async def get(self, link: str | None) -> Body | None:
        if link is None:
            return None
        key = identity(link)
        if key not in self.bodies:
            try:
                self.bodies[key] = await self._fetch(link)
            except UnreadableResource as failure:
                self.bodies[key] = None
                self.failures.append(failure)
        return self.bodies[key]

    async def _fetch(self, link: str) -> Body:
        self._requests += 1
        if self._requests > MAX_REQUESTS:
            raise Unavailable(f"it has more than {MAX_REQUESTS:,} resources to read")
        return await self.client.get(link, link not in self.abilities.no_odata)

    async def get_all(self, links: list[str]) -> list[tuple[str, Body]]:
        bodies = await together(self.get(link) for link in links)
        return [(link, body) for link, body in zip(links, bodies, strict=True) if body]

    async def members(self, link: str | None) -> list[tuple[str, Body]]:
        if link is None:
            return []
        listed = await self.expand(link)
        return await self.get_all(links_in(await self._pages(link) if listed is None else listed))

    def can_expand(self, link: str) -> bool:
        return bool(self.abilities.expand) and link not in self.abilities.no_expand

    async def expand(self, link: str) -> list[object] | None:
        """Read a collection with its members in one go, if the BMC can. None if it cannot."""
        if not self.can_expand(link):
            return None
        query = f"{link}{'&' if '?' in link else '?'}{self.abilities.expand}"
        try:
            self.bodies[identity(query)] = await self._fetch(query)
        except UnreadableResource:
            self.abilities.no_expand.add(link)
            return None
        listed, whole = await self._pages(query), 0
        for member in listed:
            own = link_in(member)
            if own and isinstance(member, dict) and "Id" in member and "Name" in member:
                self.bodies[identity(own)] = member
                whole += 1
        if listed and not whole:
            self.abilities.no_expand.add(link)
        return listed

    async def _pages(self, link: str) -> list[object]:
        """The count is not trusted; a repeated or empty page ends the list."""
        listed: list[object] = []
        seen = set()
        following: object = link
        while isinstance(following, str) and following not in seen and len(listed) < MAX_MEMBERS:
            seen.add(following)
            page = await self.get(following) or {}
            members = page.get("Members")
            if not members or not isinstance(members, list):
                break
            listed += members
            following = page.get("Members@odata.nextLink") or page.get("@odata.nextLink")
        return listed
