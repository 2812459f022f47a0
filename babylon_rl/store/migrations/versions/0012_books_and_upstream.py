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
    op.add_column("calls", sa.Column("upstream_reply", sa.Text))
    op.add_column("calls", sa.Column("forecasts", sa.JSON))
    op.create_table(
        "pairs",
        sa.Column("id", sa.BigInteger().with_variant(sa.Integer, "sqlite"), primary_key=True),
        sa.Column("agent", sa.Text, nullable=False),
        sa.Column("version", sa.Text, nullable=False),
        sa.Column("system", sa.LargeBinary, nullable=False),
        sa.Column("prompt", sa.LargeBinary, nullable=False),
        sa.Column("reply", sa.Text, nullable=False),
        sa.Column("upstream_reply", sa.Text),
        sa.Column("stated", sa.JSON),
        sa.Column("filed", sa.Boolean, nullable=False, server_default=sa.false()),
        sa.Column("waited", sa.Boolean, nullable=False, server_default=sa.false()),
        sa.Column("market", sa.Text),
        sa.Column("upstream_market", sa.Text),
        sa.Column("created_at", sa.DateTime, nullable=False, index=True),
        sa.Index("ix_pairs_market", "version", "market"),
        sa.Index("ix_pairs_upstream_market", "version", "upstream_market"),
    )
    _add_books()


def _add_books() -> None:
    op.add_column("positions", sa.Column("pnl", sa.Double))
    unpaid = sa.text("pnl IS NULL")
    op.create_index(
        "ix_positions_unpaid",
        "positions",
        ["scope", "market"],
        sqlite_where=unpaid,
        postgresql_where=unpaid,
    )
    op.create_table(
        "perp_positions",
        sa.Column("scope", sa.Text, primary_key=True),
        sa.Column("ticker", sa.Text, primary_key=True),
        sa.Column("id", sa.Text, primary_key=True),
        sa.Column("size", sa.Double, nullable=False),
        sa.Column("entry_price", sa.Double, nullable=False),
        sa.Column("opened_at", sa.DateTime, nullable=False),
        sa.Column("closed_at", sa.DateTime),
        sa.Column("pnl", sa.Double),
        sa.Index("ix_perp_positions_scope_closed_at", "scope", "closed_at"),
    )
    op.create_table(
        "base_prices",
        sa.Column("scope", sa.Text, primary_key=True),
        sa.Column("organization", sa.Text, primary_key=True),
        sa.Column("price", sa.Double, nullable=False),
    )
    # The next ingest reads again each dump that may hold the books.
    op.execute("""
        UPDATE inputs SET stamp = ''
        WHERE name NOT LIKE 'postgres:%' AND (records = 0 OR lower(name) LIKE '%position%')
    """)
