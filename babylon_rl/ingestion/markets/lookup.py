"""Fetching the market rows that one window's decisions need, from one world."""

from collections import defaultdict
from collections.abc import Collection, Sequence, Set
from dataclasses import dataclass
from datetime import datetime, timedelta
from operator import attrgetter
from typing import TypeVar

from babylon_rl.ingestion.markets.changes import PRICE_REACH
from babylon_rl.ingestion.markets.results import authority
from babylon_rl.ingestion.scopes import MarketScopes
from babylon_rl.ingestion.values import EPOCH
from babylon_rl.ingestion.windows import Window
from babylon_rl.store.database import Connection
from babylon_rl.store.market_data import find_market_rows, has_positions, newest_price
from babylon_rl.store.market_results import outcomes_between
from babylon_rl.store.market_rows import (
    MarketRow,
    ResultRow,
    StoredMarket,
    StoredOutcome,
    StoredPosition,
    StoredPrice,
    StoredReserves,
    StoredTicker,
    Subject,
)

M = TypeVar("M", bound=MarketRow)
R = TypeVar("R", bound=ResultRow)


@dataclass(frozen=True)
class WindowRows:
    """The results and prices that apply to a window, with one row for each thing described."""

    outcomes: list[StoredOutcome]
    markets: list[StoredMarket]
    has_pools: bool
    """Whether the world has positions for any market at all."""
    organizations: dict[str, str]
    """Each ticker's organization."""
    prices: list[StoredPrice]
    newest_price: StoredPrice | None


@dataclass(frozen=True)
class TradingRows:
    """What was traded in some prediction markets. These rows grow with the number of agents."""

    positions: list[StoredPosition]
    trades: list[StoredReserves]


async def window_rows(
    db: Connection,
    world: MarketScopes,
    wanted: Set[tuple[str, bool]],
    window: Window,
    horizon: timedelta,
) -> WindowRows:
    """Fetch what is known of the `wanted` markets, each with whether it is a prediction market."""
    scopes = world.scopes
    ids = {market for market, is_prediction in wanted if is_prediction}
    tickers = {market for market, is_prediction in wanted if not is_prediction}

    outcomes = await outcomes_between(db, scopes, window.previous().start, window.end + horizon)
    markets = await find_market_rows(db, StoredMarket, scopes, ids)

    ticker_rows = await find_market_rows(db, StoredTicker, scopes, tickers)
    ticker_rows.sort(key=lambda row: -row.rank)
    organizations = {row.ticker: row.organization for row in ticker_rows}
    listed = set(organizations.values())
    prices = await find_market_rows(db, StoredPrice, scopes, listed, _reach(window))
    newest = [await newest_price(db, scope) for scope in scopes]

    return WindowRows(
        outcomes=_applying(outcomes, world),
        markets=_applying(markets, world),
        has_pools=await has_positions(db, scopes),
        organizations=organizations,
        prices=_last_of_each(prices, "organization", "time"),
        newest_price=max(filter(None, newest), key=lambda price: price.time, default=None),
    )


async def trading_rows(
    db: Connection, world: MarketScopes, ids: Collection[str], window: Window
) -> TradingRows:
    """Fetch the positions in these prediction markets, and their trades around a window."""
    positions = await find_market_rows(db, StoredPosition, world.scopes, ids)
    positions.sort(key=lambda row: row.updated_at or EPOCH)
    trades = await find_market_rows(db, StoredReserves, world.scopes, ids, _reach(window))
    return TradingRows(
        _last_of_each(positions, "market", "id"), _last_of_each(trades, "market", "time")
    )


def _reach(window: Window) -> tuple[datetime, datetime]:
    return window.start - PRICE_REACH, window.end + PRICE_REACH


def _applying(results: Sequence[R], world: MarketScopes) -> list[R]:
    """Choose one row for each result. Where rival scopes disagree, there is none."""
    by_subject = defaultdict[Subject, dict[str, R]](dict)
    for row in sorted(results, key=authority):
        by_subject[row.subject._replace(scope="")][row.scope] = row
    chosen = []
    for by_scope in by_subject.values():
        rival_results = {row.result for scope, row in by_scope.items() if scope in world.rivals}
        if len(rival_results - {None}) <= 1:
            chosen.append(max(by_scope.values(), key=authority))
    return chosen


def _last_of_each(rows: Sequence[M], *key_fields: str) -> list[M]:
    """Keep the last row with each key, and put them in the order of their keys."""
    key_of = attrgetter(*key_fields)
    latest = {key_of(row): row for row in rows}
    return [latest[key] for key in sorted(latest)]
