"""Playing a policy through simulated worlds."""

import random
from collections.abc import Callable, Sequence
from itertools import accumulate, cycle

from pydantic import BaseModel

from babylon_rl.inference.chat import Prompt, Reply
from babylon_rl.market.actions import Decision, parse_reply
from babylon_rl.market.agents import CAST, oracle
from babylon_rl.market.prompts import Form, render_prompt
from babylon_rl.market.simulation import Simulation, View
from babylon_rl.market.world import World
from babylon_rl.progress import track

Policy = Callable[[Sequence[View]], list[Decision | None]]
"""Decides for many views at once. None is a reply that could not be read."""


class Play(BaseModel):
    """The lists have an entry for each episode."""

    pnl: list[float]
    drawdown: list[float]
    """The worst fall from a peak, as a share of that peak."""
    decisions: int
    unreadable: int
    """Replies that were cut off, or were no action."""
    refused: int
    """Trades that the market would not take."""
    staked: float
    """The money put into new positions. P&L grows with it, whatever the skill."""


def play(policy: Policy, worlds: Sequence[World], label: str) -> Play:
    simulations = [Simulation(world) for world in worlds]
    equities = [[world.rules.bankroll] for world in worlds]
    decisions = unreadable = refused = 0
    staked = 0.0
    for _ in track(label, worlds[0].ticks):
        decided = policy([simulation.view() for simulation in simulations])
        for simulation, equity, decision in zip(simulations, equities, decided, strict=True):
            fill = simulation.step(decision.trade if decision else None)
            equity.append(equity[0] + simulation.pnl)
            decisions += 1
            unreadable += decision is None
            refused += fill.error is not None
            staked += fill.opened.stake if fill.opened else 0
    return Play(
        pnl=[simulation.pnl for simulation in simulations],
        drawdown=[_drawdown(equity) for equity in equities],
        decisions=decisions,
        unreadable=unreadable,
        refused=refused,
        staked=staked,
    )


def model_policy(answer: Callable[[list[Prompt]], list[Reply]], form: Form) -> Policy:
    def decide(views: Sequence[View]) -> list[Decision | None]:
        replies = answer([Prompt(*render_prompt(view, form)) for view in views])
        return [None if reply.cut_off else parse_reply(reply.text) for reply in replies]

    return decide


def scripted_policy(seed: str) -> Policy:
    """The agents that `generate` records, taking the episodes in turn."""
    rng = random.Random(seed)
    return lambda views: [
        Decision(agent.decide(view, rng)) for view, agent in zip(views, cycle(CAST))
    ]


def oracle_policy(views: Sequence[View]) -> list[Decision | None]:
    return [Decision(oracle(view)) for view in views]


def _drawdown(equity: list[float]) -> float:
    return max(1 - now / peak for now, peak in zip(equity, accumulate(equity, max), strict=True))
