"""The markets through time: they open, a crowd trades them, and they resolve.

A winning share is paid the losers' deposits over the winners' shares, and its price is fair when
that comes to 1. Since each deposit goes into one reserve and its shares come out of the other,
that is so exactly when the reserves end where they began. So a market opens at its price, and the
crowd answers every trade by taking it back there. This also keeps what the agents read in a
headline out of the quotes.
"""

import heapq
from collections import Counter
from collections.abc import Callable
from datetime import datetime, timedelta
from functools import partial
from itertools import count
from math import exp
from random import Random

from babylon_rl.game.actions import Trade
from babylon_rl.game.markets import Reserves
from babylon_rl.sim.live import words
from babylon_rl.sim.live.books import RULES, Account, Market, Receipt
from babylon_rl.sim.live.options import LiveOptions
from babylon_rl.sim.live.perps import Perp

_MOMENT = timedelta(milliseconds=1)
_CROWD_SIZE = 40
_CROWD_ROUNDS = 4
"""How often in a market's life the crowd pushes its price away and back, which fills the pool."""
_CROWD_PUSH = (0.3, 0.6)
"""How far it pushes, in log-odds."""


class Exchange:
    """All of a world's markets, and the events that are due in them."""

    def __init__(self, options: LiveOptions, start: datetime, end: datetime) -> None:
        self.options = options
        self._rng = rng = Random(f"{options.seed}/markets")
        self._crowd = [Account(words.long_id(rng), "crowd", 0) for _ in range(_CROWD_SIZE)]
        self._events: list[tuple[datetime, int, Callable[[], None]]] = []
        self._order = count()
        self._opened: Counter[str] = Counter()
        self.markets: dict[str, Market] = {}
        self.open: dict[str, Market] = {}
        """Oldest first."""
        listed = words.LISTED if options.is_full else {}
        self.perps = {
            ticker: Perp.draw(ticker, name, start, end, rng) for ticker, name in listed.items()
        }
        self.popular: Market | None = None
        if options.popular_share:
            self.popular = self._open_market(start, end)
        for _ in range(options.open_markets):
            self._open_market(start)

    def advance(self, time: datetime) -> None:
        """Let everything happen that is due by this time."""
        while self._events and self._events[0][0] <= time:
            heapq.heappop(self._events)[2]()

    def execute(self, account: Account, trade: Trade, decided_at: datetime) -> Receipt:
        """Fill an agent's trade. In a prediction market the crowd then restores the price."""
        if not trade.side.is_prediction:
            return self.perps[trade.market].trade(account, trade, decided_at)
        market, time = self.open[trade.market], decided_at + _MOMENT
        if trade.side.opens:
            receipt = market.buy(account, trade.side.is_yes, trade.stake or 0, time)
        else:
            receipt = market.sell(account, trade.side.is_yes, trade.stake, time)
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
        market = Market(
            id=words.long_id(rng) if options.is_full else f"{company}{self._opened[company]}",
            company=company,
            question=full.format(company) if options.is_full else short,
            price=price,
            chance=chance,
            outcome=rng.random() < chance,
            reserves=Reserves(reserve, reserve).at_chance(price),
            opened_at=time,
            ends_at=ends_at or time + life,
        )
        self.markets[market.id] = self.open[market.id] = market
        interval = timedelta(seconds=(market.ends_at - time).total_seconds() // _CROWD_ROUNDS)
        for number in range(_CROWD_ROUNDS):
            due = time + number * interval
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
        stake = deposit / (1 - RULES.prediction_fee)
        if stake >= RULES.min_stake:
            market.buy(self._rng.choice(self._crowd), yes, stake, time)

    def _schedule(self, time: datetime, event: Callable[[], None]) -> None:
        heapq.heappush(self._events, (time, next(self._order), event))
