"""Executables on the node, an application's name, and its usual figures."""

import os
import shutil
import subprocess
import sys
import threading

import pytest

from racktel.jobs.analysis.applications import Applications
from racktel.jobs.model import JobFilter
from racktel.jobs.node import executables
from racktel.model.points import points
from tests.job_data import job_batches, stored
from tests.jobs.advice.runs import command, ran
from tests.jobs.test_jobs_on_the_node import FakeNode
from tests.support import eventually

SECRET = "hunter2"
WAITS = "print(flush=True); input()"


@pytest.fixture
async def node(tmp_path):
    node = FakeNode(tmp_path / "node")
    yield node
    await node.source.stop()


async def programs(node):
    found = [p for p in points(await node.source.poll_now()) if p.value is not None]
    assert SECRET not in repr(found) + "".join(f.read_text() for f in node.root.glob("*.json"))
    return {p.attributes["executable"]: p.value for p in found if "executable" in p.attributes}


@pytest.mark.parametrize("may_trace", [True, False])
@pytest.mark.parametrize(
    ("words", "name"),
    [
        (["./a_long_name_of_a_solver", "-", SECRET], "a_long_name_of_a_solver"),
        ([sys.executable, "-u", "-X", "utf8", "./train.py", f"{SECRET}.py"], "train.py"),
        ([sys.executable, "-m", "train", SECRET], "train"),
        ([sys.executable, "-Ic", WAITS, f"{SECRET}.py"], "python"),
        (["./tool", SECRET], "tool"),
        (["bash", "-c", "echo; read", SECRET], None),
    ],
)
async def test_real_processes_give_only_a_name(node, tmp_path, monkeypatch, words, name, may_trace):
    shutil.copy("/bin/cat", tmp_path / "a_long_name_of_a_solver")
    (tmp_path / "train.py").write_text(WAITS)
    (tmp_path / "tool").write_text(f"#!{sys.executable}\n{WAITS}")
    (tmp_path / "tool").chmod(0o755)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "cwd": tmp_path}
    with subprocess.Popen(words, env=os.environ | {"TOKEN": SECRET}, **pipes) as process:
        try:
            if words[1] != "-":
                process.stdout.readline()
            real = f"/proc/{process.pid}"
            eventually(lambda: ") S " in executables.kernel_files.text(f"{real}/stat"))
            (own := node.root / real[1:]).mkdir()
            for file in "stat", "cmdline", "environ", *["exe"] * may_trace:
                (own / file).symlink_to(
                    os.readlink(f"{real}/exe") if file == "exe" else f"{real}/{file}"
                )
            node.v2("job_7", 1, {"step_0/cgroup.procs": process.pid})
            found = [one.rstrip("0123456789.") for one in await programs(node)]
        finally:
            process.kill()
    assert found == [name] * bool(name)


def process(node, pid, comm, seconds, line="", state="R"):
    fields = [state, *[0] * 10, seconds * os.sysconf("SC_CLK_TCK"), *[0] * 38]
    node.write(f"proc/{pid}/stat", f"{pid} ({comm}) {' '.join(map(str, fields))}")
    node.write(f"proc/{pid}/cmdline", (line or comm).replace(" ", "\0"))


@pytest.mark.parametrize(
    ("comm", "line", "name"),
    [
        ("R", f"/usr/lib/R/bin/exec/R --no-echo --file=/home/fit.R --args {SECRET}", "fit.R"),
        ("java", f"java -Dkey={SECRET} -ea -jar /opt/gatk-package-4.jar", "gatk-package-4.jar"),
        ("java", f"java -cp {SECRET}.jar Main", "java"),
        ("perl", f"perl -ne print {SECRET}.pl", "perl"),
        ("perl", f"perl -0777ne do/{SECRET}.pl", "perl"),
        ("perl", f"perl -w -I {SECRET}.pl fit.pl", "fit.pl"),
        ("python3", f"python3 -mtrain.main {SECRET}.py", "train"),
        ("python3", f"python3 -um train {SECRET}.py", "train"),
        ("python3", f"python3 -E -Wignore fit.py {SECRET}.py", "fit.py"),
        ("python3", f"python3 -uc#/{SECRET}.py {SECRET}.py", "python3"),
        ("python3", f"python3 - {SECRET}.py", "python3"),
        ("python3", f"title {SECRET}.py", "python3"),
        ("node", f"node -p x/{SECRET}.js", "node"),
        ("node", f"node --eval=1 {SECRET}.js", "node"),
        ("node", f"node -r {SECRET}.js app.js", "app.js"),
        ("julia", f"julia -L {SECRET}.jl fit.jl", "julia"),
        ("julia", f"julia -t 4 --project={SECRET} fit.jl", "fit.jl"),
        ("R", f"R --no-echo -e f() --args --file={SECRET}", "R"),
        ("java", f"java Main -jar {SECRET}.jar", "java"),
        ("pt_main_thread", "python3 train.py", "train.py"),
        ("worker: hunter2", "worker: hunter2", "worker"),
        ("a) R 1 (b", "x", "a)"),
    ],
)
async def test_interpreters_and_titles(node, comm, line, name):
    process(node, 5, comm, 3, line)
    node.v2("job_7", 1, {"cgroup.procs": 5})
    assert await programs(node) == {name: 3}


