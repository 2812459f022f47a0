"""The game's market tables, and what links them to logs and scores."""

import os
from typing import Any

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"


def upgrade() -> None:
    _create_market_tables()
    _create_links()
    op.add_column("market_outcomes", _withdrawn())
    _index("market_outcomes", "source")
    _fill_folders()
    _read_market_rows_again()


def _create_market_tables() -> None:
    op.create_table(
        "markets",
        _serial(),
        *_required(sa.Text, "digest", "source", "scope", "market", "resolution"),
        *_optional(sa.DateTime, "ends_at", "updated_at"),
        *_optional(sa.Double, "yes_reserve", "no_reserve"),
        _withdrawn(),
    )
    _index("markets", "source")
    _index("markets", "market")
    op.create_table(
        "positions",
        *_required(sa.Text, "scope", "market", "id", "user"),
        *_required(sa.Boolean, "yes"),
        *_required(sa.Double, "shares", "average_price"),
        *_optional(sa.DateTime, "updated_at"),
        sa.PrimaryKeyConstraint("scope", "market", "id"),
    )
    op.create_table(
        "prediction_prices",
        *_required(sa.Text, "scope", "market"),
        *_required(sa.DateTime, "time"),
        *_required(sa.Double, "yes_reserve", "no_reserve"),
        sa.PrimaryKeyConstraint("scope", "market", "time"),
    )
    op.create_table(
        "stock_prices",
        *_required(sa.Text, "scope"),
        *_required(sa.DateTime, "time"),
        *_required(sa.Text, "organization"),
        *_required(sa.Double, "price"),
        sa.PrimaryKeyConstraint("scope", "time", "organization"),
    )
    op.create_table(
        "tickers",
        *_required(sa.Text, "scope", "ticker"),
        *_required(sa.Integer, "rank"),
        *_required(sa.Text, "organization"),
        sa.PrimaryKeyConstraint("scope", "ticker", "rank"),
    )
    op.create_table(
        "market_conflicts",
        _serial(),
        *_required(sa.Text, "scope", "market"),
        *_required(sa.Boolean, "is_prediction"),
        *_optional(sa.DateTime, "hour"),
        *_required(sa.JSON, "claims"),
    )


def _create_links() -> None:
    op.create_table(
        "folders",
        *_required(sa.Text, "name", "holds"),
        sa.PrimaryKeyConstraint("name", "holds"),
    )
    op.create_table(
        "sightings",
        _serial(),
        sa.Column("key", sa.Text, sa.ForeignKey("trajectories.key"), nullable=False),
        *_required(sa.Text, "folder"),
        sa.UniqueConstraint("key", "folder", name="uq_sightings"),
    )
    op.create_table(
        "market_changes",
        _serial(),
        *_optional(sa.Text, "market"),
        *_required(sa.Boolean, "is_prediction"),
        *_optional(sa.DateTime, "first", "last"),
    )
    op.create_table(
        "scored_markets",
        *_required(sa.DateTime, "hour"),
        *_required(sa.Text, "market"),
        *_required(sa.Boolean, "is_prediction"),
        sa.PrimaryKeyConstraint("hour", "market", "is_prediction"),
    )
    _index("scored_markets", "market")


def _fill_folders() -> None:
    db = op.get_bind()
    sources = db.scalars(sa.text("SELECT DISTINCT source FROM records"))
    rows = [{"name": name, "holds": "logs"} for name in set(map(_folder, sources))]
    scopes = db.scalars(sa.text("SELECT DISTINCT scope FROM market_outcomes"))
    rows += [{"name": name, "holds": "markets"} for name in scopes]
    if rows:
        op.bulk_insert(sa.table("folders", sa.column("name"), sa.column("holds")), rows)


def _folder(source: str) -> str:
    if source.startswith("postgres://"):
        return "/".join(source.split("/")[:4]) + "/"
    return source.removesuffix(os.path.basename(source))


def _read_market_rows_again() -> None:
    """Dumps of the market tables were refused until now, and some outcomes were misread."""
    op.execute("""
        UPDATE inputs SET stamp = '' WHERE name IN (
            SELECT source FROM rejects WHERE code IN ('not_a_trajectory', 'invalid_csv')
            UNION SELECT source FROM market_outcomes)
    """)
    op.execute("DELETE FROM cursors WHERE name LIKE 'postgres:%.market_outcomes'")


def _serial() -> sa.Column[int]:
    return sa.Column("id", sa.BigInteger().with_variant(sa.Integer(), "sqlite"), primary_key=True)


def _withdrawn() -> sa.Column[bool]:
    return sa.Column("withdrawn", sa.Boolean, nullable=False, server_default=sa.false())


def _required(kind: Any, *names: str) -> list[sa.Column[Any]]:
    return [sa.Column(name, kind, nullable=False) for name in names]


def _optional(kind: Any, *names: str) -> list[sa.Column[Any]]:
    return [sa.Column(name, kind) for name in names]


def _index(table: str, column: str) -> None:
    op.create_index(f"ix_{table}_{column}", table, [column])
