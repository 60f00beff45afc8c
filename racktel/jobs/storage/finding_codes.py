"""The codes of a job's findings, kept beside them as `,one,other,` for SQL to match and group."""

from collections.abc import Iterable
from typing import Any

import sqlalchemy as sa

from racktel.jobs.model import Finding, IoSize
from racktel.jobs.packing import Unreadable, unpack
from racktel.jobs.storage.schema import jobs

HAS_FINDINGS = jobs.c.severity.is_not(None)
# The first release wrote the findings alone.
LACKS_CODES = HAS_FINDINGS & jobs.c.finding_codes.is_(None)


def joined(findings: Iterable[Finding]) -> str | None:
    codes = sorted({finding.code for finding in findings})
    return f",{','.join(codes)}," if codes else None


def split(text: str | None) -> list[str]:
    return text[1:-1].split(",") if text else []


def in_report(report: bytes | None) -> str | None:
    """From the column `report`. One damaged row must not cost a search or a migration."""
    try:
        return joined(unpack(report or b"", tuple[tuple[Finding, ...], tuple[IoSize, ...]])[0])
    except Unreadable:
        return None


def having(connection: sa.Connection, code: str) -> sa.ColumnElement[bool]:
    """Among the jobs with findings, those that have this one."""
    wanted = f",{code.lower()},"
    # The comparison leads SQLite to this column's index, which spares it the table.
    coded = (jobs.c.finding_codes > "") & jobs.c.finding_codes.icontains(wanted, autoescape=True)
    older = connection.execute(sa.select(jobs.c.key, jobs.c.report).where(LACKS_CODES))
    keys = [key for key, report in older if wanted in (in_report(report) or "").lower()]
    if not keys:
        return coded
    # Written out, since a statement takes only some thousands of parameters.
    listed: sa.BindParameter[Any] = sa.bindparam(None, keys, expanding=True, literal_execute=True)
    return coded | jobs.c.key.in_(listed)
