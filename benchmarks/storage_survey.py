"""CPU time to survey a file system, and to rank its jobs: `python -m benchmarks.storage_survey`.

The jobs are made up: each runs for two hours, and all of them see one storm.
"""

import sys
import tempfile
import time

import numpy as np

from racktel.jobs.analysis.contention.use import CLIENT, OWN, FileSystemUse, UseRow
from racktel.jobs.model import JobFilter
from racktel.jobs.records import Record
from racktel.jobs.storage import surveying
from racktel.jobs.storage.file_system_uses import BLOCK, replace_uses
from racktel.jobs.store import JobStore

START, STEPS, STORM = 245_448 * BLOCK, 120, slice(60, 75)


def use_of(number: int, jobs: int) -> FileSystemUse:
    values = np.full((len(UseRow), STEPS), np.nan, np.float32)
    values[UseRow.METADATA], values[UseRow.WORK], latency = 100, 30, np.full(STEPS, 0.001)
    values[UseRow.METADATA, STORM], values[UseRow.WORK, STORM] = 30 if number else 300 * jobs, 9
    latency[STORM] = 0.02
    values[OWN] = values[CLIENT]
    values[[UseRow.METADATA_WAIT, UseRow.MOST_WAIT]] = values[UseRow.METADATA] * latency
    edges, usual = START + 60.0 * np.arange(STEPS + 1), ((0.001, np.nan), (100, np.nan, np.nan))
    return FileSystemUse("lustre:scratch", f"n{number}", edges, values, 60, *usual)


def main(jobs: int) -> None:
    end = START + 60 * STEPS
    with tempfile.TemporaryDirectory() as folder, JobStore(f"{folder}/jobs.db") as store:
        store.add_records([Record(str(n), str(n), start=START, end=end) for n in range(jobs)])
        keys = sorted(store.keys())
        with store.database.writing() as connection:
            for number, key in enumerate(keys):
                replace_uses(connection, key, [use_of(number, jobs)])
        began = time.process_time()
        surveying.survey_due(store.database, store.rules)
        surveyed = time.process_time()
        [found] = store.storage(JobFilter(since=START, until=end), now=end).slowdowns
        ranked = time.process_time()
    print(f"{jobs:,} jobs: {found.victim_count:,} victims, {len(found.aggressors)} aggressor")
    print(f"survey {surveyed - began:.1f} s, report {ranked - surveyed:.1f} s")


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 5000)
