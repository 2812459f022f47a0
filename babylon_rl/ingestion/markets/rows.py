"""Rows of the game's market tables, and the rows of the store that each becomes."""

from enum import IntEnum
from hashlib import sha256
from typing import Annotated, Any, ClassVar, NamedTuple

from pydantic import AfterValidator, ConfigDict, PlainValidator

from babylon_rl.game.history import Resolution
from babylon_rl.ingestion.fields import (
    Flag,
    LaxName,
    MarketId,
    Name,
    Number,
    Record,
    Time,
    to_market_id,
)
from babylon_rl.ingestion.refusals import Code, RecordError
from babylon_rl.ingestion.values import fold


class StoreRow(NamedTuple):
    table: str
    values: dict[str, Any]


class TickerRank(IntEnum):
    """How a ticker was tied to its organization. The lowest is trusted."""

    SNAPSHOT = 0
    ORGANIZATION = 1
    SPELT_AS_ID = 2
    SPELT_AS_NAME = 3


def _given(value: Any) -> Any:
    if value is None:
        raise ValueError("it is empty")
    return value


def _positive(value: float | None) -> float:
    if value is None:
        raise ValueError("it is empty, or not a finite number")
    if value <= 0:
        raise ValueError(f"it is {value:g}, and must be above zero")
    return value


def _not_negative(value: float | None) -> float:
    return 0.0 if value == 0 else _positive(value)


Key = Annotated[str, PlainValidator(lambda value: _given(to_market_id(value)))]
GivenFlag = Annotated[Flag, AfterValidator(_given)]
GivenTime = Annotated[Time, AfterValidator(_given)]
Positive = Annotated[Number, AfterValidator(_positive)]
NotNegative = Annotated[Number, AfterValidator(_not_negative)]


class GameRow(Record):
    """A row of the game's table of the same name. Only the columns listed are ever read."""

    model_config = ConfigDict(extra="ignore")

    marks: ClassVar[frozenset[str]]
    """The columns by which a row is known to be of this table."""

    @classmethod
    def columns(cls, *, required: bool = False) -> list[str]:
        return [
            field.alias or name
            for name, field in cls.model_fields.items()
            if field.is_required() or not required
        ]

    def store_rows(self) -> list[StoreRow]:
        raise NotImplementedError


class Market(GameRow):
    marks = frozenset({"id", "resolved"})

    id: Key
    resolved: GivenFlag
    resolution: Flag = None
    end_date: Time = None
    updated_at: Time = None
    yes_shares: Number = None
    no_shares: Number = None

    def store_rows(self) -> list[StoreRow]:
        has_reserves = min(self.yes_shares or 0, self.no_shares or 0) > 0
        values = {
            "digest": sha256(self.model_dump_json().encode()).hexdigest()[:32],
            "market": self.id.upper(),
            "resolution": self._resolution().value,
            "ends_at": self.end_date,
            "updated_at": self.updated_at,
            "yes_reserve": self.yes_shares if has_reserves else None,
            "no_reserve": self.no_shares if has_reserves else None,
        }
        return [StoreRow("markets", values)]

    def _resolution(self) -> Resolution:
        if not self.resolved:
            return Resolution.OPEN
        if "resolution" not in self.model_fields_set:
            raise RecordError(
                Code.MISSING_FIELD,
                "It is resolved, and has no resolution. Add true, false, or null if cancelled.",
            )
        if self.resolution is None:
            return Resolution.CANCELLED
        return Resolution.YES if self.resolution else Resolution.NO


class Position(GameRow):
    marks = frozenset({"marketid", "userid", "avgprice"})

    id: MarketId = None
    user_id: Key
    market_id: Key
    side: GivenFlag
    shares: NotNegative
    avg_price: NotNegative
    status: LaxName = None
    updated_at: Time = None

    def store_rows(self) -> list[StoreRow]:
        is_sold = (self.status or "").lower() == "closed"
        values = {
            "market": self.market_id.upper(),
            "id": self.id or f"{self.user_id} {self.side} {is_sold}",
            "user": self.user_id,
            "yes": self.side,
            "shares": 0.0 if is_sold else self.shares,
            "average_price": self.avg_price,
            "updated_at": self.updated_at,
        }
        return [StoreRow("positions", values)]


class PredictionPriceHistory(GameRow):
    marks = frozenset({"marketid", "yesshares"})

    market_id: Key
    yes_shares: NotNegative
    no_shares: NotNegative
    created_at: GivenTime
    event_type: LaxName = None

    def store_rows(self) -> list[StoreRow]:
        if (self.event_type or "").lower() == "resolution":
            return []  # It is no trade, and `Market` has the result.
        if not (self.yes_shares and self.no_shares):
            raise RecordError(Code.INVALID_FIELD, "yesShares and noShares must be above zero.")
        values = {
            "market": self.market_id.upper(),
            "time": self.created_at,
            "yes_reserve": self.yes_shares,
            "no_reserve": self.no_shares,
        }
        return [StoreRow("prediction_prices", values)]


class StockPrice(GameRow):
    marks = frozenset({"organizationid", "price", "timestamp"})

    organization_id: Key
    price: Positive
    timestamp: GivenTime

    def store_rows(self) -> list[StoreRow]:
        organization = self.organization_id
        values = {"organization": organization, "time": self.timestamp, "price": self.price}
        spelt = _ticker(fold(organization), organization, TickerRank.SPELT_AS_ID)
        return [StoreRow("stock_prices", values), spelt]


class PerpMarketSnapshot(GameRow):
    marks = frozenset({"ticker", "organizationid"})

    ticker: Key
    organization_id: Key

    def store_rows(self) -> list[StoreRow]:
        return [_ticker(self.ticker, self.organization_id, TickerRank.SNAPSHOT)]


class Organization(GameRow):
    marks = frozenset({"id", "name", "ticker"})

    id: Key
    ticker: Name = None
    name: LaxName = None

    def store_rows(self) -> list[StoreRow]:
        if self.ticker:
            return [_ticker(self.ticker, self.id, TickerRank.ORGANIZATION)]
        return [_ticker(fold(self.name), self.id, TickerRank.SPELT_AS_NAME)] if self.name else []


def _ticker(ticker: str, organization: str, rank: TickerRank) -> StoreRow:
    values = {"ticker": ticker.upper(), "rank": rank.value, "organization": organization}
    return StoreRow("tickers", values)


TABLES: dict[str, type[GameRow]] = {
    table.__name__: table
    for table in (
        Market,
        Position,
        PredictionPriceHistory,
        StockPrice,
        PerpMarketSnapshot,
        Organization,
    )
}
