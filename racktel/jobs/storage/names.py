"""Finds the stored names that typed text may mean, so that a search can use their indexes."""

from collections.abc import Sequence

import sqlalchemy as sa

from racktel.jobs.storage.schema import jobs

_FEW_NAMES = 2_000  # that a statement lists


def spellings(connection: sa.Connection, column: sa.ColumnElement[str], text: str) -> list[str]:
    """The text in each letter case that the column has. It steps from name to name in the index."""
    least = sa.select(sa.func.min(column).label("name"))
    steps = least.where(column > "").cte("steps", recursive=True)
    following = least.where(column > steps.c.name).correlate(steps).scalar_subquery()
    steps = steps.union_all(sa.select(following).where(steps.c.name.is_not(None)))
    alike = sa.select(steps.c.name).where(sa.func.length(steps.c.name) == len(text))
    return [name for name in connection.scalars(alike) if name.lower() == text.lower()]


def best_spellings(
    connection: sa.Connection, column: sa.ColumnElement[str], text: str
) -> list[str]:
    """`Ann` and `ann` can be two users."""
    is_there = connection.scalar(sa.select(sa.exists().where(column == text)))
    return [text] if is_there else spellings(connection, column, text)


def holds(connection: sa.Connection, part: str) -> sa.ColumnElement[bool]:
    """Whether a job's name has that part, in any letter case."""
    if not part.isascii():  # LIKE knows the cases of ASCII alone, in SQLite and in the C locale
        cases = ({one for one in (c, c.lower(), c.upper()) if len(one) == 1} for c in part)
        pattern = "".join(f"({'|'.join(map(_escaped, sorted(some)))})" for some in cases)
        return jobs.c.name.regexp_match(pattern)
    if connection.dialect.name == "sqlite":
        return jobs.c.name.contains(part, autoescape=True)
    return jobs.c.name.icontains(part, autoescape=True)


def _escaped(character: str) -> str:
    return f"\\{character}" if character.isascii() and not character.isalnum() else character


def job_names(connection: sa.Connection, part: str) -> Sequence[str] | None:
    """Those that have the part; None if they are many."""
    query = sa.select(jobs.c.name).where(holds(connection, part)).distinct()
    found = connection.scalars(query.limit(_FEW_NAMES + 1)).all()
    return found if len(found) <= _FEW_NAMES else None
