"""Replay: once its markets have resolved, a recorded prompt can pay any reply.

The logged reply is paid as any other is. The game's record of it only adds to what is known about
that moment, and holds for every reply that asks for the same thing.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from functools import cached_property
from zlib import crc32

from babylon_rl.envs.env import listed_actions, read_decision
from babylon_rl.envs.recorded import RecordedCall
from babylon_rl.game import payouts
from babylon_rl.game.actions import Trade
from babylon_rl.game.board import Holding, has_unread_markets
from babylon_rl.game.chat import Prompt, Reply
from babylon_rl.game.decision import BetResult, Decision, MissingFact, Settlement, TradeState
from babylon_rl.game.history import MarketHistory, MarketRecord, Resolution
from babylon_rl.game.markets import Pool, Reserves, deposit_of, moves_price_too_far, side_price
from babylon_rl.game.orders import Refusal
from babylon_rl.game.replies import write_reply

QuoteParser = Callable[[str, str, str], float | None]

_HOUR = timedelta(hours=1)
_PRICE_DELAY = timedelta(hours=2)
"""How long after its window a perpetual waits for a price. One that comes later still counts."""
_QUOTE_ROUNDING = 0.0051
"""Prompts quote whole percentages."""


@dataclass(frozen=True)
class ReplayOptions:
    """What settling a recorded prompt needs from the settings, and the time at which it is done."""

    horizon: timedelta
    """How long after its window a trade waits for its market."""
    default_bankroll: float
    now: datetime
    quote_parser: QuoteParser | None = None
    """The user's own, for prompts in a layout of their own."""