async def test_the_busiest_win_and_a_thousand_processes_cost_few_readings(node, monkeypatch):
    for pid in range(1, 1001):
        process(node, pid, "lmp" if pid % 10 else f"helper{pid}", 100 if pid % 10 else 1)
    node.v2("job_7", 1, {"cgroup.procs": "\n".join(map(str, range(1, 1001)))})
    read, real = [], executables.kernel_files.read_start
    monkeypatch.setattr(
        executables.kernel_files, "read_start", lambda *a: read.append(str(a[0])) or real(*a)
    )
    assert [*await programs(node)] == ["lmp"]
    assert 0 < sum(path[-6].isdigit() and path.endswith("/stat") for path in read) <= 16


async def test_a_process_that_hangs_its_reader_costs_no_other_reading(node, monkeypatch):
    released = threading.Event()
    monkeypatch.setattr(executables.Executables, "_program", lambda *_: released.wait() and "x")
    process(node, 5, "lmp", 3)
    try:
        for seconds in 1, 2:
            node.v2("job_7", seconds, {"cgroup.procs": 5})
            assert (await node.jobs())["7"]["cpu.time"] == seconds
    finally:
        released.set()


@pytest.mark.parametrize(
    ("seen", "job_name", "application"),
    [
        (["gmx_mpi"], "vasp", "GROMACS"),
        (["mpirun", "pw.x"], "", "Quantum ESPRESSO"),
        (["slurmstepd-wlm", "mpirun.openmpi"], "", ""),
        (["interFoam"], "", "OpenFOAM"),
        (["my_solver", "lmp"], "like-vasp", "my_solver"),
        (["run.py"], "alphafold_3", "AlphaFold"),
        (["train.py"], "x", "train.py"),
        (["python3.11"], "x", "Python"),
        ([], "NAMD2-apoa1.sh", "NAMD"),
        ([], "wrf.exe", "WRF"),
        ([], "chamber", ""),
        ([], "gaussian_process", ""),
        ([], "", ""),
    ],
)
def test_names(seen, job_name, application):
    assert Applications().name(seen, job_name) == application


def test_all_nodes_count_and_the_name_outlasts_the_samples(store):
    def seen(host, elapsed):
        name, speed = ("postprocess", 20) if host == "n1" else ("vasp_std", 15)
        return {("job.executable.seen_time", ("executable", name)): speed * elapsed}

    job = stored(store, job_batches(hosts=("n1", "n2", "n3"), more=seen))
    assert (job.application, job.executables) == ("VASP", ("vasp_std", "postprocess"))
    store.expire(0, job.end + 100)
    store.add_records([ran(hours=1 / 3, name="lammps", nodelist="n[1-3]")])
    store.settle()
    assert [job.name for job in store.each(JobFilter(application="vasp"))] == ["lammps"]


def test_usual_figures_need_a_crowd_and_show_nobody(store):
    def usual():
        return store.guidance(store.job("7")).usual

    hours = [1.37, 2.91, 4.43, 7.77, 19.3]
    others = [ran(10 + n, name="wrf", user=f"other{n}", hours=h) for n, h in enumerate(hours)]
    store.add_records([ran(name="wrf", cores=1), *others[:4]])
    assert usual() is None
    store.add_records([ran(n, name="wrf", hours=10) for n in (1, 2, 3)])
    assert usual().users == 1 and [f.median for f in usual().figures if f.name == "runtime"] == [
        36e3
    ]
    store.add_records([others[4], ran(20, name="wrf", user="other0", hours=99, state="FAILED")])
    figures = {one.name: one for one in usual().figures}
    assert usual().users == 5 and figures["cpu_efficiency"].own == 25
    assert 95 <= figures["cpu_efficiency"].median <= 100
    time = figures["runtime"]
    assert hours[0] * 3600 < time.low < time.median < time.high < hours[-1] * 3600
    assert not {time.low, time.median, time.high} & {float(f"{h * 3600:.2g}") for h in hours[::2]}
    assert "Usual for WRF" in command("jobs", "show", 7, "--db", store.database.name).stdout
