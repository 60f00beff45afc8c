"""Runs the side-by-side benchmarks, prints a Markdown table and draws one chart."""

import argparse
import dataclasses
import json
import re
from pathlib import Path

import uvloop

from benchmarks import (
    container_logs,
    distant_backend,
    node_sampling,
    on_the_node,
    scale,
    sdk_histograms,
    versus_collector,
)
from benchmarks.rig import Result

SUITES = (
    versus_collector.relay,
    sdk_histograms.write,
    versus_collector.scrape,
    container_logs.tail,
    distant_backend.drain,
    on_the_node.host,
    node_sampling.tier,
    on_the_node.daos,
    on_the_node.sidecar,
    scale.nodes,
    scale.bmcs,
)


def row(result):
    def shown(number):
        return f"{number:,.0f}" if number >= 100 else f"{number:.3g}"

    peer = (shown(result.peer), f"{result.figure:.2f}") if result.peer else ("", "")
    spread = target = verdict = ""
    if len(result.rounds) > 1:
        ends = min(result.rounds), max(result.rounds)
        spread = " to ".join(f"{end:.2f}" if result.peer else shown(end) for end in ends)
    if result.goal is not None:
        target = shown(result.goal) + (" x" if result.peer else "")
        target += " in every round" if result.in_every_round else ""
        verdict = "**missed**" if result.is_missed else "met"
    cells = result.work, result.unit, shown(result.ours), *peer, spread, target, verdict
    return "| " + " | ".join(cells) + " |"


def draw(results, path):
    from matplotlib.figure import Figure

    compared = [result for result in results if result.peer][::-1]
    figure = Figure((9, 0.32 * len(compared) + 1.2), layout="constrained")
    axes = figure.add_subplot()
    names, ratios = [result.work for result in compared], [result.figure for result in compared]
    colours = ["#c4572e" if result.is_missed else "#2b7a78" for result in compared]
    bars = axes.barh(names, ratios, color=colours)
    axes.bar_label(bars, [f"{ratio:.2f}" for ratio in ratios], padding=3)
    goals = [(result.goal, result.work) for result in compared if result.goal]
    axes.scatter(*zip(*goals, strict=True), marker="|", s=200, color="black", label="target")
    axes.axvline(1, color="grey", linewidth=0.8, linestyle=":")
    axes.set_xlabel("racktel's cost as a share of the peer's")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(loc="lower right")
    figure.savefig(path, dpi=90)


async def run(options):
    """Results are kept by name, so that a run of a few rows replaces only those."""
    options.out.mkdir(parents=True, exist_ok=True)
    kept = options.out / "results.json"
    earlier = json.loads(kept.read_text()) if kept.exists() and options.only else []
    results = {fields["work"]: Result(**fields) for fields in earlier}
    print("| Work | Unit | racktel | Peer | Ratio | Spread | Target | |")
    print("|---|---|--:|--:|--:|--:|--:|---|")
    for suite in SUITES:
        async for result in suite(options.rounds, lambda work: re.search(options.only, work)):
            print(row(result), flush=True)
            results[result.work] = result
            kept.write_text(json.dumps([dataclasses.asdict(one) for one in results.values()]))
    if any(result.peer for result in results.values()):
        draw(list(results.values()), options.out / "performance.png")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="a regular expression on the rows' names")
    parser.add_argument("--rounds", type=int, default=5, help="each figure is their median")
    parser.add_argument("--out", type=Path, default=Path("build/bench"))
    uvloop.run(run(parser.parse_args()))
