"""Formulas, group files and `racktel likwid eval`."""

import contextlib
import json
import random
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner

from racktel.errors import BadData, ConfigError
from racktel.receivers.likwid.cli import likwid
from racktel.receivers.likwid.formula import Formula
from racktel.receivers.likwid.groups import parse_group, read_group
from racktel.receivers.likwid.plan import group_set
from tests.support import racktel, unavailable

VARIABLES = {"a": np.array([6.0, 0.0]), "b": 2.0, "C0:STATE=0x3F": 5.0}
GROUP = "SHORT Test\n\nEVENTSET\nPMC0 A\nPMC1:EDGEDETECT B\n\nMETRICS\nCPI PMC1/PMC0\n\nLONG\nText"


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("1+a*b-8/b/b", [11, -1]),
        ("1.E-01*a*1.0e+1 - .5", [5.5, -0.5]),
        ("-b**2 + b**-1 + 2**3**2", [508.5, 508.5]),
        ("a>0?a:b", [6, 2]),
        ("(a > 1) + (a > 2) + !(a == 0 || b != 2)", [3, 0]),
        ("max(a,b)+C0:STATE=0x3F", [11, 7]),
        ("b/a", [1 / 3, np.inf]),
        ("+".join(["a"] * 2000), [12000, 0]),
    ],
    ids=lambda given: str(given)[:30],
)
def test_formulas(text, expected):
    assert Formula(text, VARIABLES)(VARIABLES, 2).tolist() == pytest.approx(expected)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("(a", "`\\)` is missing"),
        ("a)", "has no `\\(`"),
        ("a+", "value is missing"),
        ("aa", "unknown name `aa`; did you mean `a`"),
        ("a^2", "write `\\*\\*`"),
        ("open(a)", "unknown function"),
        ("a.real", "unexpected `.`"),
        ("(" * 3000 + "a", "nested more than"),
        ("a" * 10001, "longer than"),
    ],
    ids=lambda given: given[:20],
)
def test_wrong_formulas(text, cause):
    with pytest.raises(ValueError, match=cause):
        Formula(text, VARIABLES)


def test_random_text_is_refused_or_evaluated():
    noise, evaluated = random.Random(3), 0
    pieces = [*"ab1.e+-*/()?:,!<é ", "max(", "&&", "**", "\n", "METRICS"]
    for _ in range(5000):
        text = "".join(noise.choices(pieces, k=noise.randrange(9)))
        with contextlib.suppress(ConfigError):
            at = noise.randrange(len(GROUP))
            group_set(parse_group(GROUP[:at] + text + GROUP[at:], "G.txt"))
        try:
            formula = Formula(text, VARIABLES)
        except ValueError:
            continue
        evaluated += formula(VARIABLES, 2).shape == (2,)
    assert evaluated > 50


def test_every_well_formed_group_that_debian_ships_parses():
    paths = sorted(Path("/usr/share/likwid/perfgroups").glob("*/*.txt")) or unavailable("likwid")
    refused = []
    for path in paths:
        try:
            names = [m.metric.name for m in group_set(read_group(path)).metrics]
            assert names and len(set(names)) == len(names), path
        except ConfigError as error:
            refused.append(str(error))
    assert all("ivybridgeEP/CACHES.txt" in e and ("`)`" in e or "`(`" in e) for e in refused)


def evaluate(tmp_path, group, counts):
    (tmp_path / "G.txt").write_bytes(group.encode())
    (tmp_path / "c.json").write_text(counts if isinstance(counts, str) else json.dumps(counts))
    return "eval", str(tmp_path / "G.txt"), str(tmp_path / "c.json")


def test_eval_reads_a_group_as_people_save_it(tmp_path):
    saved = "\ufeff" + GROUP.replace("METRICS", "# note\n metrics ").replace("\n", "\r\n")
    counts = {"counts": {"PMC0": [4, 0], "PMC1": [2, 1]}}
    result = racktel("likwid", *evaluate(tmp_path, saved, counts))
    assert json.loads(result.stdout) == {"CPI": [0.5, "inf"]}


@pytest.mark.parametrize(
    ("group", "counts", "cause"),
    [
        (GROUP.replace("/PMC0", "/PMC7"), {}, "G.txt:8: `CPI`: unknown name `PMC7`"),
        (GROUP.replace("1/P", "1 / P"), {}, "without blanks"),
        (GROUP.replace("1/P", "1/ P"), {}, "without blanks"),
        (GROUP.replace("1/P", "1 -P"), {}, "without blanks"),
        ("hello", {}, "no EVENTSET"),
        (GROUP, "{", "is not JSON"),
        (GROUP, "[" * 100_000, "is not JSON"),
        (GROUP, {"counts": {"PMC0": [1]}}, "no `counts.PMC1`, which `CPI` needs"),
        (GROUP, {"counts": {"PMC0": [1], "PMC1": [1, 2]}}, "`counts.PMC1` must be 1 number"),
        (GROUP, {"counts": {"PMC0": ["x"]}}, "`counts.PMC0` must be 1 number"),
    ],
    ids=range(10),
)
def test_eval_names_what_is_wrong(tmp_path, group, counts, cause):
    error = CliRunner().invoke(likwid, evaluate(tmp_path, group, counts)).exception
    assert isinstance(error, ConfigError | BadData) and cause in str(error)


@pytest.mark.parametrize(
    "line",
    ["V 2*(PMC0+  PMC1)*64", "V PMC0 / PMC1", "V 2*PMC0 -PMC1", "V PMC7", "V PMC0^^2", "PMC0"],
)
def test_a_wrong_metric_costs_only_itself(line):
    group = parse_group(GROUP.replace("METRICS\n", f"METRICS\n{line}\n"), "G.txt")
    assert list(group.metrics) == ["CPI"] and [why[:8] for why in group.left_out] == ["G.txt:8:"]


def test_a_wrong_event_costs_only_the_metrics_that_need_it():
    group = parse_group(
        GROUP.replace("\nMETRICS\n", "PMC2 X\nPMC2 Y\nPMC3\nMETRICS\nV PMC2\n"), "G"
    )
    assert (list(group.metrics), len(group.events), len(group.left_out)) == (["CPI"], 2, 3)
