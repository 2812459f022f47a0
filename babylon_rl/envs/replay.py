"""Replay: what any reply to a logged prompt would have made, given how its markets ended.

The logged reply is paid as any other is. The game's record of it only adds to what is known about
that moment, and holds for every reply that asks for the same thing.
A *cluster* names trades that share their luck: one prediction market's, or an hour's perpetuals'.
The name begins with a digest of its *source*, the folder or database of the market tables.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from functools import cached_property
from zlib import crc32

from babylon_rl.envs.env import listed_actions
from babylon_rl.envs.recorded import RecordedCall
from babylon_rl.game import markets
from babylon_rl.game.actions import Trade
from babylon_rl.game.board import Holding, Quote, Unpriced
from babylon_rl.game.chat import Prompt, Reply
from babylon_rl.game.decision import BetResult, Decision, MissingFact, Settlement, TradeState
from babylon_rl.game.history import (
    QUOTE_ROUNDING,
    MarketHistory,
    MarketRecord,
    PerpRecord,
    Resolution,
)
from babylon_rl.game.markets import Curve, Payout, PerpOutcome, Pool, Reserves, SideOutcome
from babylon_rl.game.orders import Refusal
from babylon_rl.game.venues import board_after, read_decision, venue_name

PERPETUALS = "perpetuals/"
_HOUR = timedelta(hours=1)
_PRICE_DELAY = timedelta(hours=2)
"""How long after its window a perpetual waits for a price. One that comes later still counts."""
_NO_BOOKS = PerpRecord()


@dataclass(frozen=True)
class ReplayOptions:
    """What settling a recorded prompt needs from the settings, and the time at which it is done."""

    horizon: timedelta
    """How long after its window a trade waits for its market's result, before it is given up."""
    default_bankroll: float
    now: datetime


