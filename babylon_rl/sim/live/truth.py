"""What only the simulator knows: the true chances at each prompt, and what any trade is worth."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime

from babylon_rl.game import payouts
from babylon_rl.game.actions import Side, Trade
from babylon_rl.game.board import Board
from babylon_rl.game.chat import Prompt
from babylon_rl.game.markets import Pool, PoolPosition, side_price
from babylon_rl.game.orders import carry_out
from babylon_rl.game.replies import read_reply
from babylon_rl.sim.live.books import RULES, Market, Receipt

ORACLE_STAKE = 50.0


@dataclass(frozen=True)
class Truth:
    """One logged step."""

    trajectory_id: str
    step: int
    time: datetime
    prompt: Prompt
    reply: str
    """The last one that the agent gave."""
    trade: Trade | None
    receipt: Receipt | None
    board: Board
    chances: Mapping[str, float]
    """The true chance of YES in each market shown, given its quote and this prompt's headlines."""
    markets: Mapping[str, Market]
    """Those markets, as they stood when play ended."""
    cancelled_share: float

    @property
    def paid(self) -> float | None:
        """What the logged action really made. None for a trade whose result is still unknown."""
        return self.receipt.profit if self.receipt else 0.0

    def trade_in(self, reply: str) -> Trade | None:
        """Return the trade that the game would make of a reply to this prompt, if any."""
        intent = read_reply(reply, RULES)
        trade = carry_out(intent.order, self.board, RULES) if intent and intent.order else None
        return trade if isinstance(trade, Trade) else None

    def expected_profit(self, trade: Trade | None) -> float:
        """Return a trade's mean profit beside doing nothing, after fees, slippage and the pool."""
        if trade is None or trade.side is Side.CLOSE_POSITION:
            return 0.0
        if not trade.side.is_prediction:  # Its price has no drift, which leaves the two fees.
            return -2 * RULES.perp_fee * (trade.stake or 0)
        chance = self.chances[trade.market]
        if_yes, if_no = self._profit_if(trade, yes_won=True), self._profit_if(trade, yes_won=False)
        return (1 - self.cancelled_share) * (chance * if_yes + (1 - chance) * if_no)

    def best_trade(self, stake: float = ORACLE_STAKE) -> Trade | None:
        """Return the oracle's bet at this stake. It knows the chances, and not the outcomes."""
        sides = (Side.BUY_YES, Side.BUY_NO)
        bets = [Trade(market, side, stake) for market in self.chances for side in sides]
        return max([None, *bets], key=self.expected_profit)

    def _profit_if(self, trade: Trade, *, yes_won: bool) -> float:
        market = self.markets[trade.market]
        positions = (
            PoolPosition(held.account.id, held.yes, held.shares, held.average_price)
            for held in market.positions.values()
        )
        outcome = payouts.SideOutcome(
            won=trade.side.is_yes == yes_won,
            price=side_price(market.price, trade.side),
            reserves=market.reserves.at_chance(market.price),
            pool=Pool.of(positions, yes_won),
        )
        if trade.side.opens:
            return payouts.bet_profit(trade, outcome, RULES)
        holdings = self.board.held(trade.market, is_prediction=True)
        sold = next(held for held in holdings if held.side.is_yes == trade.side.is_yes)
        return payouts.sale_profit(trade, sold, outcome, RULES)


def share_of_oracle(
    truths: Sequence[Truth], trades: Sequence[Trade | None], stake: float = ORACLE_STAKE
) -> float | None:
    """Return the trades' expected profit over the oracle's, or None if it would never trade.

    Each bet is taken at the oracle's stake, so that staking more does not pass for skill.
    """
    earned = best = 0.0
    for truth, trade in zip(truths, trades, strict=True):
        alike = Trade(trade.market, trade.side, stake) if trade and trade.side.opens else trade
        earned += truth.expected_profit(alike)
        best += truth.expected_profit(truth.best_trade(stake))
    return earned / best if best else None
