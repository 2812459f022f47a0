"""What one source's markets did around a window, and checking our rules against its books.

A source is one folder or database of the game's tables, and its books are the positions and profits
recorded there. We work each out again under each rule, and pay by the rule that reproduces them. A
row that is hidden, cut off or deleted leaves books that no rule reproduces.
"""

from bisect import bisect_right
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime, timedelta
from enum import StrEnum
from functools import cached_property
from math import log, sqrt
from operator import itemgetter
from typing import Any, Literal, NamedTuple, TypeVar

from babylon_rl.game.markets import Curve, Payout, Pool, PoolPosition, Reserves

Prices = Sequence[tuple[datetime, float]]
"""A perpetual's prices, oldest first."""
T = TypeVar("T", bound=tuple[Any, ...])

QUOTE_ROUNDING = 0.0051
"""Prompts quote whole percentages, and whole cents."""
_QUOTE_AGE = timedelta(minutes=2)
"""How old a prompt's quotes can be. An agent's whole tick has 90 seconds."""
_QUOTE_LEAD = timedelta(seconds=30)
"""How long after a step's timestamp its prompt can be written."""
_QUOTE_TOLERANCE = 0.001
_CHANCE_TOLERANCE = 0.05
_HOURLY_DRIFT = 0.12
"""The allowance for sparsely recorded prices: three times a perpetual's usual hourly move."""


def count_until(series: Sequence[tuple[Any, ...]], time: datetime) -> int:
    """Count the entries of a series, each of which starts with its time, up to and at a time."""
    return bisect_right(series, time, key=itemgetter(0))


def _in_force(series: Sequence[T], until: datetime) -> Sequence[T]:
    """Return the entries that held at some moment of the few minutes up to a time."""
    first = max(count_until(series, until - _QUOTE_LEAD - _QUOTE_AGE) - 1, 0)
    return series[first : count_until(series, until)]


def was_priced(prices: Prices, until: datetime, price: float, tolerance: float) -> bool | None:
    """Tell whether a perpetual had about this price just before a time. None if it had none yet."""
    if not (recent := _in_force(prices, until)):
        return None
    unrecorded = max((until - recent[-1][0] - _QUOTE_AGE) / timedelta(hours=1), 0)
    allowed = QUOTE_ROUNDING + price * (tolerance + _HOURLY_DRIFT * sqrt(unrecorded))
    return any(abs(known - price) <= allowed for _, known in recent)


class Resolution(StrEnum):
    """How a prediction market ended, if it has."""

    OPEN = "open"
    YES = "yes"
    NO = "no"
    CANCELLED = "cancelled"


@dataclass(frozen=True)
class MarketRecord:
    """A prediction market, from the game's own tables."""

    resolution: Resolution
    ends_at: datetime | None = None
    last_reserves: Reserves | None = None
    trades: Sequence[tuple[datetime, Reserves]] = ()
    """The reserves after each trade around the window, oldest first."""
    positions: Sequence[PoolPosition] | None = None
    """Every user's final positions. None if the source records none for any market."""
    whole_pool: Pool | None = None
    """The totals of all its positions, saved when `positions` is cut down to one user's."""
    resolved_at: datetime | None = None
    payout: Payout | None = Payout.POOL
    """The payout rule that its books show, or else the source's. None if they fit no rule."""
    is_proven: bool = False
    """Whether its own winners' `pnl` fits that rule, which shows that no position is missing."""

    @cached_property
    def pool(self) -> Pool | None:
        """Its winning shares and losing deposits in total, or None if it has no positions."""
        if self.whole_pool or not self.positions:
            return self.whole_pool
        return Pool.of(self.positions, self.resolution is Resolution.YES)

    def positions_of(self, user: str) -> list[PoolPosition]:
        """Return one user's positions."""
        return self._positions_by_user.get(user, [])

    def reserves_at(self, time: datetime) -> Reserves | None:
        """Return the reserves after the last trade at or before this time, or None if none."""
        count = count_until(self.trades, time)
        return self.trades[count - 1][1] if count else None

    def reserves_behind(self, chance: float, time: datetime | None) -> Reserves | None:
        """Return the reserves that gave a prompt's rounded quote, or None if none are known.

        They are those recorded at `time` if these fit, or else known ones moved to that quote.
        """
        then = self.reserves_at(time) if time else None
        if then and abs(then.chance - chance) <= QUOTE_ROUNDING:
            return then
        known = then or self.last_reserves or next((after for _, after in self.trades), None)
        return known.at_chance(chance) if known else None

    def contradicts(self, chance: float, time: datetime) -> bool:
        """Tell whether a quote shown at this time is far from all recently recorded prices."""
        recent = _in_force(self.trades, time + _QUOTE_LEAD)
        is_near = (abs(reserves.chance - chance) <= _CHANCE_TOLERANCE for _, reserves in recent)
        return self.reserves_at(time - _QUOTE_AGE) is not None and not any(is_near)

    def cut_down_for(self, user: str, time: datetime | None) -> "MarketRecord":
        """Return it with only the trades and positions that a user's decision at a time needs."""
        recent = _in_force(self.trades, time + _QUOTE_LEAD) if time else ()
        return replace(
            self,
            trades=recent or self.trades[:1],
            positions=self.positions and self.positions_of(user),
            whole_pool=self.pool,
        )

    @cached_property
    def _positions_by_user(self) -> dict[str, list[PoolPosition]]:
        by_user: dict[str, list[PoolPosition]] = {}
        for held in self.positions or ():
            by_user.setdefault(held.user, []).append(held)
        return by_user


