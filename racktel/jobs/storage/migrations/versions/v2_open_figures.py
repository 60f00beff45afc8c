"""Figures with no column of their own, their coverage, hours for totals, and jobs' neighbours."""

from typing import Any

import sqlalchemy as sa
from alembic import op

from racktel.jobs.storage.finding_codes import in_report

revision = "2"
down_revision = "1"


def upgrade() -> None:
    op.add_column("jobs", sa.Column("figures", sa.JSON(none_as_null=True)))
    op.add_column("jobs", sa.Column("analysis_version", sa.Integer))
    op.add_column("jobs", sa.Column("details", sa.LargeBinary))
    op.add_column("jobs", sa.Column("failed_node", sa.Text))
    op.add_column("jobs", sa.Column("suspended", sa.Double))
    for unit in "core", "gpu":
        for part in "", "wasted_", "unmeasured_":
            op.add_column("jobs", sa.Column(f"{part}{unit}_hours", sa.Double))
    known = sa.column("suspended").is_not(None)
    op.create_index(
        "jobs_suspended", "jobs", ["suspended"], sqlite_where=known, postgresql_where=known
    )
    op.create_table(
        "dropped_samples",
        sa.Column("key", sa.BigInteger().with_variant(sa.Integer(), "sqlite"), primary_key=True),
        *_required(sa.Text(), "raw_id cluster host"),
        *_required(sa.Double(), "stored"),
        *_required(sa.LargeBinary(), "data"),
    )
    op.create_index("dropped_samples_raw_id", "dropped_samples", ["raw_id", "host", "stored"])
    op.create_table(
        "tenancies",
        *_required(sa.Text(), "raw_id cluster host"),
        *_required(sa.Double(), "since until reported_until"),
        sa.Column("cpus", sa.Double),
    )
    op.create_index("tenancies_raw_id", "tenancies", ["raw_id"])
    op.create_index("tenancies_host", "tenancies", ["host", "reported_until"])
    _add_events()
    _add_comparisons()
    _add_file_systems()
    _add_mailings_and_uids()
    _add_application()
    _add_for_reports()
    _add_totals_indexes()
    _add_capacities()
    _add_lustre_targets()
    _add_list_indexes()


def _add_application() -> None:
    op.add_column("jobs", sa.Column("application", sa.Text))
    op.create_index("jobs_application", "jobs", ["application", "began"])
    op.add_column("jobs", sa.Column("notes", sa.LargeBinary))
    op.create_table(
        "site_rules",
        sa.Column("key", sa.Integer, primary_key=True, autoincrement=False),
        *_required(sa.Text(), "text"),
    )


def _add_for_reports() -> None:
    op.add_column("jobs", sa.Column("lost_core_hours", sa.Double))
    op.add_column("jobs", sa.Column("lacks_energy", sa.Boolean))
    op.add_column("jobs", sa.Column("finding_codes", sa.Text))
    jobs = sa.table("jobs", *map(sa.column, ("key", "severity", "report", "finding_codes")))
    known, connection, last = sa.column("severity").is_not(None), op.get_bind(), -1
    some = sa.select(jobs.c.key, jobs.c.report).where(known).order_by(jobs.c.key).limit(5000)
    while found := connection.execute(some.where(jobs.c.key > last)).all():
        connection.execute(
            jobs.update().where(jobs.c.key == sa.bindparam("wanted")),
            [{"wanted": key, "finding_codes": in_report(report)} for key, report in found],
        )
        last = found[-1].key
    op.create_index(
        "jobs_finding_codes", "jobs", ["finding_codes"], sqlite_where=known, postgresql_where=known
    )


def _add_totals_indexes() -> None:
    orders = {
        "jobs_totals_by_owner": "cluster account user queue application finding_codes",
        "jobs_totals_by_work": "cluster queue application finding_codes account user",
    }
    values = """
        began latest state severity simulated uid cpus gpus runtime wait energy_kwh lost_core_hours
        core_hours wasted_core_hours unmeasured_core_hours gpu_hours wasted_gpu_hours
        unmeasured_gpu_hours lacks_energy
    """.split()
    if op.get_bind().dialect.name == "sqlite":
        block = "CAST(began / 131072 AS INTEGER)"
        for name, keys in orders.items():
            op.create_index(name, "jobs", [sa.text(block), *keys.split(), *values])


