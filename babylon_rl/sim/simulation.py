"""One agent's account, played through a world."""

from copy import copy
from dataclasses import dataclass, replace

from babylon_rl.game.actions import Side, Trade
from babylon_rl.sim.settlement import EpisodePosition
from babylon_rl.sim.world import Regime, Tick, World, WorldRules

_CLOSES = {
    Side.SELL_YES: {Side.BUY_YES},
    Side.SELL_NO: {Side.BUY_NO},
    Side.CLOSE_POSITION: {Side.OPEN_LONG, Side.OPEN_SHORT},
}


@dataclass(frozen=True)
class Observation:
    """What an agent may see. Prompts and agents get this and never the world: it has no future."""

    rules: WorldRules
    regime: Regime | None
    """None in a game that does not say."""
    tick: Tick
    balance: float
    pnl: float
    positions: tuple[EpisodePosition, ...]


@dataclass(frozen=True)
class Fill:
    """What came of a trade: the position that it opened, if any, or why it was refused."""

    opened: EpisodePosition | None = None
    error: str | None = None


class Simulation:
    """One account in one world. Its state is all immutable values, so a fork is a shallow copy."""

    def __init__(self, world: World, balance: float | None = None) -> None:
        self.world = world
        self.number = 0
        self.balance = world.rules.bankroll if balance is None else balance
        self.positions: tuple[EpisodePosition, ...] = ()

    def fork(self) -> "Simulation":
        """Return a copy that can be played on without changing this one."""
        return copy(self)

    @property
    def done(self) -> bool:
        """Whether the last tick has been played."""
        return self.number == len(self.world.ticks)

    @property
    def pnl(self) -> float:
        """The account's worth at today's prices, less the bankroll that it began with."""
        held = sum(position.value(self._price(position.market)) for position in self.positions)
        return self.balance + held - self.world.rules.bankroll

    def view(self) -> Observation:
        """Return what the agent may see now."""
        world = self.world
        tick = world.ticks[self.number]
        return Observation(world.rules, world.regime, tick, self.balance, self.pnl, self.positions)

    def step(self, trade: Trade | None) -> Fill:
        """Execute a trade, or none, and move to the next tick."""
        fill = self.execute(trade)
        self.advance()
        return fill

    def gain_from(self, trade: Trade | None) -> float:
        """Return what a trade would add by the world's end, beside doing nothing."""
        ends = []
        for choice in (trade, None):
            fork = self.fork()
            fork.step(choice)
            while not fork.done:
                fork.advance()
            ends.append(fork.pnl)
        return ends[0] - ends[1]

    def execute(self, trade: Trade | None) -> Fill:
        """Carry out a trade, or none, and stay at this tick."""
        if trade is None:
            return Fill()
        quote = self.world.ticks[self.number].quotes.get(trade.market.upper())
        if quote is None:
            return Fill(error=f"No market {trade.market} is open.")
        if quote.is_prediction != trade.side.is_prediction:
            return Fill(error=f"Market {quote.market} has no side {trade.side}.")
        trade = replace(trade, market=quote.market)
        return (
            self._open(trade, quote.price) if trade.side.opens else self._close(trade, quote.price)
        )

    def advance(self) -> None:
        """Pay out what resolves and liquidate what must be. The last tick closes everything."""
        self.number += 1
        kept = []
        for position in self.positions:
            price = self._price(position.market)
            if (
                self.done
                or position.market in self.world.ticks[self.number].resolved
                or position.is_liquidated(price)
            ):
                self.balance += position.value(price)
            else:
                kept.append(position)
        self.positions = tuple(kept)

    def _open(self, trade: Trade, price: float) -> Fill:
        leverage = 1.0 if trade.side.is_prediction else trade.leverage
        rules = self.world.rules.game
        if not 1 <= leverage <= rules.max_leverage:
            return Fill(error=f"Leverage must be from 1 to {rules.max_leverage:g}.")
        if depth := self.world.rules.depth:
            price = _moved(price, trade.side, 1 + (trade.stake or 0) * leverage / depth)
        position = EpisodePosition(
            trade.market, trade.side, trade.stake or 0.0, price, leverage, rules
        )
        if not 0 < position.cost <= self.balance:
            return Fill(error="The balance does not cover the stake and its fee.")
        self.balance -= position.cost
        self.positions += (position,)
        return Fill(opened=position)

    def _close(self, trade: Trade, price: float) -> Fill:
        held = [
            position
            for position in self.positions
            if position.market == trade.market and position.side in _CLOSES[trade.side]
        ]
        if not held:
            return Fill(error=f"There is no such position in {trade.market}.")
        worth = sum(position.value(price) for position in held)
        share = min(1.0, trade.stake / worth) if trade.stake and trade.side.is_prediction else 1.0
        fee = self.world.rules.game.prediction_fee if trade.side.is_prediction else 0
        self.balance += share * worth * (1 - fee)
        others = [position for position in self.positions if position not in held]
        rest = [
            replace(position, stake=position.stake * (1 - share)) for position in held if share < 1
        ]
        self.positions = (*others, *rest)
        return Fill()

    def _price(self, market: str) -> float:
        quote = None if self.done else self.world.ticks[self.number].quotes.get(market)
        return quote.price if quote else self.world.final_prices[market]


def _moved(price: float, side: Side, impact: float) -> float:
    """Return the price, pushed against the trader."""
    if side is Side.BUY_NO:
        return 1 - (1 - price) * impact
    return price / impact if side is Side.OPEN_SHORT else price * impact
