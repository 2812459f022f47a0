"""One recorded decision as an episode. Any reply to it is paid by what the markets did."""

import random
from collections.abc import Mapping, Set
from dataclasses import dataclass, field, replace
from datetime import datetime, timedelta

from babylon_rl.envs.replay import ReplayEnv, perpetuals_of
from babylon_rl.evaluation.causes import TRAINED_ON
from babylon_rl.evaluation.runner import StepResult
from babylon_rl.game.actions import Side, Trade
from babylon_rl.game.chat import Prompt, Reply
from babylon_rl.game.decision import Decision, MissingFact
from babylon_rl.game.markets import side_price
from babylon_rl.game.payouts import shares_sold
from babylon_rl.game.replies import write_reply
from babylon_rl.settings.plugins import Plugin

_HOUR = timedelta(hours=1)
_PERPETUAL_MOVE = 0.25
"""The move within an hour that a perpetual's risk is reckoned by."""


@dataclass
class ReplayEpisode:
    """A recorded decision. Its cluster is the market that the player chooses."""

    key: str
    """The trajectory that it is from."""
    env: ReplayEnv
    archetype: str
    hour: datetime
    trained_on: Set[str] = frozenset()
    perpetual_groups: Mapping[str, str] = field(default_factory=dict)
    oracle: Plugin | None = None
    done: bool = False

    @property
    def time(self) -> datetime:
        """Return when the decision was made."""
        return self.env.call.time or self.hour

    def prompt(self) -> Prompt:
        """Return the recorded prompt."""
        return self.env.prompt

    def baseline(self, name: str) -> Reply:
        """Return a baseline's reply. `scripted` is the recorded one, and `random` flips a coin."""
        call = self.env.call
        if name == "scripted":
            return call.reply
        if name == "oracle" and self.oracle:
            return Reply(self.oracle.text(call.prompt.user))
        if name == "nothing" or call.trade is None:
            return Reply(write_reply(None, ""))
        sides = (Side.OPEN_LONG, Side.OPEN_SHORT)
        if call.trade.side.is_prediction:
            sides = (Side.BUY_YES, Side.BUY_NO)
        side = random.Random(f"{self.key}{call.place}").choice(sides)
        stake = call.trade.stake or call.rules.default_stake
        return Reply(write_reply(replace(call.trade, side=side, stake=stake), ""))

    def step(self, reply: Reply) -> StepResult:
        """Pay a reply. A trade that cannot be settled makes nothing, and says why."""
        self.done = True
        decision = self.env.pay(reply)
        idle = StepResult(
            decision=decision,
            account=self.env.call.agent,
            bankroll=decision.bankroll,
            scenario="replay",
            archetype=self.archetype,
            time=self.time,
            risked=self._risked(decision.trade),
        )
        trade, cluster = decision.trade, decision.settlement.cluster
        if trade is None:
            return idle
        if cluster is None:
            return replace(idle, unsettled=str(decision.settlement.unknown))
        if cluster.partition("/")[2] in self.trained_on:
            return replace(idle, unsettled=TRAINED_ON)
        pnl = decision.profit or 0.0
        if trade.side.is_prediction:
            if_yes, if_no = self._at_the_quote(decision, trade)
            at_risk = 0.0 if if_yes or if_no else abs(pnl)
            closes_at = self._end_of(trade.market.upper())
            return replace(
                idle,
                cluster=cluster,
                pnl=pnl,
                if_yes=if_yes,
                if_no=if_no,
                at_risk=at_risk,
                closes_at=closes_at,
            )
        if self._shares_prices_with_training(trade):
            return replace(idle, unsettled=TRAINED_ON)
        if not self._is_hour_priced():
            return replace(idle, unsettled=MissingFact.PRICE.value)
        return replace(
            idle,
            cluster=f"{cluster}/{self.perpetual_groups.get(trade.market.upper(), '')}",
            pnl=pnl,
            at_risk=self._perpetual_risk(trade) or abs(pnl),
            closes_at=self.hour + _HOUR,
        )

    def _at_the_quote(self, decision: Decision, trade: Trade) -> tuple[float, float]:
        """Return what a trade makes on YES and on NO, from what was known when it was made.

        The pool's final payouts will not do, since they already lean towards the result.
        """
        board, bet = self.env.call.board, decision.settlement.bet
        quote = board.quote(trade.market, True)
        if bet:
            price = bet.price
        elif quote and 0 < quote.price < 1:
            price = side_price(quote.price, trade.side)
        else:
            return 0.0, 0.0
        shares = (trade.stake or 0) / price
        if not trade.side.opens:
            for holding in board.held(trade.market, True):
                if holding.side.is_yes == trade.side.is_yes:
                    shares = shares_sold(trade, holding, price)
            shares = -shares
        if_right, if_wrong = shares * (1 - price), -shares * price
        return (if_right, if_wrong) if trade.side.is_yes else (if_wrong, if_right)

    def _risked(self, trade: Trade | None) -> float:
        if not (trade and trade.side.opens):
            return 0.0
        return (trade.stake or 0) if trade.side.is_prediction else self._perpetual_risk(trade)

    def _perpetual_risk(self, trade: Trade) -> float:
        if trade.side.opens:
            return (trade.stake or 0) * min(1, trade.leverage * _PERPETUAL_MOVE)
        held = self.env.call.board.held(trade.market, False)
        return _PERPETUAL_MOVE * sum(holding.size for holding in held)

    def _shares_prices_with_training(self, trade: Trade) -> bool:
        """Tell whether training saw this hour's prices through a neighbouring hour's perpetuals.

        With a price history a perpetual is held for an hour, and so into the next window.
        """
        neighbours = (perpetuals_of(self.hour + step) for step in (-_HOUR, _HOUR))
        has_prices = trade.market.upper() in self.env.history.prices
        return has_prices and not self.trained_on.isdisjoint(neighbours)

    def _is_hour_priced(self) -> bool:
        """Tell whether the hour's last trade can be settled too, so that its cluster is whole."""
        history = self.env.history
        if not (history.prices and history.priced_until):
            return True
        return history.priced_until >= self.hour + 2 * _HOUR

    def _end_of(self, market: str) -> datetime | None:
        history = self.env.history
        if market in history.markets:
            return history.markets[market].ends_at
        results = history.window_outcomes.get((market, True), {})
        hours = [hour for hour, yes in results.items() if hour >= self.hour and yes is not None]
        return min(hours) + _HOUR if hours else None