def _add_comparisons() -> None:
    key = sa.BigInteger().with_variant(sa.Integer(), "sqlite")
    op.create_table(
        "comparisons",
        sa.Column("job", key, primary_key=True, autoincrement=False),
        *_required(sa.Integer(), "format"),
        *_required(sa.Double(), "time"),
        *_required(sa.Text(), "cluster user application hosts"),
        *_required(sa.Boolean(), "simulated"),
        *_required(sa.LargeBinary(), "ratios"),
    )
    op.create_index("ix_comparisons_time", "comparisons", ["time"])


def _add_file_systems() -> None:
    op.create_table(
        "file_system_uses",
        sa.Column("job", sa.BigInteger, primary_key=True),
        sa.Column("file_system", sa.Text, primary_key=True),
        *_required(sa.Double(), "since until"),
        *_required(sa.LargeBinary(), "data"),
    )
    op.create_index("file_system_uses_until", "file_system_uses", ["until", "since", "file_system"])
    key = sa.Column("key", sa.BigInteger().with_variant(sa.Integer(), "sqlite"), primary_key=True)
    further = {
        "surveys_due": [key],
        "slowdowns": _required(sa.Double(), "since until") + _required(sa.LargeBinary(), "data"),
        "involvements": _required(sa.BigInteger(), "job") + _required(sa.LargeBinary(), "data"),
    }
    for table, columns in further.items():
        place = *_required(sa.Text(), "file_system"), *_required(sa.BigInteger(), "block")
        op.create_table(table, *place, *columns)
        op.create_index(f"{table}_block", table, ["file_system", "block"])
    op.create_index("slowdowns_until", "slowdowns", ["until"])
    op.create_index("involvements_job", "involvements", ["job"])


def _add_list_indexes() -> None:
    known = sa.column("wasted_core_hours").is_not(None)
    op.create_index(
        "jobs_wasted", "jobs", ["wasted_core_hours"], sqlite_where=known, postgresql_where=known
    )
    surveyed = """
        nodes runtime wait state queue user account severity began latest cpu_efficiency cluster uid
        application name finding_codes node_hours wasted_core_hours memory_efficiency gpu_efficiency
        start
    """.split()
    if op.get_bind().dialect.name == "sqlite":
        op.create_index("jobs_survey", "jobs", surveyed)


def _add_capacities() -> None:
    op.create_table(
        "capacities",
        sa.Column("cluster", sa.Text, primary_key=True),
        sa.Column("queue", sa.Text, primary_key=True),
        sa.Column("since", sa.Double, primary_key=True),
        *_required(sa.Double(), "until cpus gpus"),
        sqlite_with_rowid=False,
    )


def _add_lustre_targets() -> None:
    op.create_table(
        "lustre_targets",
        sa.Column("file_system", sa.Text, primary_key=True),
        sa.Column("hour", sa.Integer, primary_key=True),
        sa.Column("target", sa.Text, primary_key=True),
        sa.Column("is_watched", sa.Boolean, nullable=False),
    )


def _add_mailings_and_uids() -> None:
    op.create_index("jobs_uid", "jobs", ["uid", "began"])
    op.create_table(
        "mailings",
        sa.Column("kind", sa.Text, primary_key=True),
        sa.Column("about", sa.Text, primary_key=True),
        *_required(sa.Double(), "time"),
    )
    op.create_table("opt_outs", sa.Column("user", sa.Text, primary_key=True))


def _required(kind: Any, names: str) -> list[sa.Column[Any]]:
    return [sa.Column(name, kind, nullable=False) for name in names.split()]


def _add_events() -> None:
    op.create_table(
        "events",
        sa.Column("key", sa.BigInteger().with_variant(sa.Integer(), "sqlite"), primary_key=True),
        *_required(sa.Text(), "host cluster id part kind nature text summary"),
        *_required(sa.Text(), "aliases ends job source"),
        *_required(sa.Double(), "time until latest"),
        sa.Column("ended", sa.Double),
        *_required(sa.BigInteger(), "severity count"),
        *_required(sa.Boolean(), "lasting simulated"),
    )
    op.create_index("events_id", "events", ["host", "cluster", "id"], unique=True)
    op.create_index("events_host", "events", ["host", "latest"])
    op.create_index("events_latest", "events", ["latest"])
    op.create_index("events_time", "events", ["time"])
    op.create_table(
        "heartbeats",
        sa.Column("host", sa.Text, primary_key=True),
        sa.Column("cluster", sa.Text, primary_key=True),
        *_required(sa.Double(), "heard"),
        sa.Column("silent_since", sa.Double),
    )
