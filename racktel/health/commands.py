"""Runs DAOS's commands with a limit on time and output, and reads their JSON envelope."""

import asyncio
import json
import re
import shlex
import time
from typing import Any, NamedTuple

from racktel.errors import TooLarge
from racktel.health.results import number, text
from racktel.system.commands import run_command

MAX_OUTPUT_BYTES = 32 * 2**20
MISC = -1025  # DAOS's code for an error that has none
# Ours. DAOS's are negative.
HUNG, UNREADABLE, UNSUPPORTED, NOT_RUN = 1, 2, 3, 4

_AT_ONCE = 8
_CODE = re.compile(r"DER_[A-Z_]+\((-[0-9]{4})\)")
_UNKNOWN_COMMAND = re.compile(r"unknown (command|flag)", re.IGNORECASE)


class Answer(NamedTuple):
    command: str
    status: int  # 0 is success
    error: str = ""
    response: Any = None
    stdout: str = ""
    stderr: str = ""


def status_in(message: str) -> int:
    found = _CODE.search(message)
    return int(found[1]) if found else 0


class Commands:
    """All of them end by one deadline."""

    def __init__(self, seconds: float) -> None:
        self._ends = time.monotonic() + seconds
        self._slots = asyncio.Semaphore(_AT_ONCE)

    async def json(self, *arguments: str, share: float = 1.0) -> Answer:
        answer = await self.run(*arguments, "--json", share=share)
        if answer.status in (HUNG, NOT_RUN):
            return answer
        envelope = _envelope(answer.stdout)
        if envelope is None:
            error = answer.error or f"it printed no JSON: {answer.stdout.strip()[:200]!r}"
            status = answer.status or UNREADABLE
        else:
            error = text(envelope.get("error"))
            status = int(number(envelope.get("status"))) or (MISC if error else 0)
            answer = answer._replace(response=envelope.get("response"))
        if status and _UNKNOWN_COMMAND.search(error):
            status = UNSUPPORTED
        return answer._replace(status=status, error=error)

    async def run(self, *arguments: str, share: float = 1.0) -> Answer:
        """`share` is of the time left, so that what depends on this command still gets some."""
        command = shlex.join(arguments)
        async with self._slots:
            seconds = (self._ends - time.monotonic()) * share
            if seconds <= 0.05:
                return Answer(command, NOT_RUN, "there was no time left to run it")
            try:
                code, stdout, stderr = await run_command(
                    arguments, max_bytes=MAX_OUTPUT_BYTES, seconds=seconds
                )
            except TimeoutError:
                return Answer(command, HUNG, f"no answer within {seconds:.1f}s")
            except (OSError, ValueError, TooLarge) as error:
                return Answer(command, UNREADABLE, str(error))
        if not code:
            return Answer(command, 0, "", None, stdout, stderr)
        said = stderr.strip()[-500:] or f"exit status {code}"
        return Answer(command, status_in(said) or UNREADABLE, said, None, stdout, stderr)


def _envelope(stdout: str) -> dict[str, Any] | None:
    """Libraries sometimes print to stdout before it."""
    start = re.search(r"^\ufeff?\s?(\{)", stdout, re.MULTILINE)
    try:
        found = json.JSONDecoder().raw_decode(stdout, start.start(1))[0] if start else {}
    except (ValueError, RecursionError):
        return None
    return found if "status" in found or "response" in found else None
