import gzip
import json
import subprocess

import pytest

from tests.job_data import postgres
from tests.support import program


@pytest.fixture(params=["sqlite", "postgresql"])
def old_store(request, release, tmp_path):
    """Its URL, and what the release itself read from it."""
    jobs = json.loads(gzip.decompress((release / "jobs.json.gz").read_bytes()))[request.param]
    if request.param == "sqlite":
        (tmp_path / "jobs.db").write_bytes(gzip.decompress((release / "jobs.db.gz").read_bytes()))
        yield str(tmp_path / "jobs.db"), jobs
        return
    with postgres() as new_database:
        dump = gzip.decompress((release / "jobs.sql.gz").read_bytes())
        command = [program("psql"), "--quiet", "--set=ON_ERROR_STOP=1", url := new_database()]
        subprocess.run(command, input=dump, check=True, stdout=subprocess.DEVNULL)
        yield url, jobs
