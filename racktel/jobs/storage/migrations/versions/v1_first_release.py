"""The tables of the first release. A new store is made at once at the newest."""

revision = "1"
down_revision = None
