"""The runner, which takes any player through any kind of episode."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime
from typing import Protocol

from babylon_rl.envs.joint import Play
from babylon_rl.evaluation.causes import OVER_CONTEXT
from babylon_rl.evaluation.clusters import Market
from babylon_rl.game.chat import Prompt, Reply
from babylon_rl.game.decision import Decision
from babylon_rl.progress import keep_alive


@dataclass(frozen=True, kw_only=True)
class StepResult:
    """One decision, and what came of it."""

    decision: Decision
    account: str
    """Whose bankroll it changes: a recorded agent's, or an episode's."""
    bankroll: float
    """What its P&L is a share of."""
    scenario: str
    archetype: str
    cluster: str | None = None
    """The episode or market that pays it. In replay only a settled trade has one."""
    pnl: float = 0.0
    if_yes: float = 0.0
    """What a trade in a prediction market makes at the quoted price if the result is YES."""
    if_no: float = 0.0
    at_risk: float = 0.0
    """For any other trade, about the most that it can make or lose."""
    risked: float = 0.0
    """In replay, what an opening trade could lose, whether or not it can be settled."""
    time: datetime | None = None
    market: Market | None = None
    """In replay, where it traded, if that has a result or may yet get one."""
    play: Play | None = None
    """In replay, what is needed to settle it again, together with its market's other trades."""
    replaces: str | None = None
    """The market of the recorded trade that it takes the place of, if that is settled."""
    handed_back: Decision | None = None
    """A version's own reply, where the gateway would serve the upstream's instead."""
    unsettled: str | None = None
    """Why its trade cannot be settled, if it cannot. It then makes nothing."""
    left_out: str | None = None
    """Why the player could not be asked, if it could not."""
    optimal_listed: int = 0
    optimal_taken: int = 0
    more: Sequence["StepResult"] = ()
    """A step for each further order in the reply, or in the recorded one that it replaces."""

    @property
    def is_further_order(self) -> bool:
        """Whether it is among another step's `more`, and so no decision of its own."""
        return bool(self.play and self.play.leg)


class Episode(Protocol):
    """A run of prompts, each of which takes one reply."""

    @property
    def done(self) -> bool:
        """Whether the last prompt has been answered."""
        ...

    def prompt(self) -> Prompt:
        """Return the prompt that waits for a reply."""
        ...

    def baseline(self, name: str) -> Reply:
        """Return the reply of a baseline: `nothing`, `random`, `scripted` or `oracle`."""
        ...

    def step(self, reply: Reply) -> StepResult:
        """Pay a reply, and move on to the next prompt."""
        ...


Case = Callable[[], Episode]
"""Starts the same episode afresh for each player."""
Player = Callable[[Sequence[Episode]], Sequence[Reply | None]]
"""Answers each episode's prompt. None stands for a prompt too long for the player's context."""


@dataclass(frozen=True)
class EvalSet:
    """The evidence that every player faces. The fields after `baselines` are for replay."""

    kind: str
    cases: Sequence[Case]
    baselines: Sequence[str]
    times: Sequence[datetime] = ()
    """When each decision was made, oldest first."""
    complete_until: datetime | None = None
    """If the budget of decisions ran out, the start of the first hour that was left for later."""
    skipped: Counter[str] = field(default_factory=Counter)
    """The recorded decisions that were looked at and cannot be used, by cause."""
    venues: Sequence[str] = ("",)
    """The names of those that the decisions were made at. The game's is empty."""

    @property
    def is_replay(self) -> bool:
        """Whether the cases are recorded decisions, of which more can arrive later."""
        return self.kind == "replay"

    @property
    def unit(self) -> str:
        """Return the word for one of its clusters."""
        return "market" if self.is_replay else "episode"


def play(player: Player, cases: Sequence[Case]) -> list[StepResult]:
    """Play the cases to their ends. They advance together, so each tick is one batch."""
    episodes = [case() for case in cases]
    steps = []
    while episodes := [episode for episode in episodes if not episode.done]:
        keep_alive()
        for episode, reply in zip(episodes, player(episodes), strict=True):
            if reply is None:
                steps.append(replace(episode.step(Reply("")), left_out=OVER_CONTEXT))
            else:
                steps.append(episode.step(reply))
    return steps


def baseline(name: str) -> Player:
    """Return the player that gives the named baseline's replies."""
    return lambda episodes: [episode.baseline(name) for episode in episodes]
