"""The one reward and the one advantage, for logs, fresh rollouts and the gate."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean

from babylon_rl.game.decision import Decision
from babylon_rl.rewards import parts
from babylon_rl.rewards.archetypes import Archetype
from babylon_rl.settings import JobSettings, Settings

REWARD_VERSION = 6
"""Stored with every score. Raise it when any rule for reading, paying or rewarding a reply
changes, and all windows are scored again."""

_MAIN_PARTS = ("pnl", "recorded")
_TIE = 1e-9
"""Rewards closer than this, relative to their size, differ only by rounding."""


@dataclass(frozen=True)
class Reward:
    """What a decision is worth, as components with their weights."""

    parts: Mapping[str, float | None]
    """None is a part that has no score."""
    weights: Mapping[str, float]
    bonus: float = 0.0
    """What the judge's and the user's own opinions add."""

    @property
    def is_known(self) -> bool:
        """Whether its main part, the P&L or the recorded reward, has a score."""
        return all(self.parts.get(name, 0) is not None for name in _MAIN_PARTS)

    @property
    def total(self) -> float:
        """The weighted sum of the parts that have a score."""
        return self.total_with({})

    def total_with(self, usual: Mapping[str, float]) -> float:
        """Return the weighted sum, with `usual` standing in for the parts that have no score."""
        return self.bonus + sum(
            self.weights[name] * (usual.get(name, 0) if score is None else score)
            for name, score in self.parts.items()
        )


def reward(decision: Decision, archetype: Archetype, settings: Settings | JobSettings) -> Reward:
    """Return what a decision is worth to an archetype."""
    scale, risk_aversion = settings.rewards.pnl_scale, settings.training.risk_aversion
    scores = {
        "pnl": parts.pnl_score(decision, scale, risk_aversion),
        "format": parts.format_score(decision),
        "reasoning": parts.reasoning_score(decision),
        "behaviour": parts.behaviour_score(decision, archetype.habits),
    }
    return Reward(scores, vars(archetype.weights), decision.bonus)


def advantages(group: Sequence[Sequence[Reward]]) -> list[list[float]] | None:
    """Return each reward less the group's mean member, or None if the group carries no signal.

    A member is the known rewards of one trajectory, or one fresh reply's. A part with no score
    counts as the group's mean for that part, so it neither helps nor harms. A tie stays a tie.
    """
    if len(group) < 2:
        return None
    known: dict[str, list[float]] = {}
    for member in group:
        for earned in member:
            for name, score in earned.parts.items():
                if score is not None:
                    known.setdefault(name, []).append(score)
    usual = {name: fmean(scores) for name, scores in known.items()}
    totals = [[earned.total_with(usual) for earned in member] for member in group]
    if is_tied([total for member in totals for total in member]):
        return None
    baseline = fmean(map(fmean, totals))
    return [[total - baseline for total in member] for member in totals]


def is_tied(values: Sequence[float]) -> bool:
    """Tell whether these rewards differ only by rounding."""
    return math.isclose(min(values), max(values), rel_tol=_TIE, abs_tol=_TIE)
