"""`racktel likwid`."""

import json
import math
from typing import Any

import click

from racktel.api import BadData
from racktel.system.textfile import read_text

MAX_COUNTS_BYTES = 16 * 2**20
MAX_THREADS = 65_536


@click.group()
def likwid() -> None:
    """Work with LIKWID's performance groups.

    \b
    Example:
      racktel likwid eval MEM.txt counts.json
    """


@likwid.command("eval")
@click.argument("group_file", metavar="GROUP.txt")
@click.argument("counts_file", metavar="COUNTS.json")
@click.option("--invalid-to-zero", is_flag=True, help="Print 0 for a division by zero.")
def evaluate(group_file: str, counts_file: str, invalid_to_zero: bool) -> None:
    """Run a group's formulas on given counts. It needs neither LIKWID nor counters.

    The output is JSON: for each metric, a value for each hardware thread. JSON has no number
    for a division by zero, so that is the text "inf", "-inf" or "nan".

    \b
    COUNTS.json has a list for each counter, with an entry for each thread:
      {"counts": {"PMC0": [947, 1020], "PMC1": [670, 800]},
       "runtime_s": [0.02, 0.02], "clock_ghz_printed": 2.45}
    `num_sockets` and `num_numadomains` are needed only if a formula uses them.

    \b
    Example:
      racktel likwid eval /usr/share/likwid/perfgroups/zen3/FLOPS_DP.txt counts.json
    """
    from .groups import read_group

    group = read_group(group_file)
    variables, threads = _read_counts(counts_file)
    for reason in group.left_out:
        click.echo(f"racktel: leaving out a metric: {reason}", err=True)
    lines = []
    for title, formula in group.metrics.items():
        inputs: dict[str, Any] = {}
        for name in sorted(formula.names):
            inputs[name] = variables.get(name, variables.get(name.partition(":")[0]))
            if inputs[name] is None:
                key = _KEYS.get(name, f"counts.{name}")
                raise BadData(f"{counts_file} has no `{key}`, which `{title}` needs")
        values = [
            value if math.isfinite(value) else 0.0 if invalid_to_zero else str(value)
            for value in formula(inputs, threads).tolist()
        ]
        lines.append(f"  {json.dumps(title)}: {json.dumps(values)}")
    click.echo("{\n" + ",\n".join(lines) + "\n}")


_KEYS = {
    "time": "runtime_s",
    "inverseClock": "clock_ghz_printed",
    "num_sockets": "num_sockets",
    "num_numadomains": "num_numadomains",
}


def _read_counts(path: str) -> tuple[dict[str, Any], int]:
    import numpy as np

    from .groups import counter_names

    try:
        document = json.loads(read_text(path, MAX_COUNTS_BYTES), parse_int=float)
    except (ValueError, RecursionError) as error:
        raise BadData(f"{path} is not JSON: {error}") from None
    counts = document.get("counts") if isinstance(document, dict) else None
    if not counts or not isinstance(counts, dict):
        raise BadData(f'{path} has no "counts", such as {{"counts": {{"PMC0": [947]}}}}')
    first = document.get("hwthreads") or next(iter(counts.values()))
    threads = len(first) if isinstance(first, list) else 1
    if not 0 < threads <= MAX_THREADS:
        raise BadData(f"{path}: expected counts for 1 to {MAX_THREADS:,} threads")

    def numbers(key: str, given: object, lengths: tuple[int, ...]) -> Any:
        values = given if isinstance(given, list) else [given]
        if len(values) not in lengths or not all(isinstance(one, float) for one in values):
            raise BadData(f"{path}: `{key}` must be {threads} number(s), one for each thread")
        return np.array(values)

    columns = [numbers(f"counts.{name}", given, (threads,)) for name, given in counts.items()]
    variables = {name: columns[index] for name, index in counter_names(list(counts)).items()}
    for name, key in _KEYS.items():
        if document.get(key) is not None:
            variables[name] = numbers(key, document[key], (1, threads))
    if "inverseClock" in variables:
        with np.errstate(all="ignore"):
            variables["inverseClock"] = 1e-9 / variables["inverseClock"]
    return variables, threads
