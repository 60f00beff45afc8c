import pytest

from racktel.jobs.identity import Origin, job_of_process, origin_of

CLIENT = {"host.name": "n1.example.org", "process.pid": 77}


@pytest.mark.parametrize(
    ("attributes", "origin"),
    [
        ({}, Origin.NONE),
        ({"job.id": "dfuse"}, Origin.NONE),
        ({"host.name": "N1", "job.id": "n1.example.org-77"}, Origin.NONE),
        (CLIENT | {"job.id": "container-77"}, Origin.NONE),
        (CLIENT | {"job.id": "python", "daos.job.id": "n1-77"}, Origin.COMMAND),
        (CLIENT | {"job.id": "4711", "daos.job.id": "n1-77"}, Origin.NAMED),
        (CLIENT | {"job.id": "sweep-12"}, Origin.NAMED),
    ],
)
def test_where_an_id_came_from(attributes, origin):
    assert origin_of(attributes) is origin


@pytest.mark.parametrize(
    ("cgroups", "job"),
    [
        ("0::/system.slice/slurmstepd.scope/job_12/step_0/user/task_0\n", "12"),
        ("5:memory:/slurm_n1/uid_1001/job_12/step_batch\n1:name=systemd:/\n", "12"),
        ("3:cpuset:/pbs_jobs.service/jobid/12.server\n", "12.server"),
        ("0::/system.slice/slurmstepd.scope/s8FXJQ2K7M3A100/step_0\n", "claimed"),
        ("0::/user.slice/job_12\n", "claimed"),
    ],
)
def test_the_cgroup_outranks_the_environment(cgroups, job):
    assert job_of_process(cgroups, {"SLURM_JOB_ID": "claimed"}) == job
