"""Tests on real systemd and real Kubernetes. Each host starts once, for the tests in its folder.

RACKTEL_TEST_HOSTS chooses them: `core`, or `all` to add those marked `thorough`.
"""

import os
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.conformance.engine import copy_project, private_engine, run
from tests.conformance.hosts.host import RELEASE
from tests.support import ROOT, shared, unavailable


def pytest_collection_modifyitems(items):
    wanted = os.environ.get("RACKTEL_TEST_HOSTS")
    for item in items:
        if item.path.is_relative_to(Path(__file__).parent):
            item.add_marker(pytest.mark.timeout(1800))
            if not (wanted == "all" or (wanted and not item.get_closest_marker("thorough"))):
                item.add_marker(pytest.mark.skip(reason="`make test-hosts` runs it"))


@pytest.fixture(scope="session")
def hosts_prepared():
    """A future. These downloads run beside those of the project's wheels."""
    test_host = shared("docker", "test-host")
    if os.geteuid():
        unavailable("root, for a private Docker engine")
    with ThreadPoolExecutor() as pool:
        yield pool.submit(run, test_host, "prepare")


@pytest.fixture(scope="session")
def project(hosts_prepared, tmp_path_factory):
    """This tree with its wheels, and the release's in the folder `release`."""
    folder = tmp_path_factory.mktemp("project")
    copy_project(folder)
    archive = folder / "release.tar"
    if subprocess.run(["git", "archive", "-o", archive, RELEASE], cwd=ROOT).returncode:
        unavailable(f"the commit {RELEASE}")
    (folder / "release").mkdir()
    run("tar", "-xf", archive, "-C", folder / "release", "--exclude=tests")
    archive.unlink()
    folder.chmod(0o755)
    return folder


@pytest.fixture(scope="session")
def engine(project, hosts_prepared):  # downloads come first: the engine's network has no way out
    hosts_prepared.result()
    with private_engine() as environment:
        yield environment


@pytest.fixture(scope="session")
def chores(engine):
    """Calls a function in the background, to clean up while the next tests run."""
    started = []
    with ThreadPoolExecutor(1) as pool:
        yield lambda *call, **options: started.append(pool.submit(*call, **options))
    for chore in started:
        chore.result()
