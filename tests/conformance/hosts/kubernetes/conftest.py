import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import yaml

from tests.conformance.engine import run
from tests.conformance.hosts.host import booted
from tests.support import ROOT, unavailable

# What the real image does on its first start, as far as the overlay relies on it.
_POSTGRES_START = """#!/bin/bash -e
if [ ! -e "$PGDATA/PG_VERSION" ]; then
    initdb -N -E UTF8 -U "$POSTGRES_USER" --pwfile <(echo "$POSTGRES_PASSWORD") \\
        --auth-local trust --auth-host scram-sha-256
    echo 'host all all all scram-sha-256' >>"$PGDATA/pg_hba.conf"
    echo "CREATE DATABASE $POSTGRES_USER" | postgres --single postgres
fi
exec postgres -c listen_addresses='*' -c jit=off
"""


def build_postgres(folder, engine):
    """This machine's PostgreSQL, under the name of the image that the overlay asks for."""
    programs = max(Path("/usr/lib/postgresql").glob("*/bin"), default=None)
    programs or unavailable("PostgreSQL")
    words = run("ldd", *(programs / name for name in ("postgres", "psql", "pg_dump"))).split()
    (folder / "libraries").mkdir()
    for library in {word for word in words if word.startswith("/lib/")}:
        shutil.copy(library, folder / "libraries")
    for tree in "usr/lib/postgresql", "usr/share/postgresql":
        ignore = shutil.ignore_patterns("bitcode", "man")
        shutil.copytree(f"/{tree}", folder / "root" / tree, ignore=ignore)
    shutil.copytree("/usr/share/zoneinfo", folder / "root/usr/share/zoneinfo", symlinks=True)
    (folder / "root/start").write_text(_POSTGRES_START)
    (folder / "Dockerfile").write_text(f"""FROM stand-in:debian
        COPY libraries /libraries
        COPY root /
        RUN cp -n /libraries/* /usr/lib/; ldconfig; chmod +x /start; \\
            echo postgres:x:999:999::/:/bin/sh >>/etc/passwd; install -d -o 999 /run/postgresql
        ENV PATH={programs}:/usr/bin:/bin
        STOPSIGNAL SIGINT
        ENTRYPOINT ["/start"]
    """)
    database = next(
        yaml.safe_load_all((ROOT / "deploy/overlays/postgres/postgres.yaml").read_text())
    )
    image = database["spec"]["template"]["spec"]["containers"][0]["image"]
    run("docker", "build", "-q", "-t", image, folder, env=engine)
    return image


@pytest.fixture(scope="package")
def kubernetes(engine, chores, project, tmp_path_factory):
    """An empty cluster that has the images `racktel:local` and PostgreSQL's."""
    # `docker build` would not reuse the layers that the Compose tests left.
    build, base = "docker compose build image", {"RACKTEL_BASE_IMAGE": "stand-in:debian"}
    with ThreadPoolExecutor() as pool:
        postgres = pool.submit(build_postgres, tmp_path_factory.mktemp("postgres"), engine)
        run(*build.split(), cwd=project, env=engine | base)
    with booted("kubernetes", engine, chores, project, "racktel:local", postgres.result()) as host:
        yield host
        print(host.attempt("kubectl get pods -A; kubectl get events -A | tail -40").stdout)
    chores(run, "docker", "image", "prune", "--force", env=engine)
