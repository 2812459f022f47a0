"""Each hour's totals, what each batch was shown, and indexes that keep queries off the history."""

import sqlalchemy as sa
from alembic import op

revision = "0011"
down_revision = "0010"

_COUNTS = (
    "trajectories",
    "llm_calls",
    "for_evaluation",
    "real_logs",
    "judge_scores",
    "unjudged",
    "single_ticks",
    "settled",
    "waiting",
    "unsettled",
)


def upgrade() -> None:
    op.create_table(
        "hour_totals",
        _serial(),
        sa.Column("hour", sa.DateTime, index=True),
        sa.Column("window_id", sa.Text),
        sa.Column("archetype", sa.Text, nullable=False),
        sa.Column("trainable", sa.Boolean, nullable=False),
        *(sa.Column(name, sa.Text) for name in ("rules", "basis", "dropped")),
        sa.Column("has_reward", sa.Boolean, nullable=False),
        sa.Column("has_advantage", sa.Boolean, nullable=False),
        sa.Column("batches", sa.Text),
        *(sa.Column(name, sa.Integer, nullable=False) for name in _COUNTS),
        *(sa.Column(name, sa.Double) for name in ("judge_min", "judge_sum", "judge_max")),
    )
    op.create_table("uncounted_hours", _serial(), sa.Column("hour", sa.DateTime))
    op.execute("INSERT INTO uncounted_hours (hour) SELECT DISTINCT hour FROM trajectories")
    op.add_column("batches", sa.Column("seen", sa.JSON))  # The next scoring fills it in.
    op.create_index("ix_scores_window_id_group_id", "scores", ["window_id", "group_id"])
    condition = sa.text("is_evaluation")
    op.create_index(
        "ix_trajectories_for_evaluation",
        "trajectories",
        ["hour"],
        sqlite_where=condition,
        postgresql_where=condition,
    )
    op.drop_index("ix_trajectories_simulated", "trajectories")
    op.drop_index("ix_scored_trades_market", "scored_trades")
    op.create_index("ix_scored_trades_market_hour", "scored_trades", ["market", "hour"])
    op.drop_index("ix_market_outcomes_scope", "market_outcomes")
    op.create_index("ix_market_outcomes_scope_hour", "market_outcomes", ["scope", "hour"])


def _serial() -> sa.Column[int]:
    return sa.Column("id", sa.BigInteger().with_variant(sa.Integer, "sqlite"), primary_key=True)
