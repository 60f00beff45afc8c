"""The Docker SDK against a scripted Docker API on a socket of the test's own."""

import asyncio
import tempfile

import pytest
from aiohttp import web

from racktel.model.batch import Batch
from racktel.model.signal import Signal
from racktel.processors.container import ContainerProcessor
from racktel.testing import build
from tests.otlp_data import logs

ID = "ab12" * 16
CONTAINER = {
    "Id": ID,
    "Names": ["/web/db", "/ior"],
    "Image": "registry.example:5000/hpc/ior:4.0",
    "ImageID": "sha256:77",
    "State": "running",
    "Labels": {"com.docker.compose.service": "bench", "token": "secret"},
    "NetworkSettings": {"Networks": {"bridge": {"IPAddress": "192.0.2.5"}}},
}


class Docker:
    def __init__(self, folder):
        self.socket = f"{folder}/docker.sock"
        self.containers = [CONTAINER]
        self.runner = web.ServerRunner(web.Server(self.answer))
        self.processors = []

    async def answer(self, request):
        if request.path.endswith("/version"):
            return web.json_response({"ApiVersion": "1.44"})
        return web.json_response(self.containers)

    async def listen(self):
        await self.runner.setup()
        await web.UnixSite(self.runner, self.socket).start()

    async def processor(self, **settings):
        self.processors.append(
            build(ContainerProcessor, {"endpoint": f"unix://{self.socket}", **settings})
        )
        await self.processors[-1].start()
        return self.processors[-1]


@pytest.fixture
async def docker():
    with tempfile.TemporaryDirectory() as folder:  # pytest's paths can be too long for a socket
        scripted = Docker(folder)
        yield scripted
        for processor in scripted.processors:
            await processor.stop()
        await scripted.runner.cleanup()


def described(processor, given, origin=None):
    batch = Batch(Signal.LOGS, logs("x", resource=given).parts, origin or {})
    return dict(processor.process(batch).parts[0][0].attributes)


async def until(check):
    async with asyncio.timeout(30):
        while not check():
            await asyncio.sleep(0.02)


async def test_name_image_and_chosen_labels_are_added(docker):
    await docker.listen()
    processor = await docker.processor()
    assert described(processor, {"container.id": ID}) == {
        "container.id": ID,
        "container.name": "ior",
        "container.image.name": "registry.example:5000/hpc/ior",
        "container.image.tags": ("4.0",),
        "container.image.id": "sha256:77",
        "container.label.com.docker.compose.service": "bench",
    }
    assert described(processor, {"host.name": ID[:12]})["container.id"] == ID
    assert described(processor, {"container.id": "f" * 64}) == {"container.id": "f" * 64}


async def test_a_container_is_found_by_process_or_address(docker, tmp_path):
    (tmp_path / "42").mkdir()
    (tmp_path / "42/cgroup").write_text(f"0::/system.slice/docker-{ID}.scope\n")
    await docker.listen()
    ways = ["process.pid", "client.address"]
    processor = await docker.processor(match_by=ways, proc_path=str(tmp_path))
    assert described(processor, {"process.pid": 42})["container.name"] == "ior"
    assert "container.name" not in described(processor, {"process.pid": 42, "host.name": "other"})
    assert described(processor, {}, {"client.address": "192.0.2.5"})["container.name"] == "ior"


async def test_data_flows_while_docker_is_down_or_talks_nonsense(docker):
    processor, given = await docker.processor(refresh_interval="50ms"), {"container.id": ID}
    assert "not running" in processor.stats.last_error
    assert described(processor, given) == given
    await docker.listen()
    await until(lambda: "container.name" in described(processor, given))
    docker.containers, errors = [{"Id": 5}], processor.stats.errors["docker"]
    await until(lambda: processor.stats.errors["docker"] > errors)
    assert described(processor, given)["container.name"] == "ior"
