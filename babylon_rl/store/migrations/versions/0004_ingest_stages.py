"""The staging area and the windows, which pass records from one ingest stage to the next."""

import sqlalchemy as sa
from alembic import op

revision = "0004"
down_revision = "0003"


def upgrade() -> None:
    _create_staging_area()
    _create_windows()
    # What an input had rejected is now counted from the rejects themselves.
    op.drop_column("inputs", "refused")
    op.drop_column("inputs", "rules")


def _create_staging_area() -> None:
    op.create_table(
        "staged_records",
        _id(autoincrement=False),
        sa.Column("source", sa.Text, nullable=False, index=True),
        sa.Column("position", sa.Text, nullable=False),
        sa.Column("scenario_hint", sa.Text),
        sa.Column("key", sa.Text, nullable=False, index=True),
        sa.Column("earlier_key", sa.Text),
        sa.Column("revision", sa.Text, nullable=False),
        sa.Column("facts_json", sa.Text, nullable=False),
        sa.Column("role", sa.Text, index=True),
        sa.Column("superseded", sa.Boolean, nullable=False, server_default=sa.false()),
    )
    op.create_table(
        "staged_originals",
        _id(autoincrement=False),
        sa.Column("payload", sa.LargeBinary, nullable=False),
    )


def _create_windows() -> None:
    op.create_table(
        "windows",
        _id(autoincrement=True),
        sa.Column("start", sa.DateTime, index=True),
        sa.Column("hours", sa.Integer, nullable=False),
        sa.Column("closed", sa.Boolean, nullable=False),
        sa.Column("agents", sa.Integer, nullable=False),
        sa.Column("trajectories", sa.Integer, nullable=False),
        sa.Column("actions", sa.BigInteger, nullable=False),
        sa.Column("min_pnl", sa.Double),
        sa.Column("mean_pnl", sa.Double),
        sa.Column("max_pnl", sa.Double),
    )
    op.create_table("ungrouped_hours", _id(autoincrement=True), sa.Column("hour", sa.DateTime))
    op.execute("INSERT INTO ungrouped_hours (hour) SELECT DISTINCT hour FROM trajectories")


def _id(*, autoincrement: bool) -> sa.Column[int]:
    kind = sa.BigInteger().with_variant(sa.Integer(), "sqlite")
    return sa.Column("id", kind, primary_key=True, autoincrement=autoincrement)