@dataclass(frozen=True)
class ReplayEnv:
    """A recorded prompt, with what its markets did afterwards. This is where a trade is paid."""

    call: RecordedCall
    history: MarketHistory
    options: ReplayOptions

    @property
    def prompt(self) -> Prompt:
        return self.call.prompt

    @property
    def unpriced(self) -> Unpriced | None:
        """Why no quotes could be read from the prompt, or None if they could."""
        return self.call.board.unpriced

    @property
    def has_quotes(self) -> bool:
        return self.unpriced is None

    @cached_property
    def logged(self) -> Decision:
        """The decision that was logged, paid as any other reply would be."""
        call = self.call
        bankroll = call.board.wealth or self.options.default_bankroll
        read = Decision(call.prompt, call.reply, bankroll, call.intent).after(call.by_the_rules)
        return self.settle(call.as_recorded(read))

    @property
    def markets_traded(self) -> set[tuple[str, bool]]:
        """The markets needed to pay the logged reply, each with whether it is a prediction."""
        made = self.call.by_the_rules
        trades = self.call.trades + (() if isinstance(made, Refusal) else made)
        traded = {(trade.market.upper(), trade.side.is_prediction) for trade in trades}
        if all(is_prediction for _, is_prediction in traded):
            return traded
        return traded | {market for market in self.call.markets if not market[1]}

    def actions(self, stakes: Sequence[float]) -> list[Trade | None]:
        """List the trades that the game would have carried out at these stakes."""
        listed = listed_actions(self.call.board, self.call.rules, stakes)
        return [trade for trade in listed if not self.pay(self.call.asking_for(trade)).refusal]

    def pay(self, reply: Reply) -> Decision:
        """Return what the game would have made of a reply, and its profit if that is known."""
        call, bankroll = self.call, self.options.default_bankroll
        read = read_decision(call.prompt, reply, call.board, call.rules, bankroll)
        return self.settle(call.as_recorded(read))

    def settle(self, decision: Decision) -> Decision:
        """Return a decision with its trades' profits, or with a market's refusal of one."""
        if not decision.trade:
            return decision
        env, settlements = self, []
        for trade in decision.trades:
            if isinstance(settled := env._settle(trade), Refusal):
                return decision.after(settled)
            settlements.append(settled)
            if decision.more:
                env = replace(env, call=replace(env.call, board=board_after(env.call.board, trade)))
        return decision.with_trades(decision.trades, settlements)

    def price(self, trade: Trade) -> float | None:
        """Return the price of the trade's side, or of its perpetual, when the agent decided."""
        call, is_prediction, price = self.call, trade.side.is_prediction, None
        if quote := call.board.quote(trade.market, is_prediction):
            price = markets.side_price(quote.price, trade.side) if is_prediction else quote.price
            if is_prediction and not (quote.label and 0 < price < 1):  # 0% and 100% are rounded.
                price = min(max(price, QUOTE_ROUNDING / 2), 1 - QUOTE_ROUNDING / 2)
        elif trade == call.trade:
            price = self._unquoted_price(trade)
        return price if price and price > 0 and (price < 1 or not is_prediction) else None

    def outcome(self, trade: Trade) -> SideOutcome | None:
        """Return how the side of a bet or a sale fared, if it is settled by a YES or a NO."""
        resolution, _ = self._resolution(trade.market.upper())
        price = self.price(trade)
        if price is None or resolution not in (Resolution.YES, Resolution.NO):
            return None
        outcome = self._side_outcome(trade, price, resolution is Resolution.YES)
        return outcome if isinstance(outcome, SideOutcome) else None

    def reserves(self, trade: Trade) -> Reserves | None:
        """Return a prediction market's YES and NO reserves at the trade, or None if unknown."""
        price, record = self.price(trade), self._record(trade)
        if not (price and record):
            return None
        return record.reserves_behind(markets.side_price(price, trade.side), self.call.time)

    def holding(self, trade: Trade) -> Holding | None:
        """Return the position that a trade sells, closes, reduces or flips."""
        call, side = self.call, trade.side
        if side.opens:
            return call.board.opposed_by(trade)
        for holding in call.board.held(trade.market, side.is_prediction):
            if not side.is_prediction or holding.side.is_yes == side.is_yes:
                return holding
        made = call.trade
        is_recorded = made and (made.market.upper(), made.side) == (trade.market.upper(), side)
        return call.holding_left(price) if is_recorded and (price := self.price(trade)) else None

    def curve(self, ticker: str) -> Curve | None:
        """Return the price curve that fills a perpetual's trades at this prompt, if known."""
        return self._perpetual(ticker).curve_at(self.call.time)

    def perp_outcome(self, trade: Trade) -> PerpOutcome | None:
        """Return a perpetual's price at the trade and when it is valued. None if unknown."""
        call, ticker = self.call, trade.market.upper()
        quote, later = self.price(trade), self._later_price(ticker)
        if quote is None or later is None:
            return None
        record, made = self._perpetual(ticker), call.trade
        if not (record.base and call.time):
            return PerpOutcome(quote, later)
        recorded = 0.0
        if made and not made.side.is_prediction and made.market.upper() == ticker:
            recorded = markets.size_change(made, self.holding(made))
        is_reset_again = record.trades_between(call.time, call.time + _HOUR) > bool(recorded)
        curve = record.curve_at(call.time)
        return PerpOutcome(quote, later, curve, recorded, record.prices_return, is_reset_again)

    def known_at(self, market: str, is_prediction: bool) -> datetime | None:
        """Return when the result that pays a trade here was decided, if the tables tell."""
        call, name = self.call, market.upper()
        if not is_prediction:
            if due := self.due(name):
                return due
            start = call.time if call.time and name in self.history.prices else call.hour
            return start and start + _HOUR
        if record := self.history.markets.get(name):
            if record.resolved_at and venue_name(call.prompt):
                return record.resolved_at
            # The game resolves a market as it ends, and may write its row again later.
            return min(filter(None, (record.resolved_at, record.ends_at)), default=None)
        results = self.history.window_outcomes.get((name, True), {})
        hours = [hour for hour, yes in results.items() if yes is not None]
        return min((hour + _HOUR for hour in hours if hour >= (call.hour or hour)), default=None)

    def due(self, ticker: str) -> datetime | None:
        """Return when a trade in this perpetual is valued, or None if its venue does not say."""
        quote = self.call.board.quote(ticker, is_prediction=False)
        return quote.due if quote else None

    def cut_down(self) -> "ReplayEnv":
        """Return a copy that pays the same, and holds only the market rows that it needs."""
        kept = {
            market: record.cut_down_for(self.call.agent, self.call.time)
            for market, record in self.history.markets.items()
        }
        return replace(self, history=replace(self.history, markets=kept))

    def _settle(self, trade: Trade) -> Settlement | Refusal:
        price = self.price(trade)
        if price is None:
            is_dropped = self.unpriced is Unpriced.DROPPED
            return _never(MissingFact.DROPPED if is_dropped else MissingFact.QUOTE)
        holding = self.holding(trade)
        if not (trade.side.opens or holding):
            return _never(MissingFact.HOLDING)
        if trade.side.is_prediction:
            return self._settle_prediction(trade, price, holding)
        return self._settle_perp(trade, holding)

    def _unquoted_price(self, trade: Trade) -> float | None:
        """Find the recorded trade's price in the game's tables, or else from its shares."""
        call, market = self.call, trade.market.upper()
        if not trade.side.is_prediction:
            if call.time and (known := self.history.last_price(market, call.time)):
                return known[1] if call.time - known[0] <= _HOUR else None
            return call.shares and trade.stake and trade.stake * trade.leverage / call.shares
        record = self._record(trade)
        if record and call.time and (reserves := record.reserves_at(call.time)):
            return markets.side_price(reserves.chance, trade.side)
        if not (trade.side.opens and trade.stake and call.shares):
            return None
        per_share = markets.deposit_of(trade.stake, call.rules) / call.shares
        return per_share if call.rules.payout == "share" else per_share / (1 + per_share)

    def _settle_prediction(
        self, trade: Trade, price: float, holding: Holding | None
    ) -> Settlement | Refusal:
        call, market = self.call, trade.market.upper()
        # The game records a trade only if its market took it. A venue's log proves no such thing.
        was_taken = trade in call.trades and not venue_name(call.prompt)
        if not was_taken and (refusal := self._market_refusal(trade)):
            return refusal
        resolution, cluster = self._resolution(market)
        if resolution is Resolution.OPEN:
            return self._unknown(MissingFact.OUTCOME, self.options.horizon)
        if resolution is Resolution.CANCELLED:
            return Settlement(TradeState.SETTLED, 0.0, cluster)
        outcome = self._side_outcome(trade, price, resolution is Resolution.YES)
        if isinstance(outcome, MissingFact):
            return _never(outcome)
        if holding:
            profit = markets.sale_profit(trade, holding, outcome, call.rules)
            return Settlement(TradeState.SETTLED, profit, cluster)
        profit = markets.bet_profit(trade, outcome, call.rules)
        bet = BetResult(price, outcome.won)
        if bet.won and (promised := (trade.stake or 0) * (1 / price - 1)):
            bet = bet._replace(payout=max(profit / promised, 0))
        return Settlement(TradeState.SETTLED, profit, cluster, bet=bet)

    def _resolution(self, market: str) -> tuple[Resolution, str]:
        """Return how a prediction market ended, and its cluster.

        The game's own table comes first, even while it says that the market is open. Otherwise it
        is the first result from this hour on, since simulated worlds use an id more than once.
        """
        if record := self.history.markets.get(market):
            return record.resolution, self._cluster(market)
        hour, known = self.call.hour, self.history.window_outcomes.get((market, True), {})
        for when in sorted(known):
            if hour and hour <= when <= hour + self.options.horizon and known[when] is not None:
                return Resolution.YES if known[when] else Resolution.NO, self._cluster(market, when)
        return Resolution.OPEN, ""

    def _side_outcome(self, trade: Trade, price: float, yes_won: bool) -> SideOutcome | MissingFact:
        """Return a trade's terms of payment, or the missing fact, even if the trade lost."""
        call, record = self.call, self._record(trade)
        won, chance = trade.side.is_yes == yes_won, markets.side_price(price, trade.side)
        if record and call.time and record.contradicts(chance, call.time):
            return MissingFact.TRUE_QUOTE
        payout, reserves = self._payout(record), self.reserves(trade)
        if payout is None:
            return MissingFact.BOOKS
        if payout is Payout.SHARE:
            return SideOutcome(won, price, reserves, None, payout)
        if not (record and reserves):
            return MissingFact.RESERVES
        pool = self._pool(record, yes_won) if payout is Payout.POOL else Pool(0.0, 0.0)
        return SideOutcome(won, price, reserves, pool, payout) if pool else MissingFact.BOOKS

    def _payout(self, record: MarketRecord | None) -> Payout | None:
        """Return the rule by which a market pays winners. None if its payouts fit no rule."""
        chosen = self.call.rules.payout
        if chosen == "share" or (chosen != "redeem" and (not record or record.positions is None)):
            return Payout.SHARE
        if record and (chosen == "auto" or record.payout is None):
            return record.payout
        return Payout(chosen)

    def _record(self, trade: Trade) -> MarketRecord | None:
        return self.history.markets.get(trade.market.upper())

    def _market_refusal(self, trade: Trade) -> Refusal | None:
        call, record = self.call, self._record(trade)
        if record is None:
            return None
        if record.resolved_at and call.time and call.time >= record.resolved_at:
            return Refusal.MARKET_RESOLVED
        if not trade.side.opens:
            return None
        if record.ends_at and call.time and call.time > record.ends_at:
            return Refusal.MARKET_ENDED
        if reserves := self.reserves(trade):
            deposit = markets.deposit_of(trade.stake or 0, call.rules)
            _, after = reserves.buy(trade.side.is_yes, deposit)
            if markets.moves_price_too_far(reserves.chance, after.chance, call.rules):
                return Refusal.MOVES_PRICE_TOO_FAR
        return None

    def _pool(self, record: MarketRecord, yes_won: bool) -> Pool | None:
        """Return the pool as it would have ended, had the agent done nothing at this prompt.

        It is None if the recorded bet is missing from positions that may not be all of them.
        """
        call, made, pool = self.call, self.call.trade, record.pool or Pool(0.0, 0.0)
        if not (made and self._record(made) is record):
            return pool
        price, reserves = self.price(made), self.reserves(made)
        if not (price and reserves):
            return pool
        won = made.side.is_yes == yes_won
        if not made.side.opens:
            holding = self.holding(made)
            shares = call.shares or (markets.shares_sold(made, holding, price) if holding else 0)
            return pool.plus(won, shares, shares * markets.cost_of_share(holding, price))
        own = [held for held in record.positions_of(call.agent) if held.yes == made.side.is_yes]
        if not (own or record.is_proven):
            return None
        deposit = markets.deposit_of(made.stake or 0, call.rules)
        shares = call.shares or reserves.buy(made.side.is_yes, deposit)[0]
        kept = min(1, sum(held.shares for held in own) / shares)  # The rest was sold later.
        return pool.plus(won, -kept * shares, -kept * deposit)

    def _settle_perp(self, trade: Trade, holding: Holding | None) -> Settlement | Refusal:
        call, ticker = self.call, trade.market.upper()
        outcome, due = self.perp_outcome(trade), self.due(ticker)
        if due and call.time and due <= call.time:
            return Refusal.MARKET_RESOLVED
        if trade not in call.trades and self._is_above_limit(trade):
            return Refusal.ABOVE_LIMIT
        if outcome is None or call.hour is None:
            patience = _PRICE_DELAY + (due - call.hour if due and call.hour else timedelta())
            return self._unknown(MissingFact.PRICE, min(self.options.horizon, patience))
        if self._is_out_of_time or self._is_stale(ticker, outcome.quote):
            return _never(MissingFact.TRUE_QUOTE)
        if not self._perpetual(ticker).adds_up:
            return _never(MissingFact.BOOKS)
        profit = markets.perp_profit(trade, holding, outcome, call.rules)
        cluster = self._cluster(perpetuals_of(due or call.hour))
        return Settlement(TradeState.SETTLED, profit, cluster)

    def _is_stale(self, ticker: str, quote: float) -> bool:
        return bool(self.call.time and self.history.contradicts(ticker, quote, self.call.time))

    @cached_property
    def _is_out_of_time(self) -> bool:
        """Whether most perpetuals' quotes are stale, so that the others may be right by chance."""
        shown = [quote for quote in self.call.board.quotes if not quote.is_prediction]
        stale = sum(self._is_stale(quote.market.upper(), quote.price) for quote in shown)
        return 2 * stale > len(shown)

    def _perpetual(self, ticker: str) -> PerpRecord:
        return self.history.perpetuals.get(ticker.upper(), _NO_BOOKS)

    def _is_above_limit(self, trade: Trade) -> bool:
        call = self.call
        held = (it.size for it in call.board.held(trade.market, False) if it.side is trade.side)
        interest = self._perpetual(trade.market).open_interest_at(call.time)
        limit = markets.size_limit(interest, call.rules)
        return trade.side.opens and (trade.stake or 0) * trade.leverage + sum(held) > limit

    def _later_price(self, ticker: str) -> float | None:
        """Return a perpetual's price when due, else an hour on, else at the window's end."""
        call, history = self.call, self.history
        by_hour = history.window_outcomes.get((ticker, False), {})
        if self.due(ticker):
            return next(iter(by_hour.values()), None)
        if call.time and history.prices.get(ticker):
            due = call.time + _HOUR
            if history.priced_until is None or history.priced_until < due:
                return None  # A later price within the hour may be on its way.
            if (known := history.last_price(ticker, due)) and known[0] > call.time:
                return known[1]
        return by_hour.get(call.hour) if call.hour else None

    def _unknown(self, what: MissingFact, patience: timedelta) -> Settlement:
        deadline = self.call.hour and self.call.hour + _HOUR + patience
        if deadline and self.options.now < deadline:
            return Settlement(TradeState.WAITING, unknown=what, waits_until=deadline)
        return _never(what)

    def _cluster(self, name: str, hour: datetime | None = None) -> str:
        source = f"{crc32(self.history.source.encode()):08x}"
        return f"{source}/{name}/{hour:%Y-%m-%dT%H}" if hour else f"{source}/{name}"


def _never(what: MissingFact) -> Settlement:
    return Settlement(TradeState.UNSETTLED, unknown=what)


def perpetuals_of(hour: datetime) -> str:
    """Return the name of an hour's cluster of perpetuals, without the prefix for its source."""
    return f"{PERPETUALS}{hour:%Y-%m-%dT%H}"


def event_of(quote: Quote | None) -> str | None:
    """Return the cluster shared by the markets of a quote's event, in any source, or None."""
    return f"/event {quote.event.replace('/', ' ')}" if quote and quote.event else None


def same_markets(cluster: str) -> set[str]:
    """Return a cluster's name without its source, with and without any hour, for matching."""
    name = cluster.partition("/")[2]
    return {name} if name.startswith(PERPETUALS) else {name, name.rpartition("/")[0] or name}
