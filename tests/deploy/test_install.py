"""racktel as its users get it: a wheel, installed outside the checkout."""

import re
import shutil
import subprocess
import sys
import zipfile

import pytest

from racktel import __version__
from tests.support import ROOT

pytestmark = pytest.mark.timeout(600)

PACKAGES = {
    "racktel": "racktel",
    "receivers": "racktel/receivers",
    "pipelines": "racktel/pipelines",
}


def run(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    source = tmp_path_factory.mktemp("source")
    for folder in PACKAGES:
        shutil.copytree(
            ROOT / folder, source / folder, ignore=shutil.ignore_patterns("__pycache__")
        )
    for name in "pyproject.toml", "README.md", "LICENSE":
        shutil.copy(ROOT / name, source)
    run(sys.executable, "-m", "build", "--wheel", "--no-isolation", "-o", source, source)
    [built] = source.glob("*-py3-none-any.whl")
    return built


@pytest.fixture(scope="module")
def installed(wheel, tmp_path_factory):
    """The bin folder of a new environment that has no extras."""
    folder = tmp_path_factory.mktemp("environment")
    run(sys.executable, "-m", "venv", folder)
    install = [folder / "bin/pip", "install", "--no-compile", "-c", ROOT / "constraints.txt"]
    run(*install, wheel, "pytest")
    return folder / "bin"


def test_the_wheel_holds_the_whole_tree(wheel):
    expected = {
        f"{package}/{path.relative_to(wheel.parent / folder)}"
        for folder, package in PACKAGES.items()
        for path in (wheel.parent / folder).rglob("*")
        if path.is_file() and "__pycache__" not in path.parts
    }
    assert {
        name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info" not in name
    } == expected


def test_the_tiers_and_commands_work_from_any_folder(installed, tmp_path):
    racktel = installed / "racktel"
    assert run(racktel, "--version", cwd=tmp_path) == f"racktel {__version__}\n"
    for tier in "sidecar", "node", "cluster":
        assert "valid" in run(racktel, "validate", tier, cwd=tmp_path)
    for command in re.findall(
        r"^  (\w+)  ", run(racktel, "--help").partition("Commands:")[2], re.M
    ):
        assert "racktel " + command in run(racktel, command, "--help").partition("Example")[2], (
            command
        )
    words = {"_RACKTEL_COMPLETE": "bash_complete", "COMP_WORDS": "racktel va", "COMP_CWORD": "1"}
    assert run(racktel, env=words) == "plain,validate\n"


def test_a_missing_extra_is_one_line_that_says_what_to_install(installed, tmp_path):
    (tmp_path / "c.yaml").write_text("exporters: {mqtt: }")
    done = subprocess.run(
        [installed / "racktel", "validate", "c.yaml"], capture_output=True, cwd=tmp_path
    )
    [line] = done.stderr.decode().splitlines()
    assert done.returncode == 2 and "pip install 'racktel[mqtt]'" in line


def test_the_manuals_examples_install_pass_their_tests_and_run(installed, tmp_path):
    shutil.copytree(ROOT / "docs/examples", tmp_path, dirs_exist_ok=True)
    assert len((tmp_path / "spool_source.py").read_text().splitlines()) < 50
    run(installed / "pip", "install", tmp_path)
    assert "3 passed" in run(installed / "pytest", cwd=tmp_path)
    (tmp_path / "c.yaml").write_text(f"receivers: {{spool: {{folder: {installed}}}}}")
    output = run(installed / "racktel", "collect", tmp_path / "c.yaml", cwd="/")
    assert re.search(rf"spool.files +{len(list(installed.iterdir()))} ", output)
