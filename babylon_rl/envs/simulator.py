"""The simulator as an environment. Each reply is paid in a fork of one state."""

import random
from collections.abc import Sequence
from dataclasses import replace

from babylon_rl.envs.env import Policy, listed_actions, read_decision, sample_groups
from babylon_rl.game.actions import Trade
from babylon_rl.game.board import Board, Holding, read_board
from babylon_rl.game.chat import Prompt, PromptForm, Reply
from babylon_rl.game.decision import Decision, Settlement, TradeState
from babylon_rl.game.orders import Refusal
from babylon_rl.settings import GameRules, OnlineSettings
from babylon_rl.sim.agents import CAST
from babylon_rl.sim.prompts import render_prompt
from babylon_rl.sim.settlement import EpisodePosition, simulator_rules
from babylon_rl.sim.simulation import Simulation
from babylon_rl.sim.world import WorldRules, make_world


class SimulatorEnv:
    """One tick of one account, in a simulated world or in one of the game's snapshots."""

    def __init__(self, simulation: Simulation, form: PromptForm, persona: str) -> None:
        self.simulation = simulation.fork()
        self.rules = simulation.world.rules.game
        self.prompt = Prompt(*render_prompt(simulation.view(), form, persona))
        holdings = tuple(map(_as_holding, simulation.positions))
        self.board = Board(read_board(self.prompt.user).quotes, holdings, simulation.balance)

    def actions(self, stakes: Sequence[float]) -> list[Trade | None]:
        """List the trades that the account can make at these stakes."""
        listed = listed_actions(self.board, self.rules, stakes)
        return [trade for trade in listed if not self.simulation.fork().execute(trade).error]

    def pay(self, reply: Reply) -> Decision:
        """Return what a reply would add by the world's end, and leave the account as it is."""
        simulation = self.simulation
        bankroll = max(simulation.balance, 0) or simulation.world.rules.bankroll
        decision = read_decision(self.prompt, reply, self.board, self.rules, bankroll)
        if (trade := decision.trade) is None:
            return decision
        if simulation.fork().execute(trade).error:
            return replace(decision, refusal=Refusal.REFUSED_BY_GAME, trade=None)
        return replace(
            decision, settlement=Settlement(TradeState.SETTLED, simulation.gain_from(trade))
        )


class SimulatorRollouts:
    """A source of rollouts in simulated worlds."""

    def __init__(self, online: OnlineSettings, rules: GameRules, archetype: str) -> None:
        self.online = online
        self.rules = WorldRules(game=simulator_rules(rules))
        self.archetype = archetype

    def envs(self, seed: str) -> list[SimulatorEnv]:
        """Draw `online.states` environments, each from a world of its own."""
        states = (self._state(f"{seed}/{number}") for number in range(self.online.states))
        return [SimulatorEnv(state, self.online.prompts, self.archetype) for state in states]

    def play(self, seed: str, policy: Policy) -> list[list[Decision]]:
        """Return a group of `online.group_size` paid replies for each environment."""
        return sample_groups(self.envs(seed), self.online.group_size, policy)

    def _state(self, seed: str) -> Simulation:
        """Go some way into an episode, with the positions that a scripted agent would hold."""
        simulation = Simulation(make_world(seed, self.rules))
        rng = random.Random(seed)
        agent = rng.choice(CAST)
        for _ in range(rng.randrange(len(simulation.world.ticks))):
            simulation.step(agent.decide(simulation.view(), rng))
        return simulation


def _as_holding(position: EpisodePosition) -> Holding:
    size = position.shares if position.side.is_prediction else position.stake * position.leverage
    return Holding(position.market, position.side, size, position.entry_price)
