"""The long fault run: python -m benchmarks.faults [--kills 210] [--seed 1]

Each round kills a tier at a random moment, most rounds during an outage, and some reload a tier.
It needs Linux with user and mount namespaces. The exit status is 1 unless the books balance.
"""

import argparse
import contextlib
import json
import sys
import tempfile
import time
from pathlib import Path

from tests.faults import MUST_BE_ZERO, TIERS, Trial
from tests.support import Processes


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=210)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--keep", type=Path, help="an empty folder in which to leave the logs")
    options = parser.parse_args()
    began = time.monotonic()
    with tempfile.TemporaryDirectory() as scratch:
        with Trial(Processes((options.keep or Path(scratch)).absolute()), options.seed) as trial:
            choose = trial.random.choice
            for done in range(1, options.kills + 1):
                with choose([*trial.outages(), *[contextlib.nullcontext] * 3])():
                    trial.kill(choose(TIERS))
                    if trial.random.random() < 0.2:
                        trial.reload(choose(TIERS))
                if done % 10 == 0:
                    trial.check_flow()
                    print(f"{done} kills in {time.monotonic() - began:.0f} s", file=sys.stderr)
            books = trial.balance()
    seconds = round(time.monotonic() - began)
    print(json.dumps({"seed": options.seed, "seconds": seconds, **trial.faults, **books}, indent=2))
    return int(any(books[key] for key in MUST_BE_ZERO))


if __name__ == "__main__":
    sys.exit(main())
