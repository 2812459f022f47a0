"""A group's rewards: every part of every decision, their totals, and the advantages."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from statistics import fmean

from babylon_rl.rewards import parts
from babylon_rl.rewards.archetypes import Archetype
from babylon_rl.rewards.decisions import Choice
from babylon_rl.rewards.groups import Dropped, is_tied
from babylon_rl.rewards.hindsight import Hindsight, State
from babylon_rl.settings import RewardSettings
from babylon_rl.trajectories.schema import Trajectory


class Basis(StrEnum):
    """Where a group's main reward comes from. A group has only one."""

    HINDSIGHT = "hindsight"
    EPISODE = "episode"
    RECORDED = "recorded"
    OPINION = "opinion"
    """There is none, but the judge or the user's function has a view."""


@dataclass
class DecisionReward:
    place: tuple[int, int]
    stake: float
    """As a share of the bankroll."""
    parts: dict[str, float | None]
    state: State | None = None
    profit: float | None = None
    market: str | None = None
    reward: float | None = None
    advantage: float | None = None


@dataclass
class Sheet:
    """One trajectory's reward, as it is worked out."""

    key: str
    trajectory: Trajectory
    choices: list[Choice]
    hindsight: Hindsight | None
    decisions: list[DecisionReward] = field(default_factory=list)
    opinions: dict[str, float] = field(default_factory=dict)
    """The judge's and the user's function's scores, where they gave one."""
    bonus: float = 0.0
    """What the opinions add, each measured against those that it was compared with."""
    explanation: str | None = None
    unjudged: str | None = None
    reward: float | None = None
    advantage: float | None = None
    dropped: Dropped | None = None

    def count(self, state: State) -> int:
        return sum(decision.state is state for decision in self.decisions)


def basis_of(group: Sequence[Sheet]) -> Basis:
    if group[0].hindsight:
        return Basis.HINDSIGHT
    if any(sheet.trajectory.pnl is not None for sheet in group):
        return Basis.EPISODE
    if all(_could_be_success_marks(sheet.trajectory) for sheet in group):
        return Basis.OPINION
    return Basis.RECORDED


def work_out_parts(
    sheet: Sheet, basis: Basis, archetype: Archetype, settings: RewardSettings
) -> None:
    """Fill in the decisions, and drop a trajectory that has nothing to be measured by."""
    trajectory = sheet.trajectory
    bankroll = bankroll_of(sheet.trajectory, settings)
    behaviour = (
        parts.behaviour_score(sheet.choices, bankroll, archetype.habits) if sheet.choices else 0
    )
    for choice in sheet.choices:
        decision = DecisionReward(choice.place, parts.stake_share(choice, bankroll), {})
        if basis is Basis.RECORDED:
            marks = _are_success_marks(trajectory)
            decision.parts = {"recorded": None if marks else trajectory.total_reward}
        elif basis is not Basis.OPINION:
            decision.profit = trajectory.pnl
            if sheet.hindsight and trajectory.hour:
                settlement = sheet.hindsight.settle(choice, trajectory.hour)
                decision.state = settlement.state
                decision.profit = settlement.profit
                decision.market = settlement.market
            decision.parts = {
                "pnl": decision.profit and pnl_score(decision.profit / bankroll, settings),
                "format": parts.format_score(choice),
                "reasoning": parts.reasoning_score(choice),
                "behaviour": behaviour,
            }
        sheet.decisions.append(decision)
    if sheet.count(State.WAITING):
        sheet.dropped = Dropped.WAITING
    elif not any(map(_is_known, sheet.decisions)):
        sheet.dropped = Dropped.NO_REWARD


def add_opinion(
    compared: Sequence[Sheet], name: str, scores: Mapping[str, float | None], weight: float
) -> None:
    """Scores mean something only beside each other. A missing one counts as their mean, not 0."""
    known = {key: score for key, score in scores.items() if score is not None}
    for sheet in compared:
        if sheet.key in known:
            sheet.opinions[name] = known[sheet.key]
            sheet.bonus += weight * (known[sheet.key] - fmean(known.values()))


def total_up(group: Sequence[Sheet], basis: Basis, archetype: Archetype) -> None:
    """Give each decision its reward, and its advantage over the group's mean trajectory."""
    for sheet in group:
        if basis is Basis.OPINION and not sheet.opinions:
            sheet.dropped = sheet.dropped or Dropped.NO_REWARD
    members = [sheet for sheet in group if not sheet.dropped]
    known = {sheet.key: list(filter(_is_known, sheet.decisions)) for sheet in members}
    decisions = [decision for own in known.values() for decision in own]
    reasoned = [score for one in decisions if (score := one.parts.get("reasoning")) is not None]
    usual_reasoning = fmean(reasoned or [0])
    weights = archetype.weights.model_dump() | {"recorded": 1}

    rewards: dict[str, list[float]] = {}
    for sheet in members:
        for decision in known[sheet.key]:
            decision.reward = sheet.bonus + sum(
                weights[name] * (usual_reasoning if score is None else score)
                for name, score in decision.parts.items()
            )
            rewards.setdefault(sheet.key, []).append(decision.reward)
        sheet.reward = fmean(rewards[sheet.key])

    if len(members) < 2 or is_tied([reward for own in rewards.values() for reward in own]):
        for sheet in members:
            sheet.dropped = Dropped.ALONE if len(members) < 2 else Dropped.TIED
        return
    baseline = fmean(map(fmean, rewards.values()))
    for sheet in members:
        sheet.advantage = fmean(rewards[sheet.key]) - baseline
        for decision, reward in zip(known[sheet.key], rewards[sheet.key], strict=True):
            decision.advantage = reward - baseline


def bankroll_of(trajectory: Trajectory, settings: RewardSettings) -> float:
    opening = trajectory.steps[0].environment_state if trajectory.steps else None
    return max((opening and opening.agent_balance) or 0, 0) or settings.default_bankroll


def pnl_score(gain: float, settings: RewardSettings) -> float:
    """`gain` is a share of the bankroll."""
    return max(-1.0, min(1.0, settings.pnl_scale * gain))


def _is_known(decision: DecisionReward) -> bool:
    return all(decision.parts.get(name, 0) is not None for name in ("pnl", "recorded"))


def _are_success_marks(trajectory: Trajectory) -> bool:
    """The game gives each step 0.1 for an action that went through, and -0.1 otherwise."""
    marks = [step.reward for step in trajectory.steps if step.reward]
    adds_up = math.isclose(sum(marks), trajectory.total_reward or 0, abs_tol=1e-6)
    return (
        bool(marks)
        and adds_up
        and all(math.isclose(abs(mark), 0.1, abs_tol=1e-6) for mark in marks)
    )


def _could_be_success_marks(trajectory: Trajectory) -> bool:
    """An ART row has only the total, so there it takes a whole group of such totals to tell."""
    if trajectory.total_reward is None or _are_success_marks(trajectory):
        return True
    tenths = trajectory.total_reward * 10
    steps = len(trajectory.steps)
    return abs(tenths - round(tenths)) < 1e-6 and round(tenths) in range(-steps, steps + 1, 2)
