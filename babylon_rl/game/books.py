"""Checking our rules against the game's books: what it says that it paid, and where it filled.

Every recorded position is worked out again under each rule, and the rule that reproduces the books
is the rule. A row that is hidden, cut off or deleted leaves books that no rule reproduces.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from enum import StrEnum
from math import log, sqrt
from typing import Literal, NamedTuple

from babylon_rl.game.history import PerpRecord, Prices, count_until, was_priced
from babylon_rl.game.markets import Pool, PoolPosition, Reserves
from babylon_rl.game.payouts import Payout

_INSTANT = timedelta(microseconds=1)
_RESET_DELAY = timedelta(seconds=10)
_FEWEST_RESETS = _FEWEST_CLOSES = 6
_FILL_TOLERANCE = 0.005
_LEAST_SHARE_OF_FILLS = 0.7
"""The game rewrites a position that is added to or reduced, so a few fills never reconcile."""


class Mismatch(StrEnum):
    """How a prediction market's books fail to add up."""

    MISSING_POSITIONS = "missing_positions"
    """The losers lost their cost, but the positions explain neither the winnings nor the quote."""
    OTHER_RESULT = "other_result"
    """A position on the losing side did not lose its cost."""


def paid_positions(positions: Sequence[PoolPosition]) -> Sequence[PoolPosition]:
    """Leave out the positions that the game passed over as it paid, since it had deleted them."""
    if not any(held.shares and held.pnl is not None for held in positions):
        return positions
    return [held for held in positions if held.pnl is not None or not held.shares]


def check_payouts(
    positions: Sequence[PoolPosition], yes_won: bool, fee: float
) -> Payout | Mismatch | None:
    """Return the rule that paid a market's positions, or None if their books do not tell."""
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
    """Allow for rounding, and for a `pnl` that counts the buy's fee or leaves it out."""
    rounding = 0.011 + 1e-5 * (payout + held.shares)
    most, least = payout - held.cost, payout - held.cost / (1 - fee)
    return least - rounding <= (held.pnl or 0) <= most + rounding


def lacks_positions(positions: Sequence[PoolPosition], last: Reserves | None) -> bool:
    """Tell whether undoing every buy fails to bring a market back to the 50% that it opened at.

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
    """How many recorded opens and closes there are, and how many of them each rule reproduces."""

    fills: int = 0
    on_curve: int = 0
    at_quote: int = 0
    closes: list[bool] = field(default_factory=list)
    """Whether each close was at the quote, as it is under either rule."""

    @property
    def doubts_prices(self) -> bool:
        """Whether most closes contradict the recorded prices, which an open on a curve cannot."""
        return len(self.closes) >= _FEWEST_CLOSES and 2 * sum(self.closes) < len(self.closes)

    @property
    def rule(self) -> Fill:
        """The rule that reproduces more of them."""
        return "quote" if self.at_quote > self.on_curve else "curve"

    def reproduced(self, rule: Fill) -> int:
        """Return how many of them a rule reproduces."""
        return self.on_curve if rule == "curve" else self.at_quote

    def adds_up(self, rule: Fill) -> bool:
        """Tell whether a rule reproduces enough of them to be paid by."""
        return self.reproduced(rule) >= _LEAST_SHARE_OF_FILLS * self.fills

    def count(self, on_curve: bool | None, at_quote: bool | None) -> None:
        """Add a fill, unless nothing could be compared with it."""
        if on_curve is not None or at_quote is not None:
            self.fills += 1
            self.on_curve += bool(on_curve)
            self.at_quote += bool(at_quote)


class PerpBooks(NamedTuple):
    """One perpetual's rows over a span of time."""

    record: PerpRecord
    positions: Sequence[PerpPosition]
    """All that were open at any time in the span."""
    prices: Prices


def check_fills(perpetuals: Iterable[PerpBooks], span: tuple[datetime, datetime]) -> FillCheck:
    """Work out each open and close in a span of time again."""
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
    known = count_until(prices, before)
    fill = curve.open_fill(held.size, prices[known - 1][1] if known else curve.price)
    # Only a position's last size is recorded, so the net size then is known only roughly.
    doubt = (record.open_interest_at(before) + abs(held.size)) / curve.depth / 2
    return abs(held.entry_price / fill - 1) <= _FILL_TOLERANCE + doubt


def prices_return(perpetuals: Iterable[PerpBooks]) -> bool | None:
    """Tell whether the prices clearly go back towards the old quote once a trade has reset it.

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