@dataclass(frozen=True)
class PerpRecord:
    """A perpetual's pricing curve and trades. By default it has neither, and opens at the quote."""

    base: float | None = None
    """The base price of the curve that it is opened on, or None if it is opened at the quote."""
    trades: Sequence[tuple[datetime, float, float]] = ()
    """After each open and close, oldest first: the time, longs less shorts, and their sum."""
    adds_up: bool = True
    """Whether our pricing rule reproduces the prices of its recorded opens and closes."""
    prices_return: bool = False
    """Whether prices go back to the old quote after a trade moves them to the curve's price."""

    def curve_at(self, time: datetime | None) -> Curve | None:
        """Return its curve after the last trade up to this time, or None if it has no curve."""
        count = count_until(self.trades, time) if time else 0
        return Curve(self.base, self.trades[count - 1][1] if count else 0) if self.base else None

    def trades_between(self, start: datetime, end: datetime) -> int:
        """Count its opens and closes after one time, and up to another."""
        return count_until(self.trades, end) - count_until(self.trades, start)

    def open_interest_at(self, time: datetime | None) -> float:
        """Return the size of all its open positions at this time."""
        count = count_until(self.trades, time) if time else 0
        return self.trades[count - 1][2] if count else 0


@dataclass(frozen=True)
class MarketHistory:
    """What one source's markets did around one window.

    Market ids and tickers are in capitals, and times are UTC.
    """

    source: str = ""
    """The folder or database of the market rows, since two sources may use the same ids."""
    markets: Mapping[str, MarketRecord] = field(default_factory=dict)
    prices: Mapping[str, Prices] = field(default_factory=dict)
    """Each ticker's prices around the window."""
    priced_until: datetime | None = None
    """The time of the source's newest price, of any ticker. Later ones may yet arrive."""
    window_outcomes: Mapping[tuple[str, bool], Mapping[datetime, float | None]] = field(
        default_factory=dict
    )
    """From `market_outcomes`: by market and whether it is a prediction, and then by hour, the
    closing price, or 1 for YES and 0 for NO, or None while it is unresolved."""
    perpetuals: Mapping[str, PerpRecord] = field(default_factory=dict)
    """Each ticker's curve and trades. Empty if the source records no perpetual positions."""

    def last_price(self, ticker: str, time: datetime) -> tuple[datetime, float] | None:
        """Return the ticker's last price at or before this time, and when that was."""
        prices = self.prices.get(ticker, ())
        count = count_until(prices, time)
        return prices[count - 1] if count else None

    def contradicts(self, ticker: str, quote: float, time: datetime) -> bool:
        """Tell whether a quote shown at this time disagrees with the ticker's recorded prices.

        Where the source has books, prices that begin only later are cut short or in another zone.
        """
        prices = self.prices.get(ticker, ())
        if not count_until(prices, time):
            return ticker in self.perpetuals and bool(prices) and prices[0][0] > time + _QUOTE_AGE
        return not was_priced(prices, time + _QUOTE_LEAD, quote, _QUOTE_TOLERANCE)

    def knows(self, market: str, is_prediction: bool) -> bool:
        """Tell whether the source reports on this market at all."""
        in_tables = self.markets if is_prediction else self.prices
        return (
            market.upper() in in_tables or (market.upper(), is_prediction) in self.window_outcomes
        )


