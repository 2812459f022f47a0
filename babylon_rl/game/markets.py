"""How the game's markets price a trade, and what they pay for it."""

from collections.abc import Iterable
from dataclasses import dataclass
from math import sqrt

from babylon_rl.game.actions import Side
from babylon_rl.settings import GameRules

_CURVE_UNITS = 5000
"""How many units of a perpetual its curve holds at the base price."""
_MOST_RESET = 0.3
_PRICE_BAND = (0.05, 4)
"""The multiples of the base price between which a trade leaves the price."""
_SHARE_OF_OPEN_INTEREST = 0.1


@dataclass(frozen=True, slots=True)
class Reserves:
    """A prediction market's two reserves. Trading keeps their product constant."""

    yes: float
    no: float

    @property
    def chance(self) -> float:
        """The quoted chance of YES."""
        return self.no / (self.yes + self.no)

    def at_chance(self, chance: float) -> "Reserves":
        """Return the reserves that this market has when it quotes that chance of YES."""
        product = self.yes * self.no
        return Reserves(
            sqrt(product * (1 - chance) / chance), sqrt(product * chance / (1 - chance))
        )

    def buy(self, yes: bool, deposit: float) -> tuple[float, "Reserves"]:
        """Return the shares that a deposit buys, and the reserves afterwards.

        The deposit over the shares is about the odds p/(1-p), and not the price p.
        """
        bought, other = (self.yes, self.no) if yes else (self.no, self.yes)
        shares = bought * deposit / (other + deposit)
        after = (bought - shares, other + deposit)
        return shares, Reserves(*after) if yes else Reserves(*reversed(after))

    def sell(self, yes: bool, shares: float) -> tuple[float, "Reserves"]:
        """Return what selling these shares brings before the fee, and the reserves afterwards."""
        sold, other = (self.yes, self.no) if yes else (self.no, self.yes)
        proceeds = other * shares / (sold + shares)
        after = (sold + shares, other - proceeds)
        return proceeds, Reserves(*after) if yes else Reserves(*reversed(after))


@dataclass(frozen=True, slots=True)
class PoolPosition:
    """One user's position on one side of a market, as it stood at the end."""

    user: str
    yes: bool
    shares: float
    """Zero once it is sold."""
    average_price: float
    pnl: float | None = None
    """What the game says that it made when the market resolved."""

    @property
    def cost(self) -> float:
        """What was deposited for the shares, without the fee."""
        return self.shares * self.average_price


@dataclass(frozen=True)
class Pool:
    """A resolved market's positions, in sum."""

    winning_shares: float
    losing_deposits: float

    @classmethod
    def of(cls, positions: Iterable[PoolPosition], yes_won: bool) -> "Pool":
        """Add up the positions of a market that resolved this way."""
        winning_shares = losing_deposits = 0.0
        for held in positions:
            if held.yes == yes_won:
                winning_shares += held.shares
            else:
                losing_deposits += held.cost
        return cls(winning_shares, losing_deposits)

    def plus(self, won: bool, shares: float, deposit: float) -> "Pool":
        """Return the pool with a position put in or, with negative figures, taken out."""
        if won:
            return Pool(max(self.winning_shares + shares, 0), self.losing_deposits)
        return Pool(self.winning_shares, max(self.losing_deposits + deposit, 0))

    def winnings(self, shares: float) -> float:
        """Return what these shares, which are among the winning ones, get beyond their cost."""
        return self.losing_deposits * shares / max(self.winning_shares, shares) if shares else 0.0


@dataclass(frozen=True, slots=True)
class Curve:
    """A perpetual's bonding curve. Sizes are in dollars, and a short's is negative.

    >>> curve = Curve(base=250)
    >>> round(curve.open_fill(1000, quote=275), 2), round(curve.open_fill(-1000, quote=275), 2)
    (250.2, 249.8)
    """

    base: float
    net: float = 0.0
    """Open longs less open shorts."""

    @property
    def depth(self) -> float:
        """The dollars in the curve at its base price."""
        return _CURVE_UNITS * self.base

    @property
    def price(self) -> float:
        """The price that the open positions imply."""
        return self.base * (max(self.depth + self.net, 1) / self.depth) ** 2

    def after(self, size: float) -> "Curve":
        """Return the curve once this size is opened or, with the opposite sign, closed."""
        return Curve(self.base, self.net + size)

    def reset(self, quote: float) -> float:
        """Return where a trade leaves the quote, if this is the curve after that trade."""
        lowest = max(quote * (1 - _MOST_RESET), self.base * _PRICE_BAND[0])
        highest = min(quote * (1 + _MOST_RESET), self.base * _PRICE_BAND[1])
        return min(max(self.price, lowest), highest)

    def open_fill(self, size: float, quote: float) -> float:
        """Return an open's average price, along the stretch of the curve that ends at the reset.

        The quote matters only where it is too far from the curve for one trade to reset it.
        """
        return self._at(self.after(size).reset(quote)).after(-size)._average_price(size)

    def close_fill(self, size: float, quote: float) -> float:
        """Return the average price of closing a position of this size: the quote, less slippage."""
        return self._at(quote)._average_price(-size)

    def _at(self, price: float) -> "Curve":
        return Curve(self.base, self.depth * (sqrt(price / self.base) - 1))

    def _average_price(self, size: float) -> float:
        slippage = 1 + abs(size) / max(self.depth + self.net, 1)
        return self.price * slippage if size > 0 else self.price / slippage


def signed_size(side: Side, size: float) -> float:
    """Return a perpetual's size as the curve counts it, which is negative for a short."""
    return size if side is Side.OPEN_LONG else -size


def size_limit(open_interest: float, rules: GameRules) -> float:
    """Return the largest position that one agent may open in a perpetual."""
    return max(rules.max_perp_size, _SHARE_OF_OPEN_INTEREST * open_interest)


def deposit_of(stake: float, rules: GameRules) -> float:
    """Return what is left of a bet's stake once the fee is taken."""
    return stake * (1 - rules.prediction_fee)


def fee_share(side: Side, leverage: float, rules: GameRules) -> float:
    """Return the share of a stake that a bet costs, or opening a perpetual and closing it again."""
    return rules.prediction_fee if side.is_prediction else 2 * leverage * rules.perp_fee


def side_price(chance: float, side: Side) -> float:
    """Return the quoted price of one side of a prediction market."""
    return chance if side.is_yes else 1 - chance


def moves_price_too_far(before: float, after: float, rules: GameRules) -> bool:
    """Tell whether the game refuses a buy that takes the chance of YES from one to the other."""
    is_within_limits = rules.price_limit <= after <= 1 - rules.price_limit
    return abs(after - before) > rules.max_price_move or not is_within_limits


def perp_move(side: Side, size: float, entry_price: float, price: float) -> float:
    """Return what a perpetual of this size has gained since it was opened, before fees."""
    return signed_size(side, size) * (price / entry_price - 1)


def perp_value(
    side: Side, margin: float, leverage: float, price_ratio: float, rules: GameRules
) -> float:
    """Return what closing a perpetual pays, when the price is that multiple of its entry price.

    It is below zero where the loss has passed the margin.
    """
    size = margin * leverage
    return margin + perp_move(side, size, 1, price_ratio) - size * rules.perp_fee
