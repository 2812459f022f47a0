"""The gain in an archetype's reward, by cluster. An archetype's adapter is tested on this."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from datetime import datetime, timedelta

from babylon_rl.evaluation.betting import Exposure
from babylon_rl.evaluation.eval_run import EvalRun
from babylon_rl.evaluation.runner import StepResult
from babylon_rl.game.decision import Decision, Settlement, TradeState
from babylon_rl.rewards.reward import Reward, advantages

RewardFunction = Callable[[Decision], Reward]


class RewardGains:
    """Splits each difference in reward into what the markets decided and what they did not.

    The first part goes to the cluster of each trade. The rest, such as format and habits, goes to
    the episode, or in replay to a cluster for the hour.
    """

    def __init__(self, run: EvalRun, reward: RewardFunction) -> None:
        self._run = run
        self._reward = reward
        self._entered = 0
        self._gains = defaultdict[str, Exposure](Exposure)
        self._open_hours: dict[str, datetime] = {}

    def catch_up(self) -> None:
        """Enter the decisions that have been played since the last call."""
        candidate, incumbent = (self._run.cards[name].steps for name in ("candidate", "incumbent"))
        for ours, theirs in zip(
            candidate[self._entered :], incumbent[self._entered :], strict=True
        ):
            self._enter(ours, theirs)
        self._entered = len(candidate)

    def take_closed_hours(self) -> list[str]:
        """Return the hours' clusters that have closed since the last call."""
        closed = [name for name, end in self._open_hours.items() if self._run.has_closed(end)]
        for name in closed:
            del self._open_hours[name]
        return closed

    def gain_in(self, cluster: str) -> Exposure:
        """Return the candidate's reward in a cluster, less the incumbent's."""
        return self._gains[cluster]

    def _enter(self, ours: StepResult, theirs: StepResult) -> None:
        pair = advantages([[self._reward_at(ours, 0)], [self._reward_at(theirs, 0)]])
        difference = pair[0][0] - pair[1][0] if pair else 0.0
        self._gains[self._cluster_of(ours)].add(Exposure(difference, at_risk=abs(difference)))
        first, second = ours.decision, theirs.decision
        if (first.prompt, first.trade) == (second.prompt, second.trade):
            return  # Their luck cancels out.
        for step, sign in ((ours, 1), (theirs, -1)):
            if step.cluster and step.decision.trade:
                self._gains[step.cluster].add(self._luck(step), sign)

    def _cluster_of(self, step: StepResult) -> str:
        if step.time is None:
            return step.account
        hour = step.time.replace(minute=0, second=0, microsecond=0)
        name = f"conduct/{hour:%Y-%m-%dT%H}"
        self._open_hours[name] = hour + timedelta(hours=1)
        return name

    def _luck(self, step: StepResult) -> Exposure:
        profits = (step.decision.profit or 0, step.if_yes, step.if_no, step.at_risk)
        even = self._reward_at(step, 0).total
        return Exposure(*(self._reward_at(step, profit).total - even for profit in profits))

    def _reward_at(self, step: StepResult, profit: float) -> Reward:
        return self._reward(
            replace(step.decision, settlement=Settlement(TradeState.SETTLED, profit))
        )
