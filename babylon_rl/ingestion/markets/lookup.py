"""Fetching the market rows that one window's decisions need, from one world."""

from collections import defaultdict
from collections.abc import Iterable, Set
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

from sqlalchemy import ColumnElement, Select, Table, select
from sqlalchemy.ext.asyncio import AsyncConnection

from babylon_rl.ingestion.markets.changes import PRICE_REACH
from babylon_rl.ingestion.markets.results import Row, Subject, authority, result_of
from babylon_rl.ingestion.scopes import World
from babylon_rl.ingestion.values import EPOCH
from babylon_rl.ingestion.windows import Window
from babylon_rl.store import tables
from babylon_rl.store.database import pages


@dataclass(frozen=True)
class WindowRows:
    """Rows of the store, one for each thing that they describe."""

    outcomes: list[Row]
    markets: list[Row]
    positions: list[Row]
    has_pools: bool
    """Whether the world has positions for any market at all."""
    trades: list[Row]
    organizations: dict[str, str]
    """By ticker."""
    prices: list[Row]
    newest_price: Row | None


async def window_rows(
    db: AsyncConnection,
    world: World,
    wanted: Set[tuple[str, bool]],
    window: Window,
    horizon: timedelta,
) -> WindowRows:
    """Fetch what is known of the `wanted` markets, each with whether it is a prediction market."""

    def rows_of(table: Table) -> Select[*tuple[Any, ...]]:
        return select(table).where(table.c.scope.in_(world.scopes))

    async def fetch(
        query: Select[*tuple[Any, ...]], column: ColumnElement[str], among: Iterable[str]
    ) -> list[Row]:
        """Return the rows with those of the scope that is trusted most last."""
        rows: list[Row] = []
        for page in pages(sorted(among)):
            rows += map(dict, (await db.execute(query.where(column.in_(page)))).mappings())
        return sorted(rows, key=lambda row: world.scopes.index(row["scope"]))

    ids = {market for market, is_prediction in wanted if is_prediction}
    tickers = {market for market, is_prediction in wanted if not is_prediction}
    span = (window.start - PRICE_REACH, window.end + PRICE_REACH)

    table = tables.market_outcomes
    in_reach = table.c.hour.between(window.previous().start, window.end + horizon)
    outcomes = await fetch(rows_of(table).where(in_reach), table.c.scope, world.scopes)
    markets = await fetch(rows_of(tables.markets), tables.markets.c.market, ids)

    table = tables.positions
    positions = await fetch(rows_of(table), table.c.market, ids)
    positions.sort(key=lambda row: row["updated_at"] or EPOCH)
    has_pools = bool(positions or (await db.execute(rows_of(table).limit(1))).first())

    table = tables.prediction_prices
    trades = await fetch(rows_of(table).where(table.c.time.between(*span)), table.c.market, ids)

    named = await fetch(rows_of(tables.tickers), tables.tickers.c.ticker, tickers)
    named.sort(key=lambda row: -row["rank"])
    organizations = {row["ticker"]: row["organization"] for row in named}

    table = tables.stock_prices
    around = rows_of(table).where(table.c.time.between(*span))
    prices = await fetch(around, table.c.organization, set(organizations.values()))
    newest: list[Row] = []
    for scope in world.scopes:
        last = select(table).where(table.c.scope == scope).order_by(table.c.time.desc()).limit(1)
        newest += map(dict, (await db.execute(last)).mappings())

    return WindowRows(
        outcomes=_applying(outcomes, world),
        markets=_applying(markets, world),
        positions=_last_of_each(positions, "market", "id"),
        has_pools=has_pools,
        trades=_last_of_each(trades, "market", "time"),
        organizations=organizations,
        prices=_last_of_each(prices, "organization", "time"),
        newest_price=max(newest, key=lambda row: row["time"], default=None),
    )


def _applying(results: list[Row], world: World) -> list[Row]:
    """Choose one row for each result. Where rival scopes disagree, there is none."""
    by_subject = defaultdict[Subject, dict[str, Row]](dict)
    for row in sorted(results, key=authority):
        by_subject[Subject.of(row)._replace(scope="")][row["scope"]] = row
    chosen = []
    for by_scope in by_subject.values():
        rival_results = {result_of(row) for scope, row in by_scope.items() if scope in world.rivals}
        if len(rival_results - {None}) <= 1:
            chosen.append(max(by_scope.values(), key=authority))
    return chosen


def _last_of_each(rows: list[Row], *key: str) -> list[Row]:
    """Keep the last row with each key, and put them in the order of their keys."""
    latest = {tuple(row[name] for name in key): row for row in rows}
    return [latest[identity] for identity in sorted(latest)]
