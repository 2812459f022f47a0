"""The store's copies of the rows of the game's market tables. Ids and tickers are in capitals."""

from datetime import datetime
from typing import ClassVar, NamedTuple

from pydantic import BaseModel, ConfigDict

from babylon_rl.game.history import Resolution


class Subject(NamedTuple):
    """What a result is about. Only a row of `market_outcomes` has an hour."""

    scope: str
    market: str
    is_prediction: bool
    hour: datetime | None


class MarketRow(BaseModel):
    """A row of one of the store's market tables."""

    model_config = ConfigDict(defer_build=True)

    table: ClassVar[str]
    scope: str = ""
    """The folder or database that it came from. It is filled in when the row is written."""


class ResultRow(MarketRow):
    """A row in which a source says what a market's result is, or that it has none yet."""

    id: int = 0
    """It is given by the store, and grows with the time of arrival."""
    digest: str
    source: str = ""
    market: str
    withdrawn: bool = False
    """Whether its source no longer has it."""

    @property
    def subject(self) -> Subject:
        """What the row is about."""
        raise NotImplementedError

    @property
    def result(self) -> str | None:
        """The result in words, or None while the market is open."""
        raise NotImplementedError


class StoredMarket(ResultRow):
    """A prediction market, from the game's `Market` table."""

    table = "markets"

    resolution: Resolution
    ends_at: datetime | None
    updated_at: datetime | None
    yes_reserve: float | None
    no_reserve: float | None

    @property
    def subject(self) -> Subject:
        """The market."""
        return Subject(self.scope, self.market, True, None)

    @property
    def result(self) -> str | None:
        """YES, NO or CANCELLED, or None while the market is open."""
        return None if self.resolution is Resolution.OPEN else self.resolution.value.upper()


class StoredOutcome(ResultRow):
    """One hour's result or closing price, from the game's `market_outcomes` table."""

    table = "market_outcomes"

    hour: datetime | None
    is_prediction: bool
    price: float | None
    payload: bytes = b""
    """The compressed original. Queries that do not need it leave it out."""

    @property
    def subject(self) -> Subject:
        """The market in that hour."""
        return Subject(self.scope, self.market, self.is_prediction, self.hour)

    @property
    def result(self) -> str | None:
        """YES, NO or a stock's closing price, or None while the market is open."""
        if self.price is None:
            return None
        if self.is_prediction:
            return "YES" if self.price else "NO"
        return str(self.price)


class StoredPosition(MarketRow):
    """One player's shares in a prediction market."""

    table = "positions"

    market: str
    id: str
    user: str
    yes: bool
    shares: float
    average_price: float
    updated_at: datetime | None
    pnl: float | None = None
    """What the game paid, once it has."""


class StoredPerpPosition(MarketRow):
    """A position in a perpetual. Whose it is, is not kept."""

    table = "perp_positions"

    ticker: str
    id: str
    size: float
    """Negative for a short."""
    entry_price: float
    opened_at: datetime
    closed_at: datetime | None
    pnl: float | None


class StoredBasePrice(MarketRow):
    """The price around which an organization's perpetual has its curve."""

    table = "base_prices"

    organization: str
    price: float


class StoredReserves(MarketRow):
    """A prediction market's reserves after a trade."""

    table = "prediction_prices"

    market: str
    time: datetime
    yes_reserve: float
    no_reserve: float


class StoredPrice(MarketRow):
    """An organization's stock price at one time."""

    table = "stock_prices"

    organization: str
    time: datetime
    price: float


class StoredTicker(MarketRow):
    """The organization whose stock price a perpetual follows."""

    table = "tickers"

    ticker: str
    rank: int
    """Of a ticker's rows, the one with the lowest rank applies."""
    organization: str
