"""What the console reads: each run's results, who served each trajectory, and windows' stats."""

import sqlalchemy as sa
from alembic import op

revision = "0010"
down_revision = "0009"


def upgrade() -> None:
    op.create_table(
        "run_results",
        sa.Column("id", sa.BigInteger().with_variant(sa.Integer, "sqlite"), primary_key=True),
        sa.Column("run_id", sa.Text, index=True),
        sa.Column("archetype", sa.Text, nullable=False),
        sa.Column("version", sa.Text, index=True),
        sa.Column("outcome", sa.Text, nullable=False),
        sa.Column("reason", sa.Text, nullable=False),
        sa.Column("report", sa.Text),
        sa.Column("created_at", sa.DateTime, nullable=False),
    )
    # An earlier run gave its last verdict's reason as its own, which shows the version it trained.
    op.execute("""
        INSERT INTO run_results (run_id, archetype, version, outcome, reason, created_at)
        SELECT runs.id, archetype, version, runs.outcome, runs.reason, versions.created_at
        FROM versions JOIN runs ON runs.reason = versions.reason AND runs.created_at = (
            SELECT max(created_at) FROM runs AS began WHERE began.created_at <= versions.created_at
        )
        ORDER BY versions.created_at
    """)
    op.add_column("runs", sa.Column("ended_at", sa.DateTime))
    op.add_column("windows", sa.Column("stats", sa.JSON))  # The next scoring fills it in.
    op.add_column("trajectories", sa.Column("served_by", sa.Text))
    op.execute("""
        UPDATE trajectories SET served_by = (
            SELECT CASE WHEN min(version) < max(version) THEN 'several' ELSE min(version) END
            FROM calls WHERE calls.key = trajectories.key
        )
        WHERE key IN (SELECT key FROM calls)
    """)
    op.create_index("ix_trajectories_agent_id_hour", "trajectories", ["agent_id", "hour"])
    op.create_index("ix_rejects_code", "rejects", ["code"])
    op.create_index("ix_versions_created_at", "versions", ["created_at"])
    op.create_index("ix_versions_state", "versions", ["state"])
