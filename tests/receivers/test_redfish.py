"""Quirks for which there is no captured tree, on a BMC that the test scripts."""

import json
import ssl

import pytest
import trustme
from aiohttp import web

from racktel.demo import bmc_tree
from racktel.errors import BadData, ConfigError
from racktel.health.hardware import _bmc_faults
from racktel.model.points import points
from racktel.receivers.redfish.settings import parse_targets
from racktel.receivers.redfish.source import RedfishSource
from racktel.testing import build, value

THERMAL, POWER = "/redfish/v1/Chassis/1/Thermal", "/redfish/v1/Chassis/1/Power"
CELSIUS = "redfish_thermal_temperatures_reading_celsius"


class Bmc:
    def __init__(self):
        self.tree, self.requests = bmc_tree.resources(), []

    async def start(self, host="127.0.0.1", context=None):
        self.runner = web.ServerRunner(web.Server(self.handle))
        await self.runner.setup()
        await web.TCPSite(self.runner, host, 0, ssl_context=context).start()
        self.url = f"http{'s' if context else ''}://{host}:{self.runner.addresses[0][1]}"
        return self

    async def handle(self, request):
        self.requests.append(request)
        body = self.tree.get(request.path.rstrip("/"))
        if callable(body):
            return body(request)
        return web.json_response(body or {}, status=200 if body else 404)


@pytest.fixture
async def world():
    class World:
        bmcs, sources = [], []

        async def bmc(self, *arguments):
            self.bmcs.append(await Bmc().start(*arguments))
            return self.bmcs[-1]

        def source(self, *bmcs, **settings):
            targets = [{"endpoint": bmc.url} for bmc in bmcs]
            login = {"username": "root", "password": "hush"}
            self.sources.append(build(RedfishSource, {"targets": targets, **login, **settings}))
            return self.sources[-1]

    world = World()
    yield world
    for source in world.sources:
        await source.close()
    for bmc in world.bmcs:
        await bmc.runner.cleanup()


async def read(source):
    return [point for point in points(await source.poll_now()) if point.value is not None]


async def test_odd_values(world):
    bmc = await world.bmc()
    readings = ["11.900", -47, "N/A", "", "nan", True, None]
    thermal = [{"MemberID": n, "Name": "t", "ReadingCelsius": v} for n, v in enumerate(readings)]
    thermal[0] |= {"UpperThresholdCritical": 0, "UpperThresholdFatal": 255}
    thermal[1] |= {"Status": {"Health": "Enabled"}}
    thermal[6] |= {"Status": {"State": "Enabled", "Health": "Critical"}}
    thermal += [{"MemberId": 9, "ReadingCelsius": 0, "Status": {"State": "Absent"}}, "junk"]
    text = json.dumps({"Temperatures": thermal}).replace('"t"', '"t\r"')
    bmc.tree[THERMAL] = lambda _: web.Response(text=text)
    control = {"PowerConsumedWatts": 99, "PowerMetrics": {"IntervalInMin": 0.08}}
    bmc.tree[POWER] = {"PowerControl": control}
    found = await read(world.source(bmc))
    assert [p.value for p in found if "thermal" in p.metric.name] == [11.9, -47]
    assert value(found, "redfish.health", kind="temperature") == 2
    assert value(found, "redfish_power_powercontrol_interval_in_min") == 0.08
    assert value(found, "redfish.system.powered") == 1


async def test_ilo4_fans(world):
    def thermal(request):
        speed = {} if "OData-Version" in request.headers else {"CurrentReading": 0}
        return web.json_response({"Fans": [{"FanName": "Fan 1", "Units": "Percent", **speed}]})

    bmc = await world.bmc()
    bmc.tree[THERMAL] = thermal
    source = world.source(bmc)
    for _ in range(2):
        assert value(await read(source), "redfish_thermal_fans_reading_percent", name="Fan 1") == 0


async def test_credentials_never_go_to_another_host(world):
    bmc, other = await world.bmc(), await world.bmc("127.0.0.2")
    away = other.url + THERMAL
    bmc.tree["/redfish/v1"]["Links"] = {"Sessions": {"@odata.id": away}}
    links = away, away.removeprefix("http:"), away.replace("//", "//127.0.0.1@")
    bmc.tree["/redfish/v1/Chassis"]["Members"] += [{"@odata.id": link} for link in links]
    bmc.tree[POWER] = lambda _: web.Response(status=307, headers={"Location": away})
    found = await read(world.source(bmc))
    assert other.requests == [] and value(found, CELSIUS, member_id="2") > 0


