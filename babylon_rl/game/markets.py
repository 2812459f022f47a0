"""How the game's markets price a trade, and what they pay for it."""

from collections.abc import Iterable
from dataclasses import dataclass
from math import sqrt

from babylon_rl.game.actions import Side
from babylon_rl.settings import GameRules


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
                losing_deposits += held.shares * held.average_price
        return cls(winning_shares, losing_deposits)

    def plus(self, won: bool, shares: float, deposit: float) -> "Pool":
        """Return the pool with a position put in or, with negative figures, taken out."""
        if won:
            return Pool(max(self.winning_shares + shares, 0), self.losing_deposits)
        return Pool(self.winning_shares, max(self.losing_deposits + deposit, 0))

    def winnings(self, shares: float) -> float:
        """Return what these shares, which are among the winning ones, get beyond their cost."""
        return self.losing_deposits * shares / max(self.winning_shares, shares) if shares else 0.0


def deposit_of(stake: float, rules: GameRules) -> float:
    """Return what is left of a bet's stake once the fee is taken."""
    return stake * (1 - rules.prediction_fee)


def side_price(chance: float, side: Side) -> float:
    """Return the quoted price of one side of a prediction market."""
    return chance if side.is_yes else 1 - chance


def moves_price_too_far(before: float, after: float, rules: GameRules) -> bool:
    """Tell whether the game refuses a buy that takes the chance of YES from one to the other."""
    is_within_limits = rules.price_limit <= after <= 1 - rules.price_limit
    return abs(after - before) > rules.max_price_move or not is_within_limits


def perp_move(side: Side, size: float, entry_price: float, price: float) -> float:
    """Return what a perpetual of this size has gained since it was opened, before fees."""
    direction = 1 if side is Side.OPEN_LONG else -1
    return direction * size * (price / entry_price - 1)


def perp_value(
    side: Side, margin: float, leverage: float, price_ratio: float, rules: GameRules
) -> float:
    """Return what closing a perpetual pays, when the price is that multiple of its entry price.

    It is below zero where the loss has passed the margin.
    """
    size = margin * leverage
    return margin + perp_move(side, size, 1, price_ratio) - size * rules.perp_fee
