"""The manual's examples, commands and links."""

import os
import re
import shlex

import click
import pytest

from racktel import api, testing
from racktel.cli.main import main
from racktel.config import document
from racktel.engine.loading import built_in_configs, load_config, load_receivers, read_configs
from racktel.system import registry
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


def help_texts(command, name="racktel"):
    # What follows two spaces explains the example.
    yield pytest.param(re.sub(r"(?<=\S)  .*", "", command.help), id=name)
    if isinstance(command, click.Group):
        context = click.Context(command)
        for word in command.list_commands(context):
            yield from help_texts(command.get_command(context, word), f"{name} {word}")


def indented_blocks():
    for page in PAGES:
        lines = re.findall(r"^ {4,}(?:\w+=\S+ +)*racktel .*", page.read_text(), re.M)
        if lines:
            yield pytest.param("\n".join(lines), id=page.name)


@pytest.mark.parametrize(
    "text", [*blocks("sh", "console", "bash"), *indented_blocks(), *help_texts(main)]
)
def test_commands_and_options_exist(text):
    pattern = r" *(?:\$ |sudo |\w+=\S+ +)*(?:\S*/)?racktel +(.*?)( [|>&] .*)?$"
    for line in text.replace("\\\n", " ").splitlines():
        if found := re.match(pattern, line):
            command, words = main, shlex.split(found[1], comments=True)
            while isinstance(command, click.Group) and words and not words[0].startswith("-"):
                command = command.get_command(click.Context(command), words.pop(0))
                assert command, line
            command.make_parser(click.Context(command)).parse_args(words)


def test_every_variable_of_the_tiers_is_in_the_manual():
    tiers = [read_configs([tier]) for tier in built_in_configs()]
    used = {name for tier in tiers for name in document.variables(tier)}
    assert used <= set(re.findall(r"RACKTEL_\w+", (ROOT / "docs/tiers.md").read_text()))
    assert "RACKTEL_CLUSTER" in used


def test_every_public_name_is_in_the_manual():
    page = (ROOT / "docs/writing-a-source.md").read_text()
    code = set(re.findall(r"\w+", " ".join(re.findall(r"`+([^`]+)`+", page))))
    assert {*api.__all__, *testing.__all__} - code == set()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#\s]+)", page.read_text())
    assert [target for target in targets if not os.path.exists(page.parent / target)] == []
