"""The game's own books, a version's scope, and its trades beside the upstream's."""

import sqlalchemy as sa
from alembic import op

revision = "0012"
down_revision = "0011"


def upgrade() -> None:
    op.execute("""
        UPDATE trajectories SET simulated = false
        WHERE simulated AND substr(trajectory_id, 1, 4) <> 'sim-'
    """)
    op.add_column(
        "versions", sa.Column("scope", sa.Text, nullable=False, server_default="decisions")
    )
    op.add_column("calls", sa.Column("asked", sa.Text))
    op.create_table(
        "pairs",
        sa.Column("id", sa.BigInteger().with_variant(sa.Integer, "sqlite"), primary_key=True),
        sa.Column("agent", sa.Text, nullable=False),
        sa.Column("version", sa.Text, nullable=False),
        sa.Column("prompt", sa.LargeBinary, nullable=False),
        sa.Column("reply", sa.Text, nullable=False),
        sa.Column("upstream_reply", sa.Text),
        sa.Column("filed", sa.Boolean, nullable=False, server_default=sa.false()),
        sa.Column("market", sa.Text),
        sa.Column("upstream_market", sa.Text),
        sa.Column("created_at", sa.DateTime, nullable=False, index=True),
        sa.Index("ix_pairs_market", "version", "market"),
        sa.Index("ix_pairs_upstream_market", "version", "upstream_market"),
    )
