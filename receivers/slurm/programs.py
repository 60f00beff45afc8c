"""Runs Slurm's commands."""

import os
from collections.abc import Sequence

from racktel.api import RacktelError, run_command

MAX_OUTPUT_BYTES = 256 * 2**20
# These would narrow or reshape the answer, as an administrator's profile may well have them do.
_PREFERENCES = ("SINFO_", "SQUEUE_")


async def output_of(program: str, arguments: Sequence[str]) -> str:
    """With its times in Unix seconds. Raises RacktelError."""
    environment = {k: v for k, v in os.environ.items() if not k.startswith(_PREFERENCES)}
    environment |= {"SLURM_TIME_FORMAT": "%s", "TZ": "UTC"}
    ran = await run_command(
        (program, *arguments), max_bytes=MAX_OUTPUT_BYTES, environment=environment
    )
    if ran.status:
        cause = " ".join(ran.stderr[-500:].split())
        raise RacktelError(f"{os.path.basename(program)} ended with status {ran.status}: {cause}")
    return ran.stdout
