"""Replies as HTTP: their headers, their compression, and the files that pages load."""

import asyncio

from aiohttp import web

from racktel.extensions.portal.visit import RouteReply
from racktel.jobs.portal import assets
from racktel.net.compression import compress

ASSETS = {"/style.css": "style.css"} | {f"/static/{name}": name for name in assets.TYPES}
_WORTH_COMPRESSING = 2048
_HEADERS = {
    "Content-Security-Policy": assets.POLICY,
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
    "Vary": "Accept-Encoding",
}


def _takes_gzip(request: web.BaseRequest) -> bool:
    return "gzip" in request.headers.get("Accept-Encoding", "")


async def response(request: web.BaseRequest, reply: RouteReply) -> web.Response:
    body, headers = reply.body, {**_HEADERS, **reply.headers}
    if len(body) > _WORTH_COMPRESSING and _takes_gzip(request):
        body = await asyncio.to_thread(compress, "gzip", body)
        headers["Content-Encoding"] = "gzip"
    return web.Response(
        status=reply.status, body=body, content_type=reply.content_type, headers=headers
    )


async def asset_response(request: web.BaseRequest) -> web.Response:
    """These hold no one's data, and need no worker: an error page has its looks too."""
    name = ASSETS[request.path]
    version = (await asyncio.to_thread(assets.asset, name)).version
    is_named = request.query.get("v") == version
    lifetime = "max-age=31536000, immutable" if is_named else "no-cache"
    headers = _HEADERS | {"Cache-Control": lifetime, "ETag": f'W/"{version}"'}
    if any(tag.value == version for tag in request.if_none_match or ()):
        return web.Response(status=304, headers=headers)
    if _takes_gzip(request):
        headers["Content-Encoding"] = "gzip"
    read = assets.compressed if _takes_gzip(request) else assets.content
    body = await asyncio.to_thread(read, name)
    return web.Response(body=body, content_type=assets.TYPES[name], headers=headers)
