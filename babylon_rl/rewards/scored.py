"""A logged trajectory as it is scored: its decisions' rewards, and its place in its group."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from statistics import fmean

from babylon_rl.envs.replay import ReplayEnv
from babylon_rl.game.decision import Decision, Settlement, TradeState
from babylon_rl.ingestion.schema import Trajectory
from babylon_rl.rewards.archetypes import Archetype
from babylon_rl.rewards.basis import recorded_reward
from babylon_rl.rewards.reward import Reward, advantages, reward
from babylon_rl.settings import RewardSettings
from babylon_rl.store.scores import Basis, DecisionScore, DropReason


@dataclass
class ScoredDecision:
    place: tuple[int, int]
    decision: Decision
    reward: Reward
    advantage: float | None = None
    lists_actions: bool = False
    """Whether the other actions at its prompt can be listed and written."""


@dataclass
class ScoredTrajectory:
    key: str
    trajectory: Trajectory
    basis: Basis
    decisions: list[ScoredDecision]
    markets: set[tuple[str, bool]] = field(default_factory=set)
    """Those that it shows or trades. A change in one outdates its score."""
    opinions: dict[str, float] = field(default_factory=dict)
    """The judge's and the user's function's scores, where they gave one."""
    bonus: float = 0.0
    """What the opinions add, each measured against those that it was compared with."""
    explanation: str | None = None
    unjudged: str | None = None
    reward: float | None = None
    advantage: float | None = None
    dropped: DropReason | None = None

    @property
    def settlements(self) -> list[Settlement]:
        """Only in hindsight does each decision have one of its own."""
        in_hindsight = self.decisions if self.basis is Basis.HINDSIGHT else []
        return [scored.decision.settlement for scored in in_hindsight]

    def count(self, state: TradeState) -> int:
        return sum(settlement.state is state for settlement in self.settlements)

    def decision_scores(self) -> list[DecisionScore]:
        """Return its decisions as they are stored, and as `score --explain` shows them."""
        rows = []
        # With no time, no outcome can ever turn up for it, so all that it offers is its example.
        is_bare = self.trajectory.hour is None and self.trajectory.total_reward is None
        is_demonstration = is_bare and self.dropped is DropReason.NO_REWARD
        for scored in self.decisions:
            decision, settlement = scored.decision, scored.decision.settlement
            is_rewarded = self.reward is not None and scored.reward.is_known
            in_hindsight = self.basis is Basis.HINDSIGHT
            row = DecisionScore(
                place=scored.place,
                stake=decision.stake_share,
                parts=dict(scored.reward.parts),
                state=settlement.state if in_hindsight else None,
                profit=decision.profit if "pnl" in scored.reward.parts else None,
                market=settlement.cluster if in_hindsight else None,
                refusal=decision.refusal,
                unknown=settlement.unknown if in_hindsight else None,
                reward=scored.reward.total if is_rewarded else None,
                advantage=scored.advantage,
                lists_actions=in_hindsight and scored.lists_actions,
                demonstration=is_demonstration,
            )
            rows.append(row)
        return rows


def score_trajectory(
    key: str,
    trajectory: Trajectory,
    envs: Sequence[ReplayEnv],
    basis: Basis,
    archetype: Archetype,
    settings: RewardSettings,
) -> ScoredTrajectory:
    """Reward each decision, and drop a trajectory that has nothing to be measured by yet."""
    decisions = []
    for env in envs:
        decision = env.logged
        if basis is Basis.EPISODE:  # Each decision is credited with the whole episode's P&L.
            settlement = replace(decision.settlement, profit=trajectory.pnl)
            decision = replace(decision, bankroll=envs[0].logged.bankroll, settlement=settlement)
        if basis is Basis.RECORDED:
            earned = Reward({"recorded": recorded_reward(trajectory)}, {"recorded": 1})
        elif basis is Basis.OPINION:
            earned = Reward({}, {})
        else:
            earned = reward(decision, archetype, settings)
        lists_actions = env.call.is_live_format and bool(env.call.board.quotes)
        decisions.append(
            ScoredDecision(env.call.place, decision, earned, lists_actions=lists_actions)
        )
    markets = {market for env in envs for market in env.call.markets}
    scored = ScoredTrajectory(key, trajectory, basis, decisions, markets)
    if scored.count(TradeState.WAITING):
        scored.dropped = DropReason.WAITING
    elif not any(decision.reward.is_known for decision in decisions):
        scored.dropped = DropReason.NO_REWARD
    return scored


def add_opinion(
    compared: Sequence[ScoredTrajectory],
    name: str,
    scores: Mapping[str, float | None],
    weight: float,
) -> None:
    """Add scores that mean something only beside each other. A missing one counts as their mean."""
    known = {key: score for key, score in scores.items() if score is not None}
    for scored in compared:
        if scored.key in known:
            scored.opinions[name] = known[scored.key]
            scored.bonus += weight * (known[scored.key] - fmean(known.values()))


def assign_advantages(group: Sequence[ScoredTrajectory]) -> None:
    """Give each member its reward and each decision its advantage, or say why there is none."""
    for scored in group:
        if scored.basis is Basis.OPINION and not scored.opinions:
            scored.dropped = scored.dropped or DropReason.NO_REWARD
    members = [scored for scored in group if not scored.dropped]
    known = [[it for it in member.decisions if it.reward.is_known] for member in members]
    for member, decisions in zip(members, known, strict=True):
        for decision in decisions:
            decision.reward = replace(decision.reward, bonus=member.bonus)
        member.reward = fmean(decision.reward.total for decision in decisions)
    found = advantages([[decision.reward for decision in decisions] for decisions in known])
    if found is None:
        for member in members:
            member.dropped = DropReason.ALONE if len(members) < 2 else DropReason.TIED
        return
    for member, decisions, values in zip(members, known, found, strict=True):
        member.advantage = fmean(values)
        for decision, value in zip(decisions, values, strict=True):
            decision.advantage = value