_INSTANT = timedelta(microseconds=1)
_RESET_DELAY = timedelta(seconds=10)
_FEWEST_RESETS = _FEWEST_CLOSES = 6
_FILL_TOLERANCE = 0.005
_LEAST_SHARE_OF_FILLS = 0.7
"""The game rewrites a position that is added to or reduced, so a few fills never reconcile."""


class Mismatch(StrEnum):
    """Why no payout rule reproduces a prediction market's recorded profits."""

    MISSING_POSITIONS = "missing_positions"
    """The losers lost their cost, but the positions explain neither the winnings nor the quote."""
    OTHER_RESULT = "other_result"
    """A position on the losing side did not lose its cost."""


def paid_positions(positions: Sequence[PoolPosition]) -> Sequence[PoolPosition]:
    """Drop held positions with no `pnl` if others have one: the game deleted them before paying."""
    if not any(held.shares and held.pnl is not None for held in positions):
        return positions
    return [held for held in positions if held.pnl is not None or not held.shares]


def check_payouts(
    positions: Sequence[PoolPosition], yes_won: bool, fee: float
) -> Payout | Mismatch | None:
    """Return the payout rule that fits the recorded profits, why none does, or None if both do."""
    paid = [held for held in positions if held.shares and held.pnl is not None]
    if not all(_was_paid(held, 0, fee) for held in paid if held.yes != yes_won):
        return Mismatch.OTHER_RESULT
    winners, pool = [held for held in paid if held.yes == yes_won], Pool.of(paid, yes_won)
    fitting = [
        rule
        for rule in (Payout.POOL, Payout.REDEEM)
        if all(_was_paid(held, rule.pays(held.shares, held.cost, pool), fee) for held in winners)
    ]
    if not fitting:
        return Mismatch.MISSING_POSITIONS
    return fitting[0] if len(fitting) == 1 else None


def _was_paid(held: PoolPosition, payout: float, fee: float) -> bool:
    """Tell whether its `pnl` fits this payout, within rounding, with or without the buy's fee."""
    rounding = 0.011 + 1e-5 * (payout + held.shares)
    most, least = payout - held.cost, payout - held.cost / (1 - fee)
    return least - rounding <= (held.pnl or 0) <= most + rounding


def lacks_positions(positions: Sequence[PoolPosition], last: Reserves | None) -> bool:
    """Tell whether positions seem missing: undoing every buy does not restore the opening 50%.

    It is the only check of a pool with no winner. A sale spoils it, by what the seller gained.
    """
    if last is None or not all(held.shares for held in positions):
        return False
    bought = sum((held.shares + held.cost) * (1 if held.yes else -1) for held in positions)
    return abs(last.no - last.yes - bought) > 1 + 0.1 * sum(held.cost for held in positions)


class PerpPosition(NamedTuple):
    """A position in a perpetual, as the game last wrote it."""

    size: float
    """Negative for a short."""
    entry_price: float
    opened_at: datetime
    closed_at: datetime | None = None
    pnl: float | None = None
    """What closing it realised, before fees."""


def open_positions_over_time(
    positions: Sequence[PerpPosition],
) -> list[tuple[datetime, float, float]]:
    """List each open and close, with the net size and the open interest that it left."""
    changes = [(held.opened_at, held.size, abs(held.size)) for held in positions]
    changes += [
        (held.closed_at, -held.size, -abs(held.size)) for held in positions if held.closed_at
    ]
    net = interest = 0.0
    return [
        (time, net := net + size, interest := interest + more)
        for time, size, more in sorted(changes)
    ]


Fill = Literal["curve", "quote"]


