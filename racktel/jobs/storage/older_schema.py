"""Lets a reader, which may not change a store, query an older one as if it were up to date."""

import re
from typing import Any

import sqlalchemy as sa

from racktel.jobs.storage import schema


def fill_gaps(connection: sa.Connection) -> None:
    """On this connection, missing columns read as NULL and missing tables as empty.

    Each query gets common table expressions that shadow the tables. Temporary views would do the
    same, but a read-only replica of PostgreSQL cannot make them.
    """
    found = (_stand_in(connection, table) for table in schema.metadata.sorted_tables)
    stand_ins = ", ".join(filter(None, found))

    def rewrite(_: Any, cursor: Any, statement: str, parameters: Any, *rest: Any) -> Any:
        if own := re.match(r"WITH (RECURSIVE )?", statement):
            return f"{own[0]}{stand_ins}, {statement[own.end() :]}", parameters
        return f"WITH {stand_ins} {statement}", parameters

    if stand_ins:
        sa.event.listen(connection, "before_cursor_execute", rewrite, retval=True)


def _stand_in(connection: sa.Connection, table: sa.Table) -> str:
    dialect, inspector = connection.dialect, sa.inspect(connection)
    exists = inspector.has_table(table.name)
    present = {column["name"] for column in inspector.get_columns(table.name)} if exists else set()
    missing = [sa.cast(sa.null(), c.type).label(c.name) for c in table.c if c.name not in present]
    if not missing:
        return ""
    if exists:
        stored = sa.table(table.name, schema=inspector.default_schema_name)
        query = sa.select(sa.text("*"), *missing).select_from(stored)
    else:
        query = sa.select(*missing).where(sa.false())
    return f"{table.name} AS NOT MATERIALIZED ({query.compile(dialect=dialect)})"
