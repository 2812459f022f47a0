"""The version that shadows each archetype's calls."""

import sqlalchemy as sa
from alembic import op

revision = "0008"
down_revision = "0007"


def upgrade() -> None:
    op.create_table(
        "shadows",
        sa.Column("archetype", sa.Text, primary_key=True),
        sa.Column("version", sa.Text, sa.ForeignKey("versions.version"), nullable=False),
    )
