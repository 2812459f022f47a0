"""The markets that each score depends on, and indexes for finding the scores that are due."""

import sqlalchemy as sa
from alembic import op

revision = "0006"
down_revision = "0005"


def upgrade() -> None:
    # It is filled by scoring, which replaces every earlier score, as their rules are older.
    op.create_table(
        "scored_trades",
        sa.Column("key", sa.Text, primary_key=True),
        sa.Column("market", sa.Text, primary_key=True, index=True),
        sa.Column("is_prediction", sa.Boolean, primary_key=True),
        sa.Column("hour", sa.DateTime, nullable=False, index=True),
    )
    op.create_index("ix_scores_recheck_at", "scores", ["recheck_at"])
    _partial_index("ix_scores_unjudged", "window_id", "unjudged IS NOT NULL")
    _partial_index("ix_scores_outdated", "key", "rules = ''")
    op.add_column("windows", sa.Column("scored_under", sa.Text))


def _partial_index(name: str, column: str, condition: str) -> None:
    where = sa.text(condition)
    op.create_index(name, "scores", [column], sqlite_where=where, postgresql_where=where)
