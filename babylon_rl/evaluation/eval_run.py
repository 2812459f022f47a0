"""Several players' steps through the same evidence, side by side."""

import time
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime

from babylon_rl.envs.joint import settle_together
from babylon_rl.evaluation.accounts import Accounts
from babylon_rl.evaluation.betting import Exposure
from babylon_rl.evaluation.clusters import Cluster, Clusters
from babylon_rl.evaluation.conduct import count_step
from babylon_rl.evaluation.runner import Episode, EvalSet, Player, StepResult, baseline, play
from babylon_rl.game.chat import Reply
from babylon_rl.progress import report
from babylon_rl.store.eval_results import Conduct

_FIRST_ROUND = 8
"""So few cases are enough to find that a model cannot write a reply."""
_ROUND_SIZES = (32, 256)
_ROUND_GROWTH = 0.15


@dataclass
class Scorecard:
    """One player's steps so far. A step is paid alone until its market is settled as a whole."""

    player: Player
    accounts: Accounts
    steps: list[StepResult] = field(default_factory=list)
    starts: list[int] = field(default_factory=list)
    """Where each decision's steps begin. It has one for each order."""
    conduct: Conduct = field(default_factory=Conduct)
    rounds: int = 0
    seconds: float = 0.0
    places: dict[str, list[int]] = field(default_factory=lambda: defaultdict(list))
    """By market, the steps that traded there or took the place of a trade there."""
    _settled: Counter[str] = field(default_factory=Counter)

    def ask(self, episodes: Sequence[Episode]) -> Sequence[Reply | None]:
        """Get the player's replies, and add up the time that they take."""
        started = time.perf_counter()
        replies = self.player(episodes)
        self.seconds += time.perf_counter() - started
        return replies

    def add_round(self, steps: Sequence[StepResult], left_out: set[int]) -> None:
        """Enter the steps of one round, but for those at the given places."""
        self.rounds += 1
        for index, step in enumerate(steps):
            if index in left_out:
                continue
            self.starts.append(len(self.steps))
            for leg in (step, *step.more):
                for market in filter(None, dict.fromkeys((leg.cluster, leg.replaces))):
                    self.places[market].append(len(self.steps))
                if not leg.cluster:
                    self.accounts.add(leg)
                self.steps.append(leg)
                count_step(self.conduct, leg)

    def first_steps(self, since: int = 0) -> list[StepResult]:
        """Return each decision's first step. These pair up with those of any other player."""
        return [self.steps[start] for start in self.starts[since:]]

    def steps_of(self, decisions: int) -> list[StepResult]:
        """Return all the steps of its first so many decisions."""
        return self.steps[: self.starts[decisions] if decisions < len(self.starts) else None]

    def settle(self, market: str) -> Accounts:
        """Settle a market's trades together, enter them in the accounts, and return those."""
        places = self.places.get(market, [])[self._settled[market] :]
        self._settled[market] += len(places)
        plays = {place: play for place in places if (play := self.steps[place].play)}
        decisions = dict(zip(plays, settle_together(list(plays.values())), strict=True))
        for place in places:
            step = self.steps[place]
            if step.cluster != market:
                continue
            if decision := decisions.get(place):
                step = replace(step, decision=decision, pnl=decision.profit or 0.0)
            self.steps[place] = step
            self.accounts.add(step)
        return self.accounts

    def trades_in(self, market: str) -> list[StepResult]:
        """Return the steps that a market pays, once they are settled together."""
        self.settle(market)
        steps = (self.steps[place] for place in self.places.get(market, ()))
        return [step for step in steps if step.cluster == market]


class EvalRun:
    """Plays the evidence in rounds. The contestants play each, and others catch up on request."""

    def __init__(
        self,
        evidence: EvalSet,
        contestants: Mapping[str, Player],
        others: Mapping[str, Player] | None = None,
        risk_aversion: float = 1.0,
    ) -> None:
        self.evidence = evidence
        self.contestants = list(contestants)
        baselines = {name: baseline(name) for name in evidence.baselines}
        players = {**contestants, **(others or {}), **baselines}
        self.cards = {
            name: Scorecard(player, Accounts(risk_aversion)) for name, player in players.items()
        }
        self.played = 0
        self.left_out = Counter[str]()
        self._rounds: list[tuple[slice, set[int]]] = []
        self._markets = Clusters()
        self._episodes: dict[str, None] = {}

    @property
    def is_over(self) -> bool:
        """Whether every case has been played."""
        return self.played == len(self.evidence.cases)

    def play_round(self) -> None:
        """Have the contestants play the next cases. A prompt too long for one counts for none."""
        total = len(self.evidence.cases)
        label = f"Benchmarking {self.evidence.kind}"
        report(label, self.played, total)
        smallest, largest = _ROUND_SIZES
        size = min(max(smallest, int(_ROUND_GROWTH * self.played)), largest)
        span = slice(self.played, min(self.played + (size if self.played else _FIRST_ROUND), total))
        cards = [self.cards[name] for name in self.contestants]
        steps_of_each = [play(card.ask, self.evidence.cases[span]) for card in cards]
        causes = {
            index: step.left_out
            for steps in steps_of_each
            for index, step in enumerate(steps)
            if step.left_out
        }
        for card, steps in zip(cards, steps_of_each, strict=True):
            card.add_round(steps, set(causes))
        for index, steps_at_once in enumerate(zip(*steps_of_each, strict=True)):
            legs = (leg for step in steps_at_once for leg in (step, *step.more))
            for step in legs if index not in causes else ():
                if step.market:
                    self._markets.add(step.market)
                elif step.cluster:
                    self._episodes[step.cluster] = None
        self.left_out.update(causes.values())
        self._rounds.append((span, set(causes)))
        self.played = span.stop
        report(label, self.played, total)

    def catch_up(self, name: str, rounds: int | None = None) -> Scorecard:
        """Have another player play the rounds so far, or only the first few of them."""
        card = self.cards[name]
        for span, left_out in self._rounds[card.rounds : rounds]:
            card.add_round(play(card.ask, self.evidence.cases[span]), left_out)
        return card

    @property
    def reached(self) -> datetime | None:
        """The time before which every recorded decision has been played, or None if all have."""
        evidence = self.evidence
        next_times = evidence.times[self.played : self.played + 1]
        return min(filter(None, (*next_times, evidence.complete_until)), default=None)

    def take_closed_clusters(self) -> list[Cluster]:
        """Return the clusters whose turn has come since the last call."""
        closed = [(name,) for name in self._episodes] + self._markets.take(self.reached)
        self._episodes.clear()
        return closed

    def gain_in(self, cluster: Cluster, name: str, rival: str | None = None) -> Exposure:
        """Return one player's growth in a cluster, less another's if one is named."""
        gains = [self.cards[name].settle(market).growth_in(market) for market in cluster]
        if rival:
            for market, gain in zip(cluster, gains, strict=True):
                gain.add(self.cards[rival].settle(market).growth_in(market), sign=-1)
        return Exposure.together(gains)

    def pnl_in(self, cluster: Cluster, name: str) -> float:
        """Return one player's P&L in a cluster."""
        return sum(step.pnl for market in cluster for step in self.cards[name].trades_in(market))
