"""Figures that need no column of their own, and the version of each job's analysis."""

import sqlalchemy as sa
from alembic import op

revision = "2"
down_revision = "1"


def upgrade() -> None:
    op.add_column("jobs", sa.Column("figures", sa.JSON(none_as_null=True)))
    op.add_column("jobs", sa.Column("analysis_version", sa.Integer))
