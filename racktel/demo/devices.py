"""Serves the simulated SPDK proxy and BMC: `python -m racktel.demo.devices HOST:PORT`."""

import sys

from aiohttp import web

from racktel.demo import bmc_tree
from racktel.demo.spdk_target import SimulatedSpdk
from racktel.net.address import split_address


def application() -> web.Application:
    spdk = SimulatedSpdk()

    async def rpc(request: web.Request) -> web.Response:
        return web.json_response(spdk.answer(await request.json()))

    async def redfish(request: web.Request) -> web.Response:
        body = bmc_tree.resources().get(request.path.rstrip("/"))
        return web.json_response(body or {}, status=200 if body else 404)

    app = web.Application()
    app.add_routes([web.post("/", rpc), web.get("/redfish/{rest:.*}", redfish)])
    return app


if __name__ == "__main__":
    host, port = split_address(sys.argv[1])
    web.run_app(application(), host=host, port=port, print=None, shutdown_timeout=1)
