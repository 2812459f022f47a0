"""Settling each recorded trade against what its market then did."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from enum import StrEnum
from zlib import crc32

from sqlalchemy import select
from sqlalchemy.ext.asyncio import AsyncConnection

from babylon_rl.market.actions import Side, Trade, positive
from babylon_rl.market.settlement import Position
from babylon_rl.rewards.decisions import Choice
from babylon_rl.storage.tables import market_outcomes
from babylon_rl.trajectories.scopes import scopes_of
from babylon_rl.trajectories.windows import Window

QuoteParser = Callable[[str, str, str], float | None]
_SOLD = {Side.SELL_YES: Side.BUY_YES, Side.SELL_NO: Side.BUY_NO}


class State(StrEnum):
    NO_TRADE = "no_trade"
    SETTLED = "settled"
    WAITING = "waiting"
    UNSETTLED = "unsettled"


@dataclass(frozen=True)
class Settlement:
    state: State
    profit: float | None = None
    market: str | None = None
    """Whose luck it shares: one prediction's, or that of an hour's perpetuals, which move alike."""


class Hindsight:
    """What the markets of one source did, from a window's start to its horizon."""

    def __init__(self, horizon: timedelta, quote: QuoteParser, now: datetime) -> None:
        self.horizon = horizon
        self.quote = quote
        self.now = now
        self.scope = ""
        self.prices = defaultdict[tuple[str, bool], dict[datetime, float]](dict)

    def deadline(self, hour: datetime) -> datetime:
        return hour + timedelta(hours=1) + self.horizon

    def settle(self, choice: Choice, hour: datetime) -> Settlement:
        """A prediction settles when it resolves, and a perpetual at the end of its window."""
        if not (choice.is_trade and choice.executed):
            return Settlement(State.NO_TRADE, 0.0)
        if choice.trade is None or (position := self._position(choice, choice.trade)) is None:
            return Settlement(State.UNSETTLED)
        known = self.prices[position.market.upper(), position.side.is_prediction]
        when = min((one for one in known if hour <= one <= hour + self.horizon), default=None)
        if when is None:
            return Settlement(State.WAITING if self.now < self.deadline(hour) else State.UNSETTLED)
        name = position.market.upper() if position.side.is_prediction else "perpetuals"
        market = f"{crc32(self.scope.encode()):08x}/{name}/{when:%Y-%m-%dT%H}"
        if choice.trade.side.opens:
            return Settlement(State.SETTLED, position.profit(known[when]), market)
        return Settlement(State.SETTLED, position.stake - position.value(known[when]), market)

    def _position(self, choice: Choice, trade: Trade) -> Position | None:
        """What was bought, or what a sale gave up: selling is judged against keeping."""
        side = _held_side(trade, choice)
        shares = positive(choice.result.get("shares"))
        if side is None:
            return None
        market = trade.market
        if trade.side is Side.CLOSE_POSITION:  # It may name the position, not the ticker.
            market = str(choice.result.get("ticker") or market)
        leverage = 1.0 if side.is_prediction else trade.leverage

        def possible(price: float | None) -> float | None:
            return (
                price if price and price > 1e-9 and (price < 1 or not side.is_prediction) else None
            )

        price = possible(trade.stake and shares and trade.stake * leverage / shares) or possible(
            self.quote(choice.call.user_prompt, market, side.value)
        )
        stake = trade.stake or (price and shares and shares * price / leverage)
        if not (price and stake):
            return None
        return Position(market, side, stake, 1 - price if side is Side.BUY_NO else price, leverage)


async def hindsight_for(
    db: AsyncConnection, keys: Sequence[str], window: Window, blank: Callable[[], Hindsight]
) -> dict[str, Hindsight]:
    """For each trajectory whose source has outcomes."""
    outcomes = market_outcomes.c
    scope_of = await scopes_of(db, keys)
    by_scope = {scope: blank() for scope in set(scope_of.values())}
    for scope, hindsight in by_scope.items():
        hindsight.scope = scope
        in_reach = outcomes.hour.between(window.start, window.end + hindsight.horizon)
        query = select(*outcomes["market", "is_prediction", "hour", "price"]).order_by(outcomes.id)
        for row in await db.execute(
            query.where(outcomes.scope == scope, in_reach, outcomes.price.is_not(None))
        ):
            hindsight.prices[row.market, row.is_prediction][row.hour] = row.price
    return {key: by_scope[scope] for key, scope in scope_of.items()}


def _held_side(trade: Trade, choice: Choice) -> Side | None:
    if trade.side is not Side.CLOSE_POSITION:
        return _SOLD.get(trade.side, trade.side)
    held = str(choice.result.get("side")).lower().removeprefix("open_")
    return {"long": Side.OPEN_LONG, "short": Side.OPEN_SHORT}.get(held)
