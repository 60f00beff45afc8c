"""The job store's tables. A change here needs a higher VERSION and a file in migrations/."""

from typing import Any

import sqlalchemy as sa
from sqlalchemy import Column, Index, Table

from racktel.errors import RacktelError
from racktel.jobs.catalog import COLUMN_FIGURES

VERSION = 2

metadata = sa.MetaData()
_KEY = sa.BigInteger().with_variant(sa.Integer(), "sqlite")


def _columns(kind: Any, names: str, nullable: bool = True) -> list[Column[Any]]:
    return [Column(name, kind, nullable=nullable) for name in names.split()]


version = Table("racktel_schema", metadata, Column("version", sa.Integer, nullable=False))

# One row a run. Every column but `record` is derived, from it and from the job's tracks.
jobs = Table(
    "jobs",
    metadata,
    Column("key", _KEY, primary_key=True),
    # Never NULL, for ordering, dates and retention: the first and the last known time.
    *_columns(sa.Double, "began latest", nullable=False),
    *_columns(sa.Text, "id raw_id cluster user account queue state name exit_code", nullable=False),
    *_columns(sa.BigInteger, "severity uid nodes cpus gpus memory"),
    *_columns(sa.Double, "runtime wait node_hours submit start end last_seen time_limit"),
    *_columns(sa.Boolean, "shared simulated", nullable=False),
    *_columns(sa.Double, " ".join(COLUMN_FIGURES)),
    *_columns(sa.Text, "cancelled_by nodelist", nullable=False),
    *_columns(sa.LargeBinary, "record report"),
    Column("figures", sa.JSON(none_as_null=True)),  # by name, those that have no column
    Column("analysis_version", sa.Integer),  # NULL: from before analyses had versions
    Column("details", sa.LargeBinary),  # coverage and former keys
    Column("failed_node", sa.Text),
    Column("application", sa.Text),  # empty or NULL: not known
    Column("notes", sa.LargeBinary),  # executables, demand and standard findings
    # For totals: used hours are those given, less the wasted and the unmeasured.
    *_columns(sa.Double, "suspended core_hours wasted_core_hours unmeasured_core_hours"),
    *_columns(sa.Double, "gpu_hours wasted_gpu_hours unmeasured_gpu_hours"),
    Column("lost_core_hours", sa.Double),
    Column("lacks_energy", sa.Boolean),  # true if `energy_kwh` is of only a part of the run
    Column("finding_codes", sa.Text),
)
for _name in ("began", "latest", "id", "raw_id"):
    Index(f"jobs_{_name}", jobs.c[_name])
for _name in ("cluster", "user", "account", "queue", "state", "name", "application"):
    Index(f"jobs_{_name}", jobs.c[_name], jobs.c.began)
Index("jobs_uid", jobs.c.uid, jobs.c.began)  # for visitors whose name is not known
for _name in ("severity", "runtime", "nodes", "wait", "node_hours", "suspended", *COLUMN_FIGURES):
    _known = jobs.c[_name].is_not(None)
    Index(f"jobs_{_name}", jobs.c[_name], sqlite_where=_known, postgresql_where=_known)
_known = jobs.c.wasted_core_hours.is_not(None)
Index("jobs_wasted", jobs.c.wasted_core_hours, sqlite_where=_known, postgresql_where=_known)
_known = jobs.c.severity.is_not(None)
Index("jobs_finding_codes", jobs.c.finding_codes, sqlite_where=_known, postgresql_where=_known)

# All that a report sums, by blocks of time and within them by group, so that SQLite neither reads
# the table nor sorts. PostgreSQL groups by hashing, and needs no such thing.
TOTALS_SECONDS = 2**17
TOTALS_BLOCK = sa.cast(jobs.c.began.op("/")(sa.literal_column(str(TOTALS_SECONDS))), sa.Integer)
# The later a key stands, the more small groups there are to merge; hence two orders.
TOTALS_ORDERS = {
    "jobs_totals_by_owner": ("cluster", "account", "user", "queue", "application", "finding_codes"),
    "jobs_totals_by_work": ("cluster", "queue", "application", "finding_codes", "account", "user"),
}
_TOTALS_VALUES = """
    began latest state severity simulated uid cpus gpus runtime wait energy_kwh lost_core_hours
    core_hours wasted_core_hours unmeasured_core_hours gpu_hours wasted_gpu_hours
    unmeasured_gpu_hours lacks_energy
""".split()
for _name, _keys in TOTALS_ORDERS.items():
    Index(_name, TOTALS_BLOCK, *jobs.c[*_keys, *_TOTALS_VALUES]).ddl_if(dialect="sqlite")