async def test_a_bad_resource_or_bmc_costs_only_itself(world):
    good, busy = await world.bmc(), await world.bmc()
    source = world.source(good, busy)
    await read(source)
    good.tree[POWER] = lambda _: web.Response(text="<html>")
    busy.tree[THERMAL] = lambda _: web.Response(status=503, headers={"Retry-After": "30"})
    await read(source)
    asked = len(busy.requests)
    found = await read(source)
    assert [value(found, "racktel.source.up", target=bmc.url) for bmc in (good, busy)] == [1, 0]
    assert value(found, CELSIUS, member_id="2") > 0 and len(busy.requests) == asked


async def test_a_403_for_a_dead_token_brings_one_new_login(world):
    bmc, tokens = await world.bmc(), []

    def login(request):
        tokens.append(f"t{len(tokens)}")
        body = {"@odata.id": "/session"}
        return web.json_response(body, status=201, headers={"X-Auth-Token": tokens[-1]})

    def guarded(body):
        return lambda request: web.json_response(
            body, status=200 if request.headers.get("X-Auth-Token") == tokens[-1] else 403
        )

    bmc.tree["/redfish/v1"]["Links"] = {"Sessions": {"@odata.id": "/redfish/v1/Sessions"}}
    bmc.tree |= {"/redfish/v1/Sessions": login, "/session": guarded({})}
    bmc.tree |= {path: guarded(bmc.tree[path]) for path in (THERMAL, POWER)}
    source = world.source(bmc)
    await read(source)
    tokens.append("the BMC restarted")
    assert value(await read(source), CELSIUS, member_id="2") > 0 and len(tokens) == 3


async def test_certificates_are_verified_unless_told_otherwise(world, tmp_path, caplog):
    authority, context = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    bmc = await world.bmc("127.0.0.1", context)
    old = {"insecure_skip_verify": True, "min_version": "1.0"}
    for tls, up in ({}, 0), ({"ca_file": str(tmp_path / "ca.pem")}, 1), (old, 1):
        assert value(await read(world.source(bmc, tls=tls)), "racktel.source.up") == up
    assert "tls.ca_file" in caplog.text and "hush" not in caplog.text


async def test_the_targets_file_is_read_again_and_a_bad_one_changes_nothing(world, tmp_path):
    first, second, path = await world.bmc(), await world.bmc(), tmp_path / "bmcs.csv"
    path.write_text(f"{first.url} n1\n")
    source = world.source(targets_file=str(path))

    async def hosts():
        return {p.resource["host.name"] for p in await read(source) if p.metric.name == CELSIUS}

    assert await hosts() == {"n1"}
    path.write_bytes(f'\ufeffOur BMCs\r\nendpoint;host\r\n\r\n"{second.url}";n2\r\n'.encode())
    assert await hosts() == {"n2"}
    path.write_text("bmc1 n1\n")
    assert await hosts() == {"n2"} and "bmcs.csv:1" in source.stats.last_error


def test_ranges_pair_bmcs_with_hosts():
    [target] = parse_targets("https://bmc[08-09,12], n[1-3] # rack 1", "f")
    assert target.pairs()[1:] == [("https://bmc09", "n2"), ("https://bmc12", "n3")]
    with pytest.raises(BadData, match="f:1: .*2 BMCs, and `host` 1"):
        parse_targets("https://bmc[1-2] n1", "f")
    with pytest.raises(ConfigError, match="more than 20,000"):
        build(RedfishSource, {"targets": [{"endpoint": "https://bmc[1-99999999]"}]})


SYSTEM = "/redfish/v1/Systems/1"
WATTS = "redfish_power_powercontrol_power_consumed_watts"


def link(path):
    return {"@odata.id": path}


def status(health="OK", **more):
    return {"Status": {"State": "Enabled", "Health": health, **more}}


def add_part(bmc, owner, collection, body):
    path = f"{owner}/{collection}"
    bmc.tree[owner][collection] = link(path)
    bmc.tree |= {path: {"Members": [link(f"{path}/0")]}, f"{path}/0": body}
    return f"{path}/0"


