"""The books of the simulated game: who holds what, and what each trade was paid.

The money is counted here as it moves, with none of replay's code, so that each checks the other.
"""

from dataclasses import dataclass, field
from datetime import datetime

from babylon_rl.game.board import Holding
from babylon_rl.game.history import Resolution
from babylon_rl.game.markets import Reserves, deposit_of
from babylon_rl.settings import GameRules

RULES = GameRules()


@dataclass(eq=False)
class Account:
    """One player's money and open perpetuals."""

    id: str
    name: str
    balance: float
    pnl: float = 0.0
    """What the positions that have ended made, and every fee, over the account's life."""
    perps: dict[str, tuple[Holding, datetime]] = field(default_factory=dict)
    """By ticker, each open perpetual and when it was opened."""


@dataclass
class Receipt:
    """One trade as it was filled."""

    shares: float
    cash: float
    """What it brought into the account: below zero for a buy."""
    cost: float = 0.0
    """The deposit behind its shares."""
    profit: float | None = None
    """What it made beside doing nothing. None until that is known."""


@dataclass
class Position:
    """One account's buys of one side of a market, merged."""

    account: Account
    yes: bool
    opened_at: datetime
    updated_at: datetime
    shares: float = 0.0
    average_price: float = 0.0
    pnl: float | None = None
    buys: list[Receipt] = field(default_factory=list)
    sales: list[Receipt] = field(default_factory=list)

    @property
    def deposit(self) -> float:
        """What the shares that it still holds cost."""
        return self.shares * self.average_price


@dataclass(eq=False)
class Market:
    """A prediction market."""

    id: str
    company: str
    question: str
    price: float
    """The chance of YES that the crowd believes in, and trades the market back to."""
    chance: float
    """The true chance of YES, to someone who has seen no headline."""
    outcome: bool
    """The hidden answer, fixed when the market opens."""
    reserves: Reserves
    opened_at: datetime
    ends_at: datetime
    resolution: Resolution = Resolution.OPEN
    positions: dict[tuple[str, bool], Position] = field(default_factory=dict)
    trades: list[tuple[datetime, Reserves]] = field(default_factory=list)

    def buy(self, account: Account, yes: bool, stake: float, time: datetime) -> Receipt:
        """Buy one side for an account, and merge the shares into its position."""
        deposit = deposit_of(stake, RULES)
        shares, self.reserves = self.reserves.buy(yes, deposit)
        held = self.positions.setdefault((account.id, yes), Position(account, yes, time, time))
        held.average_price = (held.deposit + deposit) / (held.shares + shares)
        held.shares += shares
        held.buys.append(Receipt(shares, -stake, deposit))
        account.balance -= stake
        account.pnl -= stake - deposit
        self._record(held, time)
        return held.buys[-1]

    def sell(self, account: Account, yes: bool, amount: float | None, time: datetime) -> Receipt:
        """Sell the amount's worth of shares at the quote, or all of them."""
        held = self.positions[account.id, yes]
        quote = self.reserves.chance if yes else 1 - self.reserves.chance
        shares = min(amount / quote, held.shares) if amount else held.shares
        proceeds, self.reserves = self.reserves.sell(yes, shares)
        sale = Receipt(shares, proceeds * (1 - RULES.prediction_fee), shares * held.average_price)
        held.shares -= shares
        held.sales.append(sale)
        held.pnl = (held.pnl or 0) + sale.cash - sale.cost
        account.balance += sale.cash
        account.pnl += sale.cash - sale.cost
        self._record(held, time)
        return sale

    def resolve(self, *, cancel: bool) -> None:
        """Give the winners their cost and the losers' deposits, or refund everyone."""
        self.resolution = Resolution.YES if self.outcome else Resolution.NO
        if cancel:
            self.resolution = Resolution.CANCELLED
        positions = self.positions.values()
        lost = sum(held.deposit for held in positions if held.yes != self.outcome)
        winning_shares = sum(held.shares for held in positions if held.yes == self.outcome)
        prize = lost / winning_shares if winning_shares else 0.0

        def payout(held: Position, shares: float, cost: float) -> float:
            if cancel:
                return cost
            return cost + shares * prize if held.yes == self.outcome else 0.0

        for held in positions:
            paid = payout(held, held.shares, held.deposit)
            held.account.balance += paid
            held.account.pnl += paid - held.deposit
            held.pnl = (held.pnl or 0) + paid - held.deposit
            # A buy is credited as if it was kept, and a sale with the difference that it made.
            for buy in held.buys:
                buy.profit = buy.cash + payout(held, buy.shares, buy.cost)
            for sale in held.sales:
                sale.profit = sale.cash - payout(held, sale.shares, sale.cost)

    def _record(self, held: Position, time: datetime) -> None:
        held.updated_at = time
        self.trades.append((time, self.reserves))
