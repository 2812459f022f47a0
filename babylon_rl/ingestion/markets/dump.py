"""Writing stored market rows as dumps of the game's tables, which ingest reads back."""

import json
from collections.abc import Iterable, Iterator
from typing import Any

from babylon_rl.game.history import Resolution
from babylon_rl.game.venues import board_of
from babylon_rl.ingestion.markets.lookup import TradingRows, WindowRows
from babylon_rl.ingestion.neutral import prompt_of, stated_in
from babylon_rl.ingestion.schema import Trajectory
from babylon_rl.ingestion.values import storable
from babylon_rl.settings import GameRules
from babylon_rl.store.market_rows import MarketRow, StoredMarket
from babylon_rl.store.originals import decompress

_COLUMNS = {
    "Market": {
        "id": "market",
        "endDate": "ends_at",
        "updatedAt": "updated_at",
        "yesShares": "yes_reserve",
        "noShares": "no_reserve",
    },
    "Position": {
        "id": "id",
        "userId": "user",
        "marketId": "market",
        "side": "yes",
        "shares": "shares",
        "avgPrice": "average_price",
        "updatedAt": "updated_at",
        "pnl": "pnl",
    },
    "PerpPosition": {
        "id": "id",
        "ticker": "ticker",
        "entryPrice": "entry_price",
        "openedAt": "opened_at",
        "closedAt": "closed_at",
        "realizedPnL": "pnl",
    },
    "OrganizationState": {"id": "organization", "basePrice": "price"},
    "PredictionPriceHistory": {
        "marketId": "market",
        "yesShares": "yes_reserve",
        "noShares": "no_reserve",
        "createdAt": "time",
    },
    "StockPrice": {"organizationId": "organization", "price": "price", "timestamp": "time"},
}
"""The store's column for each of the game's."""
_RESOLUTIONS = {Resolution.YES: True, Resolution.NO: False}


def markets_named(trajectory: Trajectory, rules: GameRules) -> Iterator[tuple[str, bool]]:
    """List every market that a trajectory's prompts show or its actions may name."""
    for step in trajectory.steps:
        for call in step.llm_calls:
            for quote in board_of(prompt_of(call, rules, stated_in(call))).quotes:
                yield quote.market.upper(), quote.is_prediction
    for action in trajectory.actions:
        result = action.result if isinstance(action.result, dict) else {}
        for fields in (action.parameters, result):
            for name in fields.keys() & {"marketId", "market", "ticker"}:
                market = storable(str(fields[name]).upper())
                yield from [(market, True), (market, False)]


def as_dumps(rows: WindowRows, traded: TradingRows) -> dict[str, Iterable[Any]]:
    """Return each market table's rows in the game's shape, by the table's name.

    The newest price is included, since it shows up to what time prices are known.
    """
    newest = [rows.newest_price] if rows.newest_price else []
    perps = rows.perpetuals
    return {
        "market_outcomes": (json.loads(decompress(row.payload)) for row in rows.outcomes),
        "Market": map(_market, rows.markets),
        "Position": (
            _renamed("Position", row) | {"status": "active" if row.pnl is None else "resolved"}
            for row in traded.positions
        ),
        "PerpPosition": (
            _renamed("PerpPosition", row)
            | {"side": "long" if row.size > 0 else "short", "size": abs(row.size)}
            for row in perps.positions
        ),
        "OrganizationState": (_renamed("OrganizationState", row) for row in perps.base_prices),
        "PredictionPriceHistory": (
            _renamed("PredictionPriceHistory", row) for row in traded.trades
        ),
        "StockPrice": (_renamed("StockPrice", row) for row in [*perps.prices, *newest]),
        "PerpMarketSnapshot": (
            {"ticker": ticker, "organizationId": organization}
            for ticker, organization in perps.organizations.items()
        ),
    }


def _market(market: StoredMarket) -> dict[str, Any]:
    return _renamed("Market", market) | {
        "resolved": market.resolution is not Resolution.OPEN,
        "resolution": _RESOLUTIONS.get(market.resolution),
    }


def _renamed(table: str, row: MarketRow) -> dict[str, Any]:
    return {theirs: getattr(row, ours) for theirs, ours in _COLUMNS[table].items()}
