"""The agents that have been forgotten, and what batches held of them."""

import sqlalchemy as sa
from alembic import op

revision = "0009"
down_revision = "0008"


def upgrade() -> None:
    op.create_table(
        "forgotten_agents",
        sa.Column("pseudonym", sa.Text, primary_key=True),
        sa.Column("created_at", sa.DateTime, nullable=False),
    )
    op.create_table(
        "forgotten_members",
        sa.Column("batch_id", sa.BigInteger, sa.ForeignKey("batches.id"), primary_key=True),
        sa.Column("pseudonym", sa.Text, primary_key=True),
        sa.Column("trajectories", sa.Integer, nullable=False),
        sa.Column("clusters", sa.JSON, nullable=False),
        sa.Column("last_hour", sa.DateTime),
    )
