"""The portal, on the demo's simulated jobs, through HTTP and in Chromium."""

import base64
import json
import time
import urllib.error
import urllib.request
from dataclasses import replace

import pytest

from racktel.demo import jobs as simulated
from racktel.errors import ConfigError
from racktel.extensions.portal import Portal
from racktel.jobs.portal import render
from racktel.jobs.portal.views import Views
from racktel.jobs.store import JobStore
from racktel.testing import build
from tests.support import free_port, racktel

HOSTILE = '<img src=x onerror="alert(1)">&amp; {{7*7}}'


@pytest.fixture(scope="module")
def database(tmp_path_factory):
    path, now = tmp_path_factory.mktemp("portal") / "jobs.db", float(int(time.time()))
    with pytest.MonkeyPatch.context() as patch, JobStore(str(path)) as store:
        patch.setitem(simulated.JOBS, "7008", simulated.DemoJob(HOSTILE, 1, 10, 5))
        cluster = simulated.Cluster(now)
        for minute in range(-45, 1):
            store.add_batch(cluster.sample(now + 60 * minute))
        store.settle()
    return str(path)


@pytest.fixture
def portal(processes, database):
    def portal(extensions=None, **settings):
        address = f"127.0.0.1:{free_port()}"
        extensions = (extensions or {}) | {
            "portal": {"endpoint": address, "url": database, **settings}
        }
        pipelines = {"logs": {"receivers": ["otlp"], "exporters": ["debug"]}}
        config = {"receivers": {"otlp": {"protocols": {"http": {"endpoint": "127.0.0.1:0"}}}}}
        config |= {"exporters": {"debug": None}, "extensions": extensions}
        config["service"] = {"pipelines": pipelines, "extensions": list(extensions)}
        processes.racktel(json.dumps(config) + "\n")
        return f"http://{address}"

    return portal


def get(url, headers=None):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        reply = opener.open(urllib.request.Request(url, headers=headers or {}))
    except urllib.error.HTTPError as error:
        reply = error
    with reply:
        body = reply.read().decode()
        return reply.status, json.loads(body) if "json" in reply.headers["Content-Type"] else body


def ids(url, headers=None):
    return sorted(job["id"] for job in get(url, headers)[1]["jobs"])


def test_the_api_searches_and_names_mistakes(portal):
    api = f"{portal()}/api"
    assert ids(f"{api}/jobs?state=running") == ["7001", "7003", "7004"]
    assert ids(f"{api}/jobs?findings=1") == ["7002", "7003", "7004", "7005", "7006"]
    assert (
        ids(f"{api}/jobs?metric=nodes&min=5") == ids(f"{api}/jobs?min_nodes=5") == ["7003", "7005"]
    )
    assert ids(f"{api}/jobs?q=sim601") == ids(f"{api}/host/sim601") == ["7006"]
    assert ids(f"{api}/jobs?user=%27%20OR%201=1--") == []
    job = get(f"{api}/job/7002")[1]
    finding = job["job"]["findings"][0]
    assert (finding["code"], finding["severity"]) == ("idle_nodes", "critical")
    assert job["timelines"]["cpu"]["values"][0][5] == pytest.approx(59, abs=2)
    assert get(f"{api}/overview")[1]["running"] == 3
    for query, cause in ("since=soon", "date"), ("min_x=1", "no metric"), ("page=1e9", "page"):
        status, body = get(f"{api}/jobs?{query}")
        assert status == 400 and cause in body["error"]
    assert get(f"{api}/jobs", {"Host": "rebound.example"})[0] == 403


def test_users_see_their_own_jobs_and_administrators_all(portal):
    logins = {"basicauth": {"htpasswd": {"inline": "sim-user1:a\nadmin:b"}}}
    url = portal(logins, auth={"authenticator": "basicauth"}, administrators=["admin"])
    user, admin = (
        {"Authorization": "Basic " + base64.b64encode(login).decode()}
        for login in (b"sim-user1:a", b"admin:b")
    )
    assert get(url)[0] == 401 and len(ids(f"{url}/api/jobs", admin)) == 8
    own = ids(f"{url}/api/jobs?user=sim-user1", admin)
    assert ids(f"{url}/api/jobs", user) == own and "7001" not in own
    for path in "jobs?user=sim-user2", "jobs?q=7001", "host/sim101":
        assert ids(f"{url}/api/{path}", user) == []
    assert [get(f"{url}/job/{id}", user)[0] for id in (own[0], "7001")] == [200, 404]
    assert get(f"{url}/api/overview", user)[1]["jobs"] == len(own)


