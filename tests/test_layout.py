"""The rules of the source tree that import-linter cannot hold."""

import ast
import importlib
import subprocess
import sys
import tomllib
from collections import Counter

import pytest

from racktel import api
from racktel.moved import MOVED
from tests.support import ROOT

TREES = {
    path.relative_to(ROOT): ast.parse(path.read_text())
    for top in ("racktel", "receivers")
    for path in (ROOT / top).rglob("*.py")
}
COMPONENTS = "receivers/", "racktel/processors/", "racktel/exporters/", "racktel/extensions/"


def imports(*folders):
    """(file, module, name) of each `from racktel... import name`."""
    for path, tree in TREES.items():
        for node in ast.walk(tree) if str(path).startswith(folders) else ():
            if isinstance(node, ast.ImportFrom) and (node.module or "").startswith("racktel"):
                yield from ((str(path), node.module, alias.name) for alias in node.names)


def test_one_class_name_means_one_thing():
    nodes = (node for tree in TREES.values() for node in tree.body)
    names = Counter(n.name for n in nodes if isinstance(n, ast.ClassDef) and n.name[0] != "_")
    released_twice = {"Histogram", "Stats"}
    assert {name for name, count in names.items() if count > 1} == released_twice


def test_components_take_from_the_api_what_it_offers():
    assert [
        (path, name)
        for path, module, name in imports(*COMPONENTS)
        if name in api.__all__
        and module != "racktel.api"
        and getattr(importlib.import_module(module), name) is getattr(api, name)
    ] == []


def test_nothing_uses_an_old_path_or_reaches_up_to_a_receiver():
    old = {f"racktel.{path}" for path in MOVED}
    found = imports("racktel/", "receivers/")
    assert [path for path, module, name in found if old & {module, f"{module}.{name}"}] == []
    assert [path for path, module, _ in imports("racktel/") if ".receivers" in module] == []


def test_the_api_loads_only_what_is_asked_for():
    code = "from racktel.api import Processor; import sys; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert {"aiohttp", "numpy", "sqlalchemy", "grpc"}.isdisjoint(loaded)
    assert all(getattr(api, name) for name in api.__all__)


@pytest.mark.parametrize("old", MOVED)
def test_an_old_path_offers_what_its_new_homes_define(old):
    module = importlib.import_module(f"racktel.{old}")
    for home in (importlib.import_module(f"racktel.{new}") for new in MOVED[old].split()):
        own = {k: v for k, v in vars(home).items() if getattr(v, "__module__", "") == home.__name__}
        assert {name: getattr(module, name) for name in own} == own


def test_every_package_goes_into_the_wheel():
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    folders = {
        ".".join(path.parent.parts).replace("receivers", "racktel.receivers") for path in TREES
    }
    assert folders <= set(listed)