@dataclass(frozen=True)
class ReplayEnv:
    """A recorded prompt, with what its markets did afterwards. This is where a trade is paid."""

    call: RecordedCall
    history: MarketHistory
    options: ReplayOptions

    @property
    def prompt(self) -> Prompt:
        """The prompt as it was logged."""
        return self.call.prompt

    @property
    def has_quotes(self) -> bool:
        """Whether every list of markets in the prompt is in a layout that can be read."""
        if self.options.quote_parser:
            return True
        return bool(self.call.board.quotes) and not has_unread_markets(self.prompt.user)

    @cached_property
    def logged(self) -> Decision:
        """The decision that was logged, paid as any other reply would be."""
        return self.pay(self.call.reply)

    @property
    def markets_traded(self) -> set[tuple[str, bool]]:
        """The markets whose history is needed to pay the logged reply."""
        trades = filter(None, (self.call.trade, self._logged_trade))
        return {(trade.market.upper(), trade.side.is_prediction) for trade in trades}

    def actions(self, stakes: Sequence[float]) -> list[Trade | None]:
        """List the trades that the game would have carried out at these stakes."""
        listed = listed_actions(self.call.board, self.call.rules, stakes)
        return [trade for trade in listed if not self.pay(Reply(write_reply(trade))).refusal]

    def pay(self, reply: Reply) -> Decision:
        """Return what the game would have made of a reply, and its profit if that is known."""
        decision = self._read(reply)
        if self._asks_as_logged(decision):
            decision = self._as_recorded(decision)
        if (trade := decision.trade) is None:
            return decision
        settled = self._settle(trade)
        if isinstance(settled, Refusal):
            return replace(decision, refusal=settled, trade=None)
        return replace(decision, settlement=settled)

    def cut_down(self) -> "ReplayEnv":
        """Return an environment that pays alike, and holds only the market rows that it needs."""
        markets = {
            market: record.cut_down_for(self.call.agent, self.call.time)
            for market, record in self.history.markets.items()
        }
        return replace(self, history=replace(self.history, markets=markets))

    def _read(self, reply: Reply) -> Decision:
        call = self.call
        board = replace(call.board, quotes=()) if self.options.quote_parser else call.board
        bankroll = board.balance or self.options.default_bankroll
        return read_decision(call.prompt, reply, board, call.rules, bankroll)

    @cached_property
    def _logged_trade(self) -> Trade | None:
        return self._read(self.call.reply).trade

    def _asks_as_logged(self, decision: Decision) -> bool:
        if decision.trade and decision.trade == self._logged_trade:
            return True
        return decision.intent is not None and decision.intent == self.call.intent

    def _as_recorded(self, decision: Decision) -> Decision:
        call = self.call
        if decision.reply.text == call.reply.text:
            decision = replace(decision, intent=call.intent)  # With reasoning logged beside it.
        if call.carried_out is False:
            refusal = decision.refusal or Refusal.REFUSED_BY_GAME
            return replace(decision, refusal=refusal, trade=None)
        if call.trade or (call.carried_out and decision.intent and not decision.intent.order):
            return replace(decision, refusal=None, trade=call.trade)
        return decision

    def _settle(self, trade: Trade) -> Settlement | Refusal:
        price = self._price(trade)
        if price is None:
            is_unlisted = self.options.quote_parser and trade != self.call.trade
            if is_unlisted and trade.side.opens:
                return Refusal.UNKNOWN_MARKET
            return Settlement(TradeState.UNSETTLED, unknown=MissingFact.QUOTE)
        holding = None if trade.side.opens else self._holding(trade, price)
        if not (trade.side.opens or holding):
            return Settlement(TradeState.UNSETTLED, unknown=MissingFact.HOLDING)
        if trade.side.is_prediction:
            return self._settle_prediction(trade, price, holding)
        return self._settle_perp(trade, price, holding)

    def _price(self, trade: Trade) -> float | None:
        """Return the price of the trade's side, or of its perpetual, when the agent decided."""
        call, is_prediction = self.call, trade.side.is_prediction
        if parser := self.options.quote_parser:
            price = parser(call.prompt.user, trade.market, trade.side.value)
        elif quote := call.board.quote(trade.market, is_prediction):
            price = side_price(quote.price, trade.side) if is_prediction else quote.price
            if is_prediction:  # A quote of 0% or 100% is rounded.
                price = min(max(price, _QUOTE_ROUNDING / 2), 1 - _QUOTE_ROUNDING / 2)
        else:
            price = None
        if price is None and trade == call.trade:
            price = self._unquoted_price(trade)
        return price if price and price > 0 and (price < 1 or not is_prediction) else None

    def _unquoted_price(self, trade: Trade) -> float | None:
        """Find the recorded trade's price in the game's tables, or else from its shares."""
        call, market = self.call, trade.market.upper()
        if not trade.side.is_prediction:
            if call.time and (known := self.history.last_price(market, call.time)):
                return known[1] if call.time - known[0] <= _HOUR else None
            return call.shares and trade.stake and trade.stake * trade.leverage / call.shares
        record = self.history.markets.get(market)
        if record and call.time and (reserves := record.reserves_at(call.time)):
            return side_price(reserves.chance, trade.side)
        if not (trade.side.opens and trade.stake and call.shares):
            return None
        per_share = deposit_of(trade.stake, call.rules) / call.shares
        return per_share if call.rules.payout == "share" else per_share / (1 + per_share)

    def _holding(self, trade: Trade, price: float) -> Holding | None:
        call, side = self.call, trade.side
        for holding in call.board.held(trade.market, side.is_prediction):
            if not side.is_prediction or holding.side.is_yes == side.is_yes:
                return holding
        made = call.trade
        is_recorded = made and (made.market.upper(), made.side) == (trade.market.upper(), side)
        return call.holding_left(price) if is_recorded else None

    def _settle_prediction(
        self, trade: Trade, price: float, holding: Holding | None
    ) -> Settlement | Refusal:
        call, market = self.call, trade.market.upper()
        record = self.history.markets.get(market)
        reserves = self._reserves(record, side_price(price, trade.side))
        if trade != call.trade and (refusal := self._market_refusal(trade, record, reserves)):
            return refusal
        if record:  # The game's own table comes first, even while it says that the market is open.
            resolution, cluster = record.resolution, self._cluster(market)
        elif call.hour and (found := self._window_resolution(market, call.hour)):
            resolution, cluster = found[1], self._cluster(market, found[0])
        else:
            resolution, cluster = Resolution.OPEN, ""
        if resolution is Resolution.OPEN:
            return self._unknown(MissingFact.OUTCOME, self.options.horizon)
        if resolution is Resolution.CANCELLED:
            return Settlement(TradeState.SETTLED, 0.0, cluster)
        yes_won = resolution is Resolution.YES
        pool = self._pool(record, yes_won) if record and reserves else None
        outcome = payouts.SideOutcome(trade.side.is_yes == yes_won, price, reserves, pool)
        if holding:
            profit = payouts.sale_profit(trade, holding, outcome, call.rules)
            return Settlement(TradeState.SETTLED, profit, cluster)
        profit = payouts.bet_profit(trade, outcome, call.rules)
        bet = BetResult(price, outcome.won)
        if bet.won and (promised := (trade.stake or 0) * (1 / price - 1)):
            bet = bet._replace(payout=max(profit / promised, 0))
        return Settlement(TradeState.SETTLED, profit, cluster, bet=bet)

    def _window_resolution(self, market: str, hour: datetime) -> tuple[datetime, Resolution] | None:
        """Find the first result from this hour on. Simulated worlds use an id more than once."""
        known = self.history.window_outcomes.get((market, True), {})
        for when in sorted(known):
            if hour <= when <= hour + self.options.horizon and known[when] is not None:
                return when, Resolution.YES if known[when] else Resolution.NO
        return None

    def _reserves(self, record: MarketRecord | None, chance: float) -> Reserves | None:
        """Return the reserves behind the quote that the agent saw."""
        if record is None:
            return None
        then = record.reserves_at(self.call.time) if self.call.time else None
        if then and abs(then.chance - chance) <= _QUOTE_ROUNDING:
            return then
        known = then or record.last_reserves or next((after for _, after in record.trades), None)
        return known.at_chance(chance) if known else None

    def _market_refusal(
        self, trade: Trade, record: MarketRecord | None, reserves: Reserves | None
    ) -> Refusal | None:
        call = self.call
        if not (trade.side.opens and record):
            return None
        if record.ends_at and call.time and call.time > record.ends_at:
            return Refusal.MARKET_ENDED
        if reserves:
            _, after = reserves.buy(trade.side.is_yes, deposit_of(trade.stake or 0, call.rules))
            if moves_price_too_far(reserves.chance, after.chance, call.rules):
                return Refusal.MOVES_PRICE_TOO_FAR
        return None

    def _pool(self, record: MarketRecord, yes_won: bool) -> Pool | None:
        """Return the pool as it would have ended, had the agent done nothing at this prompt."""
        call, made = self.call, self.call.trade
        if record.positions is None or call.rules.payout == "share":
            return None
        pool = record.pool
        if not (made and self.history.markets.get(made.market.upper()) is record):
            return pool or Pool(0.0, 0.0)
        if pool is None:  # The recorded trade is missing, so these are not all of them.
            return None
        price = self._price(made)
        reserves = price and self._reserves(record, side_price(price, made.side))
        if not (price and reserves):
            return pool
        won = made.side.is_yes == yes_won
        if not made.side.opens:
            holding = self._holding(made, price)
            shares = call.shares or (payouts.shares_sold(made, holding, price) if holding else 0)
            return pool.plus(won, shares, shares * payouts.cost_of_share(holding, price))
        deposit = deposit_of(made.stake or 0, call.rules)
        shares = call.shares or reserves.buy(made.side.is_yes, deposit)[0]
        # What the agent sold later has left the pool already.
        for position in record.positions_of(call.agent):
            if position.yes == made.side.is_yes:
                deposit *= min(1, position.shares / shares)
                shares = min(shares, position.shares)
                break
        return pool.plus(won, -shares, -deposit)

    def _settle_perp(self, trade: Trade, price: float, holding: Holding | None) -> Settlement:
        call = self.call
        later = self._price_an_hour_on(trade.market.upper())
        if later is None or call.hour is None:
            return self._unknown(MissingFact.PRICE, min(self.options.horizon, _PRICE_DELAY))
        if holding:
            profit = payouts.close_profit(holding, price, later)
        else:
            profit = payouts.perp_profit(trade, later / price, call.rules)
        return Settlement(TradeState.SETTLED, profit, self._cluster(perpetuals_of(call.hour)))

    def _price_an_hour_on(self, ticker: str) -> float | None:
        """Return the last price within an hour of the decision, else its window's closing price."""
        call, history = self.call, self.history
        if call.time and history.prices.get(ticker):
            due = call.time + _HOUR
            if history.priced_until is None or history.priced_until < due:
                return None  # A later price within the hour may be on its way.
            if (known := history.last_price(ticker, due)) and known[0] > call.time:
                return known[1]
        return (
            history.window_outcomes.get((ticker, False), {}).get(call.hour) if call.hour else None
        )

    def _unknown(self, what: MissingFact, patience: timedelta) -> Settlement:
        deadline = self.call.hour and self.call.hour + _HOUR + patience
        if deadline and self.options.now < deadline:
            return Settlement(TradeState.WAITING, unknown=what, waits_until=deadline)
        return Settlement(TradeState.UNSETTLED, unknown=what)

    def _cluster(self, name: str, hour: datetime | None = None) -> str:
        source = f"{crc32(self.history.source.encode()):08x}"
        return f"{source}/{name}/{hour:%Y-%m-%dT%H}" if hour else f"{source}/{name}"


def perpetuals_of(hour: datetime) -> str:
    """Return the name of the cluster of an hour's perpetuals, without its source."""
    return f"perpetuals/{hour:%Y-%m-%dT%H}"


def same_markets(cluster: str) -> set[str]:
    """Return the names that a cluster may go by, whichever source and table it was settled from."""
    name = cluster.partition("/")[2]
    return {name, name.rpartition("/")[0] or name}
