"""What a position in the simulator is worth. It pays as the game does, by rules of its own."""

from dataclasses import dataclass

from babylon_rl.game.actions import Side
from babylon_rl.game.markets import deposit_of, perp_value, side_price
from babylon_rl.settings import GameRules

MAINTENANCE_MARGIN = 0.1
"""A perpetual is liquidated once it is worth no more than this share of its margin."""


def simulator_rules(rules: GameRules) -> GameRules:
    """Return the simulator's prices and limits, with the actions that these rules allow."""
    return GameRules(
        payout="share",
        prediction_fee=0.01,
        max_leverage=10,
        above_balance="refuse",
        min_stake=0,
        actions=rules.actions,
        older_replies=rules.older_replies,
    )


SIMULATOR_RULES = simulator_rules(GameRules())


@dataclass(frozen=True)
class EpisodePosition:
    """A position in a simulated account.

    Prices are as the market quotes them: the chance of YES, or the perpetual's price.
    """

    market: str
    side: Side
    stake: float
    entry_price: float
    leverage: float = 1.0
    rules: GameRules = SIMULATOR_RULES

    @property
    def cost(self) -> float:
        """What opening it takes from the balance.

        A bet's fee comes out of its stake, and a perpetual's comes on top of its margin.
        """
        fee = 0 if self.side.is_prediction else self.stake * self.leverage * self.rules.perp_fee
        return self.stake + fee

    @property
    def shares(self) -> float:
        """The shares that it bought, or the units of the perpetual that it controls."""
        if self.side.is_prediction:
            return deposit_of(self.stake, self.rules) / side_price(self.entry_price, self.side)
        return self.stake * self.leverage / self.entry_price

    def value(self, price: float) -> float:
        """Return what it is worth at this price. A resolved prediction market's is 1 or 0."""
        if self.side.is_prediction:
            return self.shares * side_price(price, self.side)
        equity = self._equity(price)
        # A gap past the margin is owed too. If it were forgiven, leverage at random would pay.
        return min(equity, 0.0) if self.is_liquidated(price) else equity

    def profit(self, price: float) -> float:
        """Return what it has made at this price, after fees."""
        return self.value(price) - self.cost

    def is_liquidated(self, price: float) -> bool:
        """Tell whether a perpetual has fallen to its maintenance margin at this price."""
        return (
            not self.side.is_prediction and self._equity(price) <= MAINTENANCE_MARGIN * self.stake
        )

    def _equity(self, price: float) -> float:
        return perp_value(
            self.side, self.stake, self.leverage, price / self.entry_price, self.rules
        )
