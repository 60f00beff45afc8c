"""What was sent to whom, and who wants nothing. Replicas share it, so that only one sends."""

import sqlalchemy as sa

from racktel.jobs.identity import storable
from racktel.jobs.storage.database import Database
from racktel.jobs.storage.schema import jobs, mailings, opt_outs


def sent(database: Database, kind: str, since: float) -> dict[str, float]:
    """By what each was about, those after that time."""
    query = sa.select(mailings.c.about, mailings.c.time)
    with database.reading() as connection:
        rows = connection.execute(query.where(mailings.c.kind == kind, mailings.c.time > since))
        return {row.about: row.time for row in rows}


def claim(database: Database, kind: str, about: str, now: float, unless_since: float) -> bool:
    """Notes a message before it is sent. Of several who ask at once, only one gets True."""
    insert = database.upsert(mailings).values(kind=kind, about=about, time=now)
    statement = insert.on_conflict_do_update(
        index_elements=["kind", "about"], set_={"time": now}, where=mailings.c.time <= unless_since
    )
    with database.writing() as connection:
        return connection.execute(statement.execution_options(preserve_rowcount=True)).rowcount == 1


def release(database: Database, kind: str, about: str, claimed_at: float) -> None:
    """For a message that is known not to have been sent."""
    own = mailings.c.kind == kind, mailings.c.about == about, mailings.c.time == claimed_at
    with database.writing() as connection:
        connection.execute(mailings.delete().where(*own))


def forget(database: Database, kind: str, before: float) -> None:
    old = mailings.c.kind == kind, mailings.c.time < before
    with database.writing() as connection:
        connection.execute(mailings.delete().where(*old))


def opted_out(database: Database) -> set[str]:
    with database.reading() as connection:
        return set(connection.scalars(sa.select(opt_outs.c.user)))


def set_opted_out(database: Database, user: str, is_out: bool) -> None:
    user = storable(user)
    insert = database.upsert(opt_outs).values(user=user).on_conflict_do_nothing()
    with database.writing() as connection:
        connection.execute(insert if is_out else opt_outs.delete().where(opt_outs.c.user == user))


def most_wasteful(database: Database, user: str, since: float, unit: str, limit: int) -> list[int]:
    """Keys of a user's jobs since then, by their wasted hours of `core` or `gpu`."""
    wasted = jobs.c[f"wasted_{unit}_hours"]
    query = sa.select(jobs.c.key).where(jobs.c.user == user, jobs.c.latest > since, wasted > 0)
    with database.reading() as connection:
        return [*connection.scalars(query.order_by(wasted.desc(), jobs.c.key).limit(limit))]
