"""The markets through time: they open, are traded, and resolve.

By default only the agents trade, as in the game. A world may add a crowd, to make prices fair. A
winning share is paid the losers' deposits over the winners' shares, and its price is fair when that
comes to 1. Since each deposit goes into one reserve and its shares come out of the other, that is
so exactly when the reserves end where they began, which is where the crowd takes them.
"""

import heapq
from collections import Counter
from collections.abc import Callable
from datetime import UTC, datetime, timedelta
from functools import partial
from itertools import count
from math import exp
from random import Random

from babylon_rl.game.actions import Side, Trade
from babylon_rl.game.board import Board, Holding
from babylon_rl.game.markets import Reserves, moves_price_too_far
from babylon_rl.game.orders import Refusal, carry_out
from babylon_rl.game.replies import Order
from babylon_rl.sim.live import words
from babylon_rl.sim.live.books import Account, Market, Receipt
from babylon_rl.sim.live.options import LiveOptions
from babylon_rl.sim.live.perps import Perp, draw_perps

_MOMENT = timedelta(milliseconds=1)
_CROWD_SIZE = 40
_CROWD_PUSH = (0.3, 0.6)
"""How far the crowd pushes a price, in log-odds."""


class Exchange:
    """All of a world's markets, and the events that are due in them."""

    def __init__(self, options: LiveOptions) -> None:
        self.options = options
        end = options.end or datetime.now(UTC).replace(minute=0, second=0, microsecond=0)
        self.end = end.astimezone(UTC) if end.tzinfo else end.replace(tzinfo=UTC)
        self.start = self.now = self.end - timedelta(hours=options.hours)
        self._rng = rng = Random(f"{options.seed}/markets")
        self._crowd = [Account(words.long_id(rng), "crowd", 0) for _ in range(_CROWD_SIZE)]
        self._events: list[tuple[datetime, int, Callable[[], None]]] = []
        self._order = count()
        self._opened: Counter[str] = Counter()
        self.markets: dict[str, Market] = {}
        self.open: dict[str, Market] = {}
        """Oldest first."""
        self.perps: dict[str, Perp] = {}
        self.popular: Market | None = None

    @classmethod
    def opened(cls, options: LiveOptions) -> "Exchange":
        """Return an exchange at the start of play, with its first markets drawn."""
        exchange = cls(options)
        if options.has_perps:
            exchange.perps = draw_perps(options, exchange.start, exchange._rng)
        if options.popular_share:
            exchange.popular = exchange._open_market(exchange.start, exchange.end)
        for _ in range(options.open_markets):
            exchange._open_market(exchange.start)
        return exchange

    def advance(self, time: datetime) -> None:
        """Let everything happen that is due by this time."""
        self.now = max(self.now, time)
        while self._events and self._events[0][0] <= time:
            heapq.heappop(self._events)[2]()
        for perp in self.perps.values():
            perp.advance(time)

    def holdings(self, account: Account) -> tuple[Holding, ...]:
        """Return an account's open positions."""
        bets = (
            market.held_by(account, yes) for market in self.open.values() for yes in (True, False)
        )
        perps = (perp.held_by(account) for perp in self.perps.values())
        return tuple(filter(None, (*bets, *perps)))

    def accept(self, account: Account, order: Order, board: Board) -> Trade | Refusal:
        """Return the trade that the game would make of an order given at this board, or why not."""
        trade = carry_out(order, board, self.options.rules)
        return trade if isinstance(trade, Refusal) else self.refusal(account, trade) or trade

    def refusal(self, account: Account, trade: Trade) -> Refusal | None:
        """Return why the market would refuse a trade that the prompt allows, if it would."""
        if not trade.side.is_prediction:
            return self.perps[trade.market].refusal(account, trade)
        market = self.open[trade.market]
        if not trade.side.opens:
            return None if market.held_by(account, trade.side.is_yes) else Refusal.NOT_HELD
        _, after = market.fill(trade, market.reserves, None)
        is_too_far = moves_price_too_far(market.reserves.chance, after.chance, market.rules)
        return Refusal.MOVES_PRICE_TOO_FAR if is_too_far else None

    def execute(self, account: Account, trade: Trade) -> Receipt:
        """Fill a trade that is not refused."""
        time = self.now + _MOMENT
        if not trade.side.is_prediction:
            return self.perps[trade.market].trade(account, trade, time)
        market = self.open[trade.market]
        receipt = market.trade(account, trade, time)
        if self.options.crowd_restores:
            self._crowd_trades_to(market, market.price, time + _MOMENT)
        return receipt

    def _open_market(self, time: datetime, ends_at: datetime | None = None) -> Market:
        options, rng = self.options, self._rng
        busy = {market.company for market in self.open.values()}
        company = rng.choice([name for name in words.COMPANIES if name not in busy])
        self._opened[company] += 1
        short, full = rng.choice(list(words.QUESTIONS.items()))
        price = round(rng.uniform(*options.prices), 2)
        true_odds = (price / (1 - price)) ** (1 + options.long_shot_bias)
        chance = true_odds / (1 + true_odds)
        reserve = rng.uniform(*options.liquidity) / 2
        life = timedelta(seconds=round(60 * rng.uniform(*options.market_minutes)))
        is_long = options.is_full or options.long_ids
        market = Market(
            id=words.long_id(rng) if is_long else f"{company}{self._opened[company]}",
            company=company,
            question=full.format(company) if is_long else short,
            price=price,
            chance=chance,
            outcome=rng.random() < chance,
            reserves=Reserves(reserve, reserve).at_chance(price),
            opened_at=time,
            ends_at=ends_at or time + life,
            rules=options.rules,
        )
        self.markets[market.id] = self.open[market.id] = market
        seconds = (market.ends_at - time).total_seconds()
        for number in range(options.crowd_rounds):
            due = time + number * timedelta(seconds=seconds // options.crowd_rounds)
            self._schedule(due, partial(self._crowd_round, market, due))
        self._schedule(market.ends_at, partial(self._resolve, market))
        return market

    def _resolve(self, market: Market) -> None:
        is_popular = market is self.popular
        market.resolve(cancel=not is_popular and self._rng.random() < self.options.cancelled_share)
        del self.open[market.id]
        if not is_popular:
            self._open_market(market.ends_at)

    def _crowd_round(self, market: Market, time: datetime) -> None:
        push = self._rng.choice((-1, 1)) * self._rng.uniform(*_CROWD_PUSH)
        odds = market.price / (1 - market.price) * exp(push)
        self._crowd_trades_to(market, odds / (1 + odds), time)
        self._crowd_trades_to(market, market.price, time + _MOMENT)

    def _crowd_trades_to(self, market: Market, chance: float, time: datetime) -> None:
        now, target = market.reserves, market.reserves.at_chance(chance)
        yes = chance > now.chance
        deposit = target.no - now.no if yes else target.yes - now.yes
        stake = deposit / (1 - market.rules.prediction_fee)
        if stake >= market.rules.min_stake:
            trade = Trade(market.id, Side.BUY_YES if yes else Side.BUY_NO, stake)
            market.trade(self._rng.choice(self._crowd), trade, time)

    def _schedule(self, time: datetime, event: Callable[[], None]) -> None:
        heapq.heappush(self._events, (time, next(self._order), event))
