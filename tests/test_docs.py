"""The manual's examples, commands and links."""

import os
import re
import shlex

import click
import pytest

from racktel import registry
from racktel.cli.main import main
from racktel.config import document
from racktel.config.load import load_config, load_receivers, read_configs
from tests.support import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(*languages):
    for page in PAGES:
        text = page.read_text()
        for found in re.finditer(r"^( *)```(\w*)\n(.*?)^ *```", text, re.S | re.M):
            if found[2] in languages:
                body = re.sub(f"^{found[1]}", "", found[3], flags=re.M)
                yield pytest.param(
                    body, id=f"{page.name}:{text.count(chr(10), 0, found.start()) + 1}"
                )


@pytest.mark.parametrize("text", [*blocks("yaml")])
def test_configuration_examples_load(text, monkeypatch):
    """A first line `# over: TIER` merges the example over that tier, as `racktel run` would."""
    over = re.match(r"# over: (\w+)", text)
    example = document.parse_document(text, "example")
    if over:
        example = document.merge(read_configs([over[1]]), example)
    if not example.content.keys() <= {*registry.SECTIONS, "service"}:
        pytest.skip("another program's configuration")
    for name in re.findall(r"\$\{env:(\w+)\}", text):
        monkeypatch.setenv(name, "user:example")
    monkeypatch.setenv("RACKTEL_CLUSTER", "https://collector:4338")
    monkeypatch.setattr(document, "read_text", lambda path, limit: "example")
    if over or {"service", "receivers", "exporters"} <= example.content.keys():
        assert load_config(example).pipelines
    else:
        assert isinstance(load_receivers(example), list)  # it checks every component defined


@pytest.mark.parametrize("text", [*blocks("sh", "console", "bash")])
def test_commands_and_options_exist(text):
    for line in text.replace("\\\n", " ").splitlines():
        if found := re.match(r"(?:\$ |sudo |\w+=\S+ +)*(?:\S*/)?racktel +(.*?)( [|>&] .*)?$", line):
            command, words = main, shlex.split(found[1], comments=True)
            while isinstance(command, click.Group) and words and not words[0].startswith("-"):
                command = command.get_command(click.Context(command), words.pop(0))
                assert command, line
            command.make_parser(click.Context(command)).parse_args(words)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#\s]+)", page.read_text())
    assert [target for target in targets if not os.path.exists(page.parent / target)] == []