def test_a_proxys_header_is_believed_only_from_the_proxy(portal):
    header = {"X-User": "sim-user2"}
    url = portal(user_header="X-User")
    assert "7001" in ids(f"{url}/api/jobs", header) and get(url)[0] == 403
    assert get(portal(user_header="X-User", trusted_proxies=["127.0.0.9"]), header)[0] == 403
    with pytest.raises(ConfigError, match="beyond loopback"):
        build(Portal, {"endpoint": "0.0.0.0:8080"})


def test_administrators_without_a_login_would_be_everyone():
    with pytest.raises(ConfigError, match="all visitors"):
        build(Portal, {"administrators": ["root"]})


def test_a_time_outside_the_calendar_does_not_cost_the_list(database):
    with JobStore(database) as store:
        view = Views(store, None).jobs({})
    view.data["jobs"][0] = replace(view.data["jobs"][0], start=1e15)
    assert b"7001" in render.html(view, "./", {}, "")


def test_odd_addresses_get_an_answer_and_never_anothers_job(portal):
    url, nobody = portal(user_header="X-User"), {"X-User": "nobody"}
    for page in "/", "/api/", "/api/jobs/", "/overview/":
        assert get(url + page, nobody)[0] == 200
    owner = get(url + "/api/overview", nobody)[1]
    assert (owner["jobs"], owner["running"]) == (0, 0)
    terms = "q=7001", "user=%25", "since=0001-01-01", "until=9999-12-31", "min_nodes=-1e308"
    for term in *terms, "page=1.5", "order=-", "metric=%ff&min=1", "host=%00", "id=7001":
        status, body = get(f"{url}/api/jobs?{term}", nobody)
        assert status == 400 or (status, body["jobs"], body["histograms"]) == (200, [], []), term
    for page in "job/7001", "job/7001/", "job/7001?run=1", "job/%20", "job/7001?user=":
        assert get(f"{url}/{page}", nobody)[0] == 404, page


ROUTES = ["", "jobs", "jobs?q=7001", "job/7001", "host/sim101", "overview"]
ROUTES += [f"api/{route}" for route in ROUTES]


def logged_in(login):
    return {"Authorization": "Basic " + base64.b64encode(f"{login}:secret".encode()).decode()}


@pytest.mark.parametrize("proxy", ["127.0.0.1", "127.0.0.9"])
def test_on_no_page_does_a_header_win_over_a_login_or_count_from_a_stranger(portal, proxy):
    logins = {"basicauth": {"htpasswd": {"inline": "sim-user1:secret\nproxy:secret"}}}
    rule = {"user_header": "X-User", "trusted_proxies": [proxy], "proxy_logins": ["proxy"]}
    url = portal(logins, auth={"authenticator": "basicauth"}, administrators=["admin"], **rule)
    user, claim = logged_in("sim-user1"), {"X-User": "admin"}
    for route in ROUTES:
        page = f"{url}/{route}"
        status, body = get(page, user | claim)
        assert status == (404 if "job/" in route else 200) and "sim-user2" not in str(body), route
        assert get(page, claim)[0] == 401 and get(page, logged_in("proxy"))[0] == 403
        status, body = get(page, logged_in("proxy") | claim)
        assert status == (200 if proxy == "127.0.0.1" else 403), route
        assert ("sim-user2" in str(body)) == (status == 200 and "overview" not in route), route
    assert get(f"{url}/api/overview", user | claim)[1]["jobs"] == len(ids(f"{url}/api/jobs", user))


def test_a_proxy_that_signs_in_as_an_administrator_lends_that_to_no_visitor(portal):
    logins = {"basicauth": {"htpasswd": {"inline": "admin:secret"}}}
    rule = {"user_header": "X-User", "administrators": ["admin"]}
    url = portal(logins, auth={"authenticator": "basicauth"}, **rule)
    for route in ROUTES:
        status, body = get(f"{url}/{route}", logged_in("admin") | {"X-User": "sim-user1"})
        assert status == 403 and "`proxy_logins`" in str(body), route
    for own in {}, {"X-User": "admin"}:
        assert "7001" in ids(f"{url}/api/jobs", logged_in("admin") | own)


@pytest.mark.parametrize("listed", [[], ["proxy"]])
def test_validate_says_when_the_proxys_login_is_not_listed(tmp_path, listed):
    both = {"auth": {"authenticator": "basicauth"}, "user_header": "X-User", "proxy_logins": listed}
    extensions = {"basicauth": {"htpasswd": {"inline": "proxy:secret"}}, "portal": both}
    overlay = {"extensions": extensions, "service": {"extensions": ["file_storage", *extensions]}}
    (tmp_path / "portal.yaml").write_text(json.dumps(overlay))
    done = racktel("validate", "cluster", tmp_path / "portal.yaml")
    assert done.returncode == 0 and ("`proxy_logins`" in done.stderr) == (not listed)
