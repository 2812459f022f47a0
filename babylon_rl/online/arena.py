"""Where a policy's replies are executed."""

import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

from babylon_rl.inference.chat import Prompt, Reply
from babylon_rl.market.agents import CAST
from babylon_rl.market.prompts import render_prompt
from babylon_rl.market.simulation import Simulation
from babylon_rl.market.world import make_world
from babylon_rl.settings import Settings

Ask = Callable[[Sequence[Prompt]], list[Reply]]


@dataclass(frozen=True)
class Attempt:
    reply: Reply
    gain: float
    """What it made, as a share of the bankroll."""


class Arena(Protocol):
    def play(self, seed: str, ask: Ask) -> list[list[Attempt]]:
        """Groups of attempts, each made under the same conditions."""
        ...


class SimulatedArena:
    def __init__(self, settings: Settings) -> None:
        self.online = settings.online
        self.archetype = settings.training.archetype

    def play(self, seed: str, ask: Ask) -> list[list[Attempt]]:
        states = [_state(f"{seed}/{n}") for n in range(self.online.states)]
        size = self.online.group_size
        prompts = [
            Prompt(*render_prompt(state.view(), self.online.prompts, self.archetype))
            for state in states
        ]
        replies = ask([prompt for prompt in prompts for _ in range(size)])
        return [
            [
                Attempt(reply, state.gain_from(reply.trade) / state.world.rules.bankroll)
                for reply in replies[number * size : (number + 1) * size]
            ]
            for number, state in enumerate(states)
        ]


def _state(seed: str) -> Simulation:
    """Some way into an episode, with the positions that a scripted agent would hold by then."""
    simulation = Simulation(make_world(seed))
    rng = random.Random(seed)
    agent = rng.choice(CAST)
    for _ in range(rng.randrange(len(simulation.world.ticks))):
        simulation.step(agent.decide(simulation.view(), rng))
    return simulation
