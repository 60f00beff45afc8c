"""Who coordinates which accounts, as Slurm's accounting has it."""

from racktel.errors import RacktelError
from racktel.system.commands import run_command

MAX_OUTPUT_BYTES = 64 * 2**20
_SECONDS = 60


async def coordinators(sacctmgr: str) -> dict[str, tuple[str, ...]]:
    """Each coordinator's accounts, with those below them. Raises RacktelError or OSError."""
    arguments = "--noheader --parsable2 --readonly show user withcoord format=user,coordinators"
    ran = await run_command(
        [sacctmgr, *arguments.split()], max_bytes=MAX_OUTPUT_BYTES, seconds=_SECONDS
    )
    if ran.status:
        cause = " ".join(ran.stderr[-500:].split())
        raise RacktelError(f"sacctmgr ended with status {ran.status}: {cause}")
    rows = (line.partition("|") for line in ran.stdout.split("\n"))
    return {user: tuple(accounts.split(",")) for user, _, accounts in rows if user and accounts}