async def test_a_degraded_part_is_found_and_named(world):
    bmc = await world.bmc()
    bmc.tree[SYSTEM] |= status(HealthRollup="Critical")
    controllers = {"StorageControllers": [{"Name": "cache", **status("Warning")}]}
    storage = add_part(bmc, SYSTEM, "Storage", {"Name": "raid", **status(), **controllers})
    add_part(bmc, storage, "Volumes", {"Name": "mirror", **status("Warning")})
    bmc.tree[storage]["Drives"] = [link("/gone"), link("/worn"), link("/well")]
    bmc.tree["/worn"] = {"Name": "worn", "FailurePredicted": True, **status()}
    bmc.tree["/well"] = {"Name": "well", "FailurePredicted": False, **status()}
    card = add_part(bmc, SYSTEM, "PCIeDevices", {"Name": "card", **status(HealthRollup="Critical")})
    function = add_part(bmc, card, "PCIeFunctions", {"Name": "function", **status("Critical")})
    bmc.tree[function]["Links"] = {"PCIeDevices": [link(card)]}
    bmc.tree[POWER]["Redundancy"] = [{"Name": "feeds", **status("Warning")}]
    found = await read(world.source(bmc))
    unwell = [p for p in found if p.metric.name == "redfish.health" and p.value]
    assert {p.attributes["name"]: p.value for p in unwell} == {
        **dict.fromkeys(("cache", "mirror", "worn", "feeds"), 1),
        **dict.fromkeys((bmc.tree[SYSTEM]["Name"], "card", "function"), 2),
    }
    assert [value(found, "redfish.failure_predicted", name=n) for n in ("worn", "well")] == [1, 0]
    said = {part.split("/")[0]: state for part, _, state, *_ in _bmc_faults(found)}
    assert (said["worn"], said["mirror"]) == ("Failing", "Unhealthy") and "well" not in said


@pytest.mark.parametrize(
    "control, watts",
    [
        ({"PowerConsumedWatts": 0, "PowerMetrics": {"MaxConsumedWatts": 0}}, []),
        ({"PowerConsumedWatts": 0, "PowerCapacityWatts": 0}, []),
        ({"PowerConsumedWatts": 65535}, []),
        ({"PowerConsumedWatts": 0, "PowerMetrics": {"MaxConsumedWatts": 300}}, [0, 300]),
    ],
)
async def test_zero_watts_needs_a_meter(world, control, watts):
    bmc = await world.bmc()
    supply = {"PowerInputWatts": 0, "LineInputVoltage": 0, **status()}
    bmc.tree[POWER] = {"PowerControl": [control], "PowerSupplies": [supply]}
    found = await read(world.source(bmc))
    assert sorted(p.value for p in found if p.metric.name.endswith("_watts")) == watts
    assert value(found, "redfish.health", kind="power_supply") == 0


async def test_the_excerpts_on_parts_are_polled(world):
    bmc = await world.bmc()
    for name, degrees in ("Processors", 57), ("Memory", 41):
        add_part(bmc, SYSTEM, name, {"Name": name, "EnvironmentMetrics": link(f"/{name}")})
        bmc.tree[f"/{name}"] = {"TemperatureCelsius": {"Reading": degrees}}
    bmc.tree["/Processors"]["PowerWatts"] = {"Reading": 95, "DataSourceUri": "/gone"}
    source = world.source(bmc)
    assert value(await read(source), CELSIUS, name="Memory") == 41
    bmc.tree["/Processors"]["TemperatureCelsius"]["Reading"] = 58
    found = await read(source)
    assert value(found, CELSIUS, name="Processors") == 58 and value(found, WATTS) > 300
    assert value(found, "redfish_component_power_consumed_watts", name="Processors") == 95


async def test_a_bad_line_of_the_targets_file_costs_only_itself(world, tmp_path):
    bmc, path = await world.bmc(), tmp_path / "bmcs"
    path.write_text(f"https://bmc[2-1]\n{bmc.url} n1\n")
    source = world.source(targets_file=str(path))
    assert "bmcs:1" in source.stats.last_error
    assert value(await read(source), "racktel.source.up") == 1


@pytest.mark.parametrize(
    "text",
    [
        'Our BMCs\nRack,Host,Notes,Endpoint\nr1,n[1,3],"old, slow",https://bmc[1,3]\n,,,\n',
        "```\nn[1,3] https://bmc[1,3]\n```\n",
    ],
)
def test_an_inventory_may_have_other_columns_in_any_order(text):
    [target] = parse_targets(text, "f")
    assert target.pairs() == [("https://bmc1", "n1"), ("https://bmc3", "n3")]
