"""Every bad neighbour in turn: python -m benchmarks.neighbours [--seed 1] [--only PATTERN]

The exit status is 1 unless the books balance, each good host's data could be read at its
destination within 10 s of being sent, and no probe waited through 250 ms of CPU.
"""

import argparse
import json
import re
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from tests.neighbours.trial import MUST_BE_EMPTY, Trial
from tests.support import Processes

_LONGEST_HOLD = 0.25


def _commit(trial, size, misdeed):
    label, answers = trial.commit(*misdeed, size)
    hold = max((cpu for key, cpu in trial.holds.copy().items() if label in key), default=0)
    peak = misdeed[0].peak_mib()
    print(f"{label}: /live waited {hold} s; peak {peak} MiB; {answers}", file=sys.stderr)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--only", default="", help="a pattern for `TIER MISDEED`")
    parser.add_argument("--size", type=float, default=1, help="1 is about the most that is taken")
    parser.add_argument("--at-once", type=int, default=1)
    parser.add_argument("--keep", type=Path, help="an empty folder in which to leave the logs")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        processes = Processes((options.keep or Path(scratch)).absolute())
        with Trial(processes, options.seed, bool(re.search(options.only, "cluster amqp"))) as trial:
            chosen = [
                m for m in trial.all_misdeeds() if re.search(options.only, f"{m[0].name} {m[1]}")
            ]
            with ThreadPoolExecutor(options.at_once) as culprits:
                list(culprits.map(partial(_commit, trial, options.size), chosen))
            books = trial.balance()
    print(json.dumps({"seed": options.seed, "misdeeds": len(chosen), **books}, indent=2))
    is_slow = max(trial.holds.values()) > _LONGEST_HOLD
    return int(is_slow or any(books[key] for key in MUST_BE_EMPTY))


if __name__ == "__main__":
    sys.exit(main())
