"""The one runner: any player, through any kind of episode."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Protocol

from babylon_rl.evaluation.causes import OVER_CONTEXT
from babylon_rl.game.chat import Prompt, Reply
from babylon_rl.game.decision import Decision
from babylon_rl.progress import keep_alive


@dataclass(frozen=True)
class StepResult:
    """One decision, and what came of it."""

    cluster: str
    """Moves in one cluster share their luck: an episode, or a market."""
    scenario: str
    archetype: str
    decision: Decision
    pnl: float = 0.0
    """The change in equity until the next move."""
    left_out: str | None = None
    """Why its trade cannot be settled fairly, if it cannot."""
    best_listed: int = 0
    best_taken: int = 0
    seconds: float = 0.0


class Episode(Protocol):
    @property
    def done(self) -> bool: ...

    def prompt(self) -> Prompt: ...

    def yardstick(self, name: str) -> Reply:
        """What a player that is no model would say: `nothing`, `random`, `scripted` or `oracle`."""
        ...

    def step(self, reply: Reply) -> StepResult: ...


Case = Callable[[], Episode]
"""Starts the same episode afresh for each player."""
Player = Callable[[Sequence[Episode]], Sequence[Reply | None]]
"""None stands for a prompt that is too long for the player's context."""


def play(player: Player, cases: Sequence[Case]) -> list[StepResult]:
    """The episodes advance together, so that each tick is one batch for the model."""
    episodes, moves = [case() for case in cases], list[StepResult]()
    while episodes := [episode for episode in episodes if not episode.done]:
        keep_alive()
        started, replies = time.perf_counter(), player(episodes)
        seconds = (time.perf_counter() - started) / len(episodes)
        for episode, reply in zip(episodes, replies, strict=True):
            move = replace(episode.step(reply or Reply("")), seconds=seconds)
            moves.append(move if reply else replace(move, left_out=OVER_CONTEXT))
    return moves


def yardstick(name: str) -> Player:
    return lambda episodes: [episode.yardstick(name) for episode in episodes]
