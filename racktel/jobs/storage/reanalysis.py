"""Applies today's analysis to stored jobs, a few at a time, beside whatever else writes."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

import sqlalchemy as sa

from racktel.errors import describe
from racktel.jobs.analysis.analyse import VERSION
from racktel.jobs.analysis.findings.evidence import UNEVENTFUL
from racktel.jobs.analysis.findings.rule import Rules
from racktel.jobs.model import Job
from racktel.jobs.packing import unpack
from racktel.jobs.records import Record
from racktel.jobs.storage import circumstances, digest, rows, writing
from racktel.jobs.storage.accounted_energy import note_tenancies
from racktel.jobs.storage.database import Database, StoreError
from racktel.jobs.storage.schema import jobs, tracks

_ROWS = 500
_SAMPLED_TOGETHER = 10
_ATTEMPTS = 5  # a running tier may save a job while it is worked out here


@dataclass
class Reanalysed:
    """Some jobs, after their turn."""

    count: int = 0
    changes: list[tuple[Job, Job]] = field(default_factory=list)  # as it was, and as it is
    problems: list[str] = field(default_factory=list)

    def note(self, old: Job | None, new: Job) -> None:
        if old and (old != replace(new, key=old.key) or old.coverage != new.coverage):
            self.changes.append((old, new))


def outdated(database: Database, keys: Sequence[int]) -> list[int]:
    """Those of them that an earlier analysis made."""
    older = sa.func.coalesce(jobs.c.analysis_version, 0) < VERSION
    with database.reading() as connection:
        found = set(connection.scalars(sa.select(jobs.c.key).where(older)))
    return [key for key in keys if key in found]


def reanalyse(
    database: Database, keys: Sequence[int], rules: Rules, dry_run: bool = False
) -> Iterator[Reanalysed]:
    """What each step yields is saved, so the caller may stop after any. A dry run only reads."""
    if not dry_run:
        database.prepare()
    done: set[str] = set()
    for some in writing.chunks(keys, _ROWS):
        has_samples = sa.exists().where(tracks.c.raw_id == jobs.c.raw_id)
        query = sa.select(jobs.c.key, jobs.c.raw_id, has_samples).where(jobs.c.key.in_(some))
        with database.reading() as connection:
            found = connection.execute(query.order_by(jobs.c.key)).all()
        step = _unsampled(
            database, [key for key, _, sampled in found if not sampled], rules, dry_run
        )
        raw_ids = [*dict.fromkeys(i for _, i, sampled in found if sampled and i not in done)]
        step.count = len(some) - len(raw_ids)
        yield step
        done.update(raw_ids)
        for together in writing.chunks(raw_ids, _SAMPLED_TOGETHER):
            yield _sampled(database, together, rules, dry_run)


def _problem(job: str, error: Exception) -> str:
    if isinstance(error, StoreError):
        raise error
    return f"job {job} stays as it was: {describe(error)}"


def _unsampled(database: Database, keys: list[int], rules: Rules, dry_run: bool) -> Reanalysed:
    step, query = Reanalysed(), jobs.select().where(jobs.c.key.in_(keys))
    with database.reading() as connection:
        before = {row["key"]: dict(row) for row in connection.execute(query).mappings()}
    stored, results = {}, {}
    for key, row in before.items():
        try:
            stored[key] = rows.job_in(row), row["record"] and unpack(row["record"], Record)
        except Exception as error:
            step.problems.append(_problem(row["id"], error))
    records = {key: record for key, (_, record) in stored.items() if record}
    with database.reading() as connection:
        known = circumstances.of_records(connection, [*records.values()])
    around = dict(zip(records, known, strict=True))
    for key, (old, record) in stored.items():
        try:
            job = digest.renewed(old, record, rules, around.get(key, UNEVENTFUL))
            results[key] = old, record, job
        except Exception as error:
            step.problems.append(_problem(old.id, error))
    if dry_run:
        for old, _, job in results.values():
            step.note(old, job)
    if dry_run or not results:
        return step
    with database.writing() as connection:
        database.lock_all_jobs(connection)
        updates = []
        for now in connection.execute(query).mappings().all():
            # One that has changed meanwhile was given today's analysis by whoever changed it.
            if now["key"] in results and dict(now) == before[now["key"]]:
                old, record, job = results[now["key"]]
                row = rows.row_of(job, record) | {"analysis_version": VERSION}
                if any(now[name] != value for name, value in row.items()):
                    updates.append(row | {"wanted": old.key})
                step.note(old, job)
        if updates:
            connection.execute(jobs.update().where(jobs.c.key == sa.bindparam("wanted")), updates)
        older = (record for old, record, _ in results.values() if record and not old.coverage)
        note_tenancies(connection, older)
    return step


def _sampled(database: Database, raw_ids: Sequence[str], rules: Rules, dry_run: bool) -> Reanalysed:
    step, left = Reanalysed(len(raw_ids)), [*raw_ids]
    for _ in range(_ATTEMPTS):
        drafts = []
        for raw_id in left:
            try:
                drafts.append(digest.Draft(database, raw_id, rules, time.time(), always=True))
            except Exception as error:
                step.problems.append(_problem(raw_id, error))
        saved = {one.raw_id for one in drafts} if dry_run else {*digest.save(database, drafts)}
        for summary in (
            one for draft in drafts if draft.raw_id in saved for one in draft.summaries
        ):
            step.note(summary.old, summary.job)
        if not (left := [draft.raw_id for draft in drafts if draft.raw_id not in saved]):
            break
    return step