# What lists are mostly filtered by and drawn of. SQLite reads this five times as fast as the table.
SURVEYED = """
    nodes runtime wait state queue user account severity began latest cpu_efficiency cluster uid
    application name finding_codes node_hours wasted_core_hours memory_efficiency gpu_efficiency
    start
""".split()
Index("jobs_survey", *jobs.c[*SURVEYED]).ddl_if(dialect="sqlite")

# The CPUs and GPUs in service, of a queue or (with none named) a cluster, which is in lower case.
capacities = Table(
    "capacities",
    metadata,
    Column("cluster", sa.Text, primary_key=True),
    Column("queue", sa.Text, primary_key=True),
    Column("since", sa.Double, primary_key=True),
    *_columns(sa.Double, "until cpus gpus", nullable=False),
    sqlite_with_rowid=False,
)
job_hosts = Table(
    "job_hosts",
    metadata,
    Column("host", sa.Text, primary_key=True),
    Column("job", sa.BigInteger, primary_key=True),
    sqlite_with_rowid=False,
)
timelines = Table(
    "timelines",
    metadata,
    Column("job", sa.BigInteger, primary_key=True),
    Column("signal", sa.Text, primary_key=True),
    Column("data", sa.LargeBinary, nullable=False),
)
# How a run's nodes compared with each other. `time` is its end, and `cluster` in lower case.
comparisons = Table(
    "comparisons",
    metadata,
    Column("job", _KEY, primary_key=True, autoincrement=False),
    Column("format", sa.Integer, nullable=False),
    Column("time", sa.Double, nullable=False, index=True),
    *_columns(sa.Text, "cluster user application hosts", nullable=False),
    Column("simulated", sa.Boolean, nullable=False),
    Column("ratios", sa.LargeBinary, nullable=False),
)
# The thinned samples of one job id on one host.
tracks = Table(
    "tracks",
    metadata,
    Column("raw_id", sa.Text, primary_key=True),
    Column("cluster", sa.Text, primary_key=True),
    Column("host", sa.Text, primary_key=True),
    Column("latest", sa.Double, nullable=False, index=True),
    Column("data", sa.LargeBinary, nullable=False),
)
# What thinning took out of a track, for as long as samples that belong among it may still come.
dropped_samples = Table(
    "dropped_samples",
    metadata,
    Column("key", _KEY, primary_key=True),
    *_columns(sa.Text, "raw_id cluster host", nullable=False),
    Column("stored", sa.Double, nullable=False),
    Column("data", sa.LargeBinary, nullable=False),
    Index("dropped_samples_raw_id", "raw_id", "host", "stored"),
)
# When each run was at work on each host, by the host's clock. It tells a job of its neighbours.
tenancies = Table(
    "tenancies",
    metadata,
    *_columns(sa.Text, "raw_id cluster host", nullable=False),
    *_columns(sa.Double, "since until reported_until", nullable=False),
    Column("cpus", sa.Double),
    Index("tenancies_raw_id", "raw_id"),
    Index("tenancies_host", "host", "reported_until"),
)
# Samples that are safe, but not yet in the tracks. Writers only append, so they never conflict.
inbox = Table(
    "inbox",
    metadata,
    Column("key", _KEY, primary_key=True),
    Column("raw_id", sa.Text, nullable=False),
    Column("urgent", sa.Integer, nullable=False),
    Column("data", sa.LargeBinary),  # NULL: only the job's accounting or neighbours changed
    Index("inbox_raw_id", "raw_id", "urgent"),
)
# When a message of each kind was last sent about a user or a job.
mailings = Table(
    "mailings",
    metadata,
    Column("kind", sa.Text, primary_key=True),
    Column("about", sa.Text, primary_key=True),
    Column("time", sa.Double, nullable=False),
)
opt_outs = Table("opt_outs", metadata, Column("user", sa.Text, primary_key=True))
# The text of the site's rules, in one row.
site_rules = Table(
    "site_rules",
    metadata,
    Column("key", sa.Integer, primary_key=True, autoincrement=False),
    Column("text", sa.Text, nullable=False),
)
hosts = Table(
    "hosts",
    metadata,
    Column("name", sa.Text, primary_key=True),
    Column("cluster", sa.Text, primary_key=True),
    Column("last_seen", sa.Double, nullable=False),
)
events = Table(
    "events",
    metadata,
    Column("key", _KEY, primary_key=True),
    *_columns(sa.Text, "host cluster id part kind nature text summary", nullable=False),
    *_columns(sa.Text, "aliases ends job source", nullable=False),
    # `latest` is the last time at which it held, and far ahead while it still does.
    *_columns(sa.Double, "time until latest", nullable=False),
    Column("ended", sa.Double),
    *_columns(sa.BigInteger, "severity count", nullable=False),
    *_columns(sa.Boolean, "lasting simulated", nullable=False),
    Index("events_id", "host", "cluster", "id", unique=True),
    Index("events_host", "host", "latest"),
    Index("events_latest", "latest"),
    Index("events_time", "time"),
)
# When each host's own node tier was last heard. `hosts` also counts what others say of a host.
heartbeats = Table(
    "heartbeats",
    metadata,
    Column("host", sa.Text, primary_key=True),
    Column("cluster", sa.Text, primary_key=True),
    Column("heard", sa.Double, nullable=False),
    Column("silent_since", sa.Double),  # set while an event says that it is silent
)

