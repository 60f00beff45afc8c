"""Programs that say nothing of a job's application. Nodes and the cluster tier both know them."""

import re

# They start the real program, wait for it, or do a script's chores.
_LAUNCHERS = frozenset(
    """
    slurmstepd slurm_script srun salloc sbatch sattach squeue scontrol sacct
    mpirun mpiexec mpirun_rsh mpispawn hydra_pmi_proxy hydra_bstrap_proxy pmi_proxy
    orted orterun prte prted prterun ibrun aprun jsrun palsd charmrun torchrun deepspeed accelerate
    singularity apptainer starter starter-suid squashfuse squashfuse_ll fuse-overlayfs
    enroot shifter ch-run podman conmon crun runc conda mamba micromamba uv pixi lmod modulecmd
    sh bash dash zsh ksh csh tcsh fish ssh sshd sshd-session tmux screen
    env time timeout nice nohup stdbuf numactl taskset xargs parallel perf strace gdb valgrind
    likwid-perfctr likwid-pin likwid-mpirun nsys ncu nvidia-smi racktel
    sleep watch top htop ps cat tee tail head cp mv rm mkdir ls find grep sed date
    """.split()
)

_INTERPRETER = re.compile(
    r"(python|pypy|platform-python|perl|ruby|julia|java|node|Rscript|R)(?:[0-9][0-9.]*[mt]?)?"
)
_SCRIPT_ENDINGS = {
    "python": ".py",
    "perl": ".pl",
    "ruby": ".rb",
    "julia": ".jl",
    "java": ".jar",
    "node": ".js",
    "r": ".r",
}
_SAME_LANGUAGE = {"pypy": "python", "platform-python": "python", "rscript": "r"}


def is_launcher(program: str) -> bool:
    """Debian has them under names such as slurmstepd-wlm and mpirun.openmpi."""
    return program.removesuffix("-wlm") in _LAUNCHERS or program.startswith(("mpirun.", "mpiexec."))


def language_of(program: str) -> str:
    """Such as `python` for python3.11; empty unless it is an interpreter."""
    name = found[1].lower() if (found := _INTERPRETER.fullmatch(program)) else ""
    return _SAME_LANGUAGE.get(name, name)


def is_script(program: str, language: str = "") -> bool:
    """Of that language, or of any."""
    endings = _SCRIPT_ENDINGS[language] if language else tuple(_SCRIPT_ENDINGS.values())
    return program.lower().endswith(endings)
