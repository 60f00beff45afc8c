"""`racktel jobs begin` and `end`. They always exit 0, since a failing hook drains the node."""

import os
import signal
from pathlib import Path
from typing import Any

import click

from racktel.errors import BadData, describe

_LIMIT_SECONDS = 3


class _Hook(click.Command):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        try:
            return super().parse_args(ctx, args)
        except click.UsageError as error:
            _complain(self.name, error.format_message())
            raise click.exceptions.Exit(0) from None


def _complain(kind: str | None, why: str) -> None:
    try:
        os.write(2, f"racktel jobs {kind}: not recorded: {why}\n".encode(errors="replace"))
    except OSError:
        pass


def _hook(kind: str, summary: str, example: str) -> click.Command:
    @click.command(
        kind,
        cls=_Hook,
        help=f"""{summary}

        JOB and the options default to Slurm's variables. It leaves a note for the `jobs`
        receiver, which need not be running. It always exits 0, and gives up after
        {_LIMIT_SECONDS}s.

        \b
        Examples:
          racktel jobs {kind}
          racktel jobs {kind} {example}
        """,
    )
    @click.argument("job", required=False)
    @click.option("--user", help="Who owns the job.")
    @click.option("--uid", help="That user's number.")
    @click.option("--account", help="What it is charged to.")
    @click.option("--queue", help="Its queue or partition.")
    @click.option("--name", help="Its name.")
    @click.option("--directory", help="The receiver's `hook_directory`, if that is set.")
    @click.option("--db", hidden=True, expose_value=False)  # the other `jobs` commands take it
    def hook(job: str | None, directory: str | None, **labels: str | None) -> None:
        def give_up(*_: Any) -> None:
            _complain(kind, f"no result within {_LIMIT_SECONDS}s")
            os._exit(0)

        before = signal.signal(signal.SIGALRM, give_up)
        signal.alarm(_LIMIT_SECONDS)
        try:
            from racktel.jobs.node.facts import facts_from
            from racktel.jobs.node.notes import default_folder, leave_note

            job = job or os.environ.get("SLURM_JOB_ID") or os.environ.get("SLURM_JOBID")
            if not job:
                raise BadData("give a job id, or set SLURM_JOB_ID")
            folder = Path(directory) if directory else default_folder()
            leave_note(folder, kind, job.strip(), facts_from(os.environ, labels))
        except Exception as error:
            _complain(kind, describe(error))
        finally:
            signal.alarm(0)
            signal.signal(signal.SIGALRM, before)

    return hook


begin = _hook("begin", "Say that a job begins on this node (for a prolog).", "4711 --user user1")
end = _hook("end", "Say that a job has ended on this node (for an epilog).", "4711")