@dataclass
class FillCheck:
    """Counts recorded opens and closes ("fills"), and how many each pricing rule reproduces."""

    fills: int = 0
    on_curve: int = 0
    at_quote: int = 0
    closes: list[bool] = field(default_factory=list)
    """Whether each close was at the quote, as it is under either rule."""

    @property
    def doubts_prices(self) -> bool:
        """Whether most closes contradict the recorded prices. Opens on a curve cannot show it."""
        return len(self.closes) >= _FEWEST_CLOSES and 2 * sum(self.closes) < len(self.closes)

    @property
    def rule(self) -> Fill:
        """The rule that reproduces more of the fills. A tie goes to the curve."""
        return "quote" if self.at_quote > self.on_curve else "curve"

    def reproduced(self, rule: Fill) -> int:
        """Return how many of the fills a rule reproduces."""
        return self.on_curve if rule == "curve" else self.at_quote

    def adds_up(self, rule: Fill) -> bool:
        """Tell whether a rule reproduces enough of the fills for us to pay trades by it."""
        return self.reproduced(rule) >= _LEAST_SHARE_OF_FILLS * self.fills

    def count(self, on_curve: bool | None, at_quote: bool | None) -> None:
        """Count a fill, given whether each rule reproduced it. With two Nones it is skipped."""
        if on_curve is not None or at_quote is not None:
            self.fills += 1
            self.on_curve += bool(on_curve)
            self.at_quote += bool(at_quote)


class PerpBooks(NamedTuple):
    """One perpetual's recorded curve, positions and prices over a span of time."""

    record: PerpRecord
    positions: Sequence[PerpPosition]
    """The positions that were open at any time in the span."""
    prices: Prices


def check_fills(perpetuals: Iterable[PerpBooks], span: tuple[datetime, datetime]) -> FillCheck:
    """Count the opens and closes in a span of time, and those whose price each rule reproduces."""
    check = FillCheck()
    for record, positions, prices in perpetuals:
        for held in positions:
            slippage = abs(held.size) / curve.depth if (curve := record.curve_at(None)) else 0
            if span[0] <= held.opened_at:
                before = held.opened_at - _INSTANT
                at_quote = was_priced(prices, before, held.entry_price, _FILL_TOLERANCE)
                check.count(_is_on_curve(held, record, prices), at_quote)
            if held.closed_at and held.closed_at <= span[1] and held.pnl is not None:
                price = held.entry_price * (1 + held.pnl / held.size)
                before = held.closed_at - _INSTANT
                at_quote = was_priced(prices, before, price, _FILL_TOLERANCE + slippage)
                check.count(at_quote, at_quote)
                check.closes += [] if at_quote is None else [at_quote]
    return check


def _is_on_curve(held: PerpPosition, record: PerpRecord, prices: Prices) -> bool | None:
    before = held.opened_at - _INSTANT
    if (curve := record.curve_at(before)) is None:
        return None
    # Its entry price is the mean of the fills that added to it, and a far quote limits each one.
    since = max(count_until(prices, before) - 1, 0)
    until = count_until(prices, held.closed_at) if held.closed_at else None
    quotes = [price for _, price in prices[since:until]] or [curve.price]
    lowest, highest = (curve.open_fill(held.size, quote) for quote in (min(quotes), max(quotes)))
    # Only a position's last size is recorded, so the net size then is known only roughly.
    doubt = (record.open_interest_at(before) + abs(held.size)) / curve.depth / 2
    nearest = min(max(held.entry_price, lowest), highest)
    return abs(held.entry_price / nearest - 1) <= _FILL_TOLERANCE + doubt


def prices_return(perpetuals: Iterable[PerpBooks]) -> bool | None:
    """Tell whether prices clearly go back after a trade resets the quote to the curve's price.

    They do on a server that keeps running, and not on one that starts afresh for each tick. The
    test is a regression of the price's next move on the gap that the reset left. It is None
    where there are too few resets to tell.
    """
    pairs = []
    for record, _, prices in perpetuals:
        for number, (time, *_) in enumerate(record.trades):
            reset = count_until(prices, time - _INSTANT)
            if not 0 < reset < len(prices) - 1 or prices[reset][0] > time + _RESET_DELAY:
                continue
            (_, before), (_, after), (next_time, following) = prices[reset - 1 : reset + 2]
            if count_until(record.trades, next_time) == number + 1:  # No other trade came between.
                pairs.append((log(before / after), log(following / after)))
    spread = sum(gap**2 for gap, _ in pairs)
    if len(pairs) < _FEWEST_RESETS or not spread:
        return None
    slope = sum(gap * move for gap, move in pairs) / spread
    noise = sum((move - slope * gap) ** 2 for gap, move in pairs) / (len(pairs) - 1)
    return slope > max(0.1, 3 * sqrt(noise / spread))
