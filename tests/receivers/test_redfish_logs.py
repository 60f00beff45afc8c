"""Event logs, on a BMC that the test scripts: each entry once, whatever happens in between."""

import pytest
from aiohttp import web

from racktel.errors import RacktelError, TryAgain
from racktel.receivers.redfish.source import RedfishSource
from racktel.testing import build
from tests.log_records import records, until
from tests.receivers.test_redfish import Bmc

SERVICES = "/redfish/v1/Managers/1/LogServices"
ENTRIES = f"{SERVICES}/SEL/Entries"


class LoggingBmc(Bmc):
    page_size, newest_first, skip, only_links, passes, pages = 1000, False, "works", False, 0, 0

    def __init__(self):
        super().__init__()
        self.entries = []
        self.tree["/redfish/v1"] |= {"Managers": {"@odata.id": "/redfish/v1/Managers"}}
        self.tree |= {
            "/redfish/v1/Managers": {"Members": [{"@odata.id": "/redfish/v1/Managers/1"}]},
            "/redfish/v1/Managers/1": {"LogServices": {"@odata.id": SERVICES}},
            SERVICES: {"Members": [{"@odata.id": f"{SERVICES}/{n}"} for n in ("Gone", "SEL")]},
            f"{SERVICES}/Gone": {"Entries": {"@odata.id": f"{SERVICES}/Gone/Entries"}},
            f"{SERVICES}/SEL": {"Entries": {"@odata.id": ENTRIES}},
            ENTRIES: self.page,
        }

    def add(self, *messages, **fields):
        for message in map(str, messages):
            number = str(len(self.entries) + 1)
            entry = {"@odata.id": f"{ENTRIES}/{number}", "Id": number, "Message": message} | fields
            self.entries.append(entry)
            self.tree[entry["@odata.id"]] = entry

    def page(self, request):
        self.passes += not request.query
        self.pages += 1
        if "$skip" in request.query and self.skip == "refused":
            return web.Response(status=400)
        asked = request.query.get("$skip", 0) if self.skip == "works" else 0
        start = int(request.query.get("from", asked))
        members = (self.entries[::-1] if self.newest_first else self.entries)[start:]
        if self.only_links:
            members = [{"@odata.id": member["@odata.id"]} for member in members]
        body = {"Members": members[: self.page_size], "Members@odata.count": len(self.entries)}
        if len(members) > self.page_size:
            body["Members@odata.nextLink"] = f"{ENTRIES}?from={start + self.page_size}"
        return web.json_response(body)


@pytest.fixture
async def bmc(tmp_path, monkeypatch):
    monkeypatch.setenv("RACKTEL_STATE_DIR", str(tmp_path))
    bmc = await LoggingBmc().start()

    def source(**event_logs):
        settings = {"targets": [{"endpoint": bmc.url, "host": "n1"}]}
        built = build(RedfishSource, settings | {"event_logs": {"interval": "10ms"} | event_logs})
        built.context.outlet.accepts = lambda signal: signal == "logs"
        return built

    async def run(source):
        """Start it, let it make two whole passes and stop it. Returns the messages it sent."""
        await source.start()
        enough = bmc.passes + 4
        await until(lambda: bmc.passes >= enough)
        await source.stop()
        return [record.body for record in records(source)]

    bmc.source, bmc.run = source, run
    yield bmc
    await bmc.runner.cleanup()


async def test_the_record(bmc):
    created = "2024-08-08T18:48:07-05:00"
    bmc.add("Fan %1 at %2", MessageArgs=["F%2", 0], Severity="Critical", Created=created)
    bmc.add("", MessageId="X.1", Severity=None, Created="0000-00-00T00:00:00Z", Links=7)
    bmc.add("late", Created="9999-12-31T23:59:59+00:00", MessageArgs="odd", SensorNumber=[1])
    assert await bmc.run(source := bmc.source()) == ["Fan F%2 at 0", "X.1", "late"]
    first, *others = records(source)
    assert (first.time_ns, first.severity) == (1723160887 * 10**9, (21, "Critical"))
    assert first.attributes["redfish.log"] == "Managers/1/LogServices/SEL"
    assert first.resource["host.name"] == "n1" and [one.time_ns for one in others] == [0, 0]
    assert all(batch.signal == "logs" for batch in source.context.outlet.batches)


@pytest.mark.parametrize("only_links", [False, True])
async def test_once_across_restarts_refusals_and_clearing(bmc, only_links):
    bmc.only_links = only_links
    bmc.add("a", "b")
    refused = bmc.source()
    refused.context.outlet.refusal = TryAgain("the queue is full")
    assert await bmc.run(refused) == []
    assert await bmc.run(bmc.source()) == ["a", "b"]
    bmc.entries[0]["Resolved"] = True
    kept, bmc.entries = bmc.entries, []  # as while a BMC restarts
    assert await bmc.run(bmc.source()) == []
    bmc.entries = kept
    bmc.add("c")
    assert await bmc.run(bmc.source()) == ["c"]
    bmc.entries = []
    bmc.add("cleared", "d")
    assert await bmc.run(bmc.source()) == ["cleared", "d"]


@pytest.mark.parametrize("newest_first", [False, True])
async def test_of_a_long_log_only_the_newest_pages_are_read(bmc, newest_first):
    bmc.newest_first, bmc.page_size = newest_first, 5
    bmc.add(*range(500))
    assert await bmc.run(first := bmc.source(max_entries=20)) == list(map(str, range(480, 500)))
    assert first.stats.errors["log_too_long"] == 1
    bmc.add(*range(500, 512))
    assert await bmc.run(bmc.source(max_entries=40)) == list(map(str, range(500, 512)))
    bmc.pages = bmc.passes = 0
    assert await bmc.run(bmc.source(max_entries=20)) == [] and bmc.pages <= 2 * bmc.passes + 1


@pytest.mark.parametrize("skip", ["ignored", "refused"])
async def test_without_skip_all_pages_are_read(bmc, skip):
    bmc.skip, bmc.page_size = skip, 10
    bmc.add(*range(45))
    assert await bmc.run(bmc.source(max_entries=20)) == list(map(str, range(45)))


async def test_position_files_that_cannot_be_used(bmc, tmp_path):
    bmc.add("a")
    await bmc.run(bmc.source())
    (saved,) = (tmp_path / "redfish").iterdir()
    saved.write_text('{"version": 1, "logs"')
    assert await bmc.run(source := bmc.source()) == ["a"] and source.stats.errors["position"] == 1
    saved.write_text('{"version": 2}')
    await (source := bmc.source()).start()
    await until(lambda: "another version" in source.stats.last_error)
    await source.stop()
    assert not records(source) and saved.read_text() == '{"version": 2}'
    with pytest.raises(RacktelError, match="RACKTEL_STATE_DIR"):
        await bmc.source(directory=str(saved)).start()
