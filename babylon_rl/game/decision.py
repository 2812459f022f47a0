"""A decision: one prompt, one reply, and what came of it. Every reward is worked out from one."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from enum import StrEnum
from typing import NamedTuple

from babylon_rl.game.actions import WAIT, Trade
from babylon_rl.game.chat import Prompt, Reply
from babylon_rl.game.orders import Refusal
from babylon_rl.game.replies import Intent


class TradeState(StrEnum):
    """How far a decision's trade is from having a profit."""

    NO_TRADE = "no_trade"
    SETTLED = "settled"
    WAITING = "waiting"
    """Its result is not known yet, and is still expected."""
    UNSETTLED = "unsettled"
    """Its result is not known, and is no longer waited for."""


class MissingFact(StrEnum):
    """What is missing for a trade to be settled."""

    QUOTE = "no_quote"
    OUTCOME = "no_outcome"
    PRICE = "no_price"
    HOLDING = "no_holding"
    DROPPED = "markets_dropped"
    """The game left the markets out of the prompt."""
    RESERVES = "no_reserves"
    BOOKS = "books_differ"
    """The market's books fit no rule."""
    TRUE_QUOTE = "stale_quote"
    """The game's prices show another quote than the prompt's."""


class BetResult(NamedTuple):
    """How one side of a prediction market was quoted, and how it ended."""

    price: float
    won: bool
    payout: float = 1.0
    """What a winning bet made, as a share of what its quote promised. A thin pool pays less."""


@dataclass(frozen=True)
class Settlement:
    """What a decision earned, or why that is not known."""

    state: TradeState
    profit: float | None = None
    """Beside doing nothing, so a sale or a close is measured against keeping the position."""
    cluster: str | None = None
    """Whose luck it shares: one prediction's, or that of an hour's perpetuals, which move alike."""
    unknown: MissingFact | None = None
    waits_until: datetime | None = None
    bet: BetResult | None = None
    """Only for a purchase in a prediction market that has resolved."""


NO_TRADE = Settlement(TradeState.NO_TRADE, 0.0)


@dataclass(frozen=True)
class Decision:
    """One prompt, one reply, what the game made of the reply, and what it earned."""

    prompt: Prompt
    reply: Reply
    bankroll: float
    """What its profit is a share of."""
    intent: Intent | None
    """None if the game could not read the reply."""
    refusal: Refusal | None = None
    """None if the game carried the reply out."""
    trade: Trade | None = None
    """Only if it was carried out."""
    settlement: Settlement = NO_TRADE
    bonus: float = 0.0
    """What a fresh reply gets from the opinions of the logged one, for taking the same action."""
    more: tuple[tuple[Trade, Settlement], ...] = ()
    """The trades after the first, where a reply has several orders."""

    @property
    def legs(self) -> list["Decision"]:
        """The decision once for each of its trades, as if that were its only one."""
        if not self.more:
            return [self]
        made = ((self.trade, self.settlement), *self.more)
        return [replace(self, trade=trade, settlement=paid, more=()) for trade, paid in made]

    def leg(self, number: int) -> "Decision":
        """Return one of its legs, or past the last of them the decision with no trade."""
        legs = self.legs
        return legs[number] if number < len(legs) else replace(self.with_trades(()), refusal=None)

    @property
    def trades(self) -> tuple[Trade, ...]:
        """All the trades that were carried out."""
        return (self.trade, *(trade for trade, _ in self.more)) if self.trade else ()

    def with_trades(
        self, trades: Sequence[Trade], settlements: Sequence[Settlement] = ()
    ) -> "Decision":
        """Return it with these trades in place of its own."""
        made = list(zip(trades, settlements or [NO_TRADE] * len(trades), strict=True))
        trade, settlement = made[0] if made else (None, NO_TRADE)
        return replace(self, trade=trade, settlement=settlement, more=tuple(made[1:]))

    @property
    def profit(self) -> float | None:
        """What its trades made beside doing nothing, or None while any of that is unknown."""
        total = self.settlement.profit
        for _, paid in self.more:
            total = None if total is None or paid.profit is None else total + paid.profit
        return total

    @property
    def is_readable(self) -> bool:
        """Whether the game could read an action in the reply."""
        return self.intent is not None

    @property
    def action_name(self) -> str | None:
        """The name of the action that was carried out, if one was. FINISH counts as WAIT."""
        if self.refusal or self.intent is None:
            return None
        return WAIT.name if self.intent.action.ends_tick else self.intent.action.name

    def acts_like(self, other: "Decision") -> bool:
        """Tell whether both carried out the same action. Trades may differ in their stakes."""
        if self.trade and other.trade:
            is_same_market = self.trade.market.upper() == other.trade.market.upper()
            return is_same_market and self.trade.side == other.trade.side
        return self.action_name is not None and self.action_name == other.action_name

    @property
    def stake_share(self) -> float:
        """The stake, as a share of the bankroll."""
        return (self.trade.stake or 0) / self.bankroll if self.trade else 0
