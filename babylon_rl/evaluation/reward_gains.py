"""The gain in an archetype's reward, by cluster. An archetype's adapter is tested on this."""

from bisect import bisect
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from datetime import datetime, timedelta

from babylon_rl.evaluation.betting import Exposure
from babylon_rl.evaluation.clusters import Cluster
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

    def __init__(self, run: EvalRun, reward: RewardFunction, rival: str) -> None:
        self._run = run
        self._cards = run.cards["candidate"], run.cards[rival]
        self._reward = reward
        self._entered = 0
        self._gains = defaultdict[str, Exposure](Exposure)
        self._open_hours: dict[str, datetime] = {}

    def take_closed_hours(self) -> list[str]:
        """Enter the decisions played since the last call, and return the hours that have closed."""
        candidate, rival = (card.first_steps(self._entered) for card in self._cards)
        for ours, theirs in zip(candidate, rival, strict=True):
            self._enter(ours, theirs)
        self._entered += len(candidate)
        reached = self._run.reached
        closed = [name for name, end in self._open_hours.items() if not reached or end <= reached]
        for name in closed:
            del self._open_hours[name]
        return closed

    def gain_in(self, cluster: Cluster) -> Exposure:
        """Return the candidate's reward in a cluster, less the rival's."""
        return Exposure.together(map(self._gain_in, cluster))

    def _gain_in(self, market: str) -> Exposure:
        gain, (candidate, rival) = replace(self._gains[market]), self._cards
        for card in self._cards:
            card.settle(market)
        for card, other, sign in ((candidate, rival, 1), (rival, candidate, -1)):
            for place in card.places.get(market, ()):
                step, start = card.steps[place], other.starts[bisect(card.starts, place) - 1]
                ours, theirs = step.decision, other.steps[start].decision
                is_alike = (ours.prompt, ours.trade, ours.profit) == (
                    theirs.prompt,
                    theirs.trade,
                    theirs.profit,
                )
                if step.cluster == market and ours.trade and not is_alike:  # Or luck cancels out.
                    gain.add(self._luck(step), sign)
        return gain

    def _enter(self, ours: StepResult, theirs: StepResult) -> None:
        pair = advantages([[self._reward_at(ours, 0)], [self._reward_at(theirs, 0)]])
        difference = pair[0][0] - pair[1][0] if pair else 0.0
        self._gains[self._cluster_of(ours)].add(Exposure(difference, at_risk=abs(difference)))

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