# Each run's use of each shared file system. It is kept as long as the run's timelines.
file_system_uses = Table(
    "file_system_uses",
    metadata,
    Column("job", sa.BigInteger, primary_key=True),
    Column("file_system", sa.Text, primary_key=True),
    *_columns(sa.Double, "since until", nullable=False),
    Column("data", sa.LargeBinary, nullable=False),
    Index("file_system_uses_until", "until", "since", "file_system"),
)
# The blocks of time in which a file system is to be surveyed again. Writers only append.
surveys_due = Table(
    "surveys_due",
    metadata,
    Column("key", _KEY, primary_key=True),
    Column("file_system", sa.Text, nullable=False),
    Column("block", sa.BigInteger, nullable=False),
    Index("surveys_due_block", "file_system", "block"),
)
# What the surveys found. `block` is the one in which a slowdown began.
slowdowns = Table(
    "slowdowns",
    metadata,
    Column("file_system", sa.Text, nullable=False),
    Column("block", sa.BigInteger, nullable=False),
    *_columns(sa.Double, "since until", nullable=False),
    Column("data", sa.LargeBinary, nullable=False),
    Index("slowdowns_block", "file_system", "block"),
    Index("slowdowns_until", "until"),
)
involvements = Table(
    "involvements",
    metadata,
    Column("file_system", sa.Text, nullable=False),
    *_columns(sa.BigInteger, "block job", nullable=False),
    Column("data", sa.LargeBinary, nullable=False),
    Index("involvements_block", "file_system", "block"),
    Index("involvements_job", "job"),
)

lustre_targets = Table(
    "lustre_targets",
    metadata,
    Column("file_system", sa.Text, primary_key=True),
    Column("hour", sa.Integer, primary_key=True),
    Column("target", sa.Text, primary_key=True),
    Column("is_watched", sa.Boolean, nullable=False),
)


def stored_version(connection: sa.Connection) -> int:
    """0 for a database with no job store in it."""
    if not sa.inspect(connection).has_table(version.name):
        return 0
    found: int = connection.scalar(sa.select(version.c.version)) or 0
    if found > VERSION:
        raise RacktelError(
            f"the job store has schema version {found}, and this racktel knows only up to "
            f"{VERSION}; upgrade racktel"
        )
    return found
