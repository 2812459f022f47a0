"""Several players' steps through the same evidence, side by side."""

import time
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime

from babylon_rl.evaluation.accounts import Accounts
from babylon_rl.evaluation.betting import Exposure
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
    """One player's steps so far, with their running totals."""

    player: Player
    steps: list[StepResult] = field(default_factory=list)
    accounts: Accounts = field(default_factory=Accounts)
    conduct: Conduct = field(default_factory=Conduct)
    rounds: int = 0
    seconds: float = 0.0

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
            if index not in left_out:
                self.steps.append(step)
                self.accounts.add(step)
                count_step(self.conduct, step)


class EvalRun:
    """Plays the evidence in rounds. The contestants play each, and others catch up on request."""

    def __init__(
        self,
        evidence: EvalSet,
        contestants: Mapping[str, Player],
        others: Mapping[str, Player] | None = None,
    ) -> None:
        self.evidence = evidence
        self.contestants = list(contestants)
        baselines = {name: baseline(name) for name in evidence.baselines}
        players = {**contestants, **(others or {}), **baselines}
        self.cards = {name: Scorecard(player) for name, player in players.items()}
        self.played = 0
        self.left_out = Counter[str]()
        self._rounds: list[tuple[slice, set[int]]] = []
        self._open_clusters: dict[str, datetime | None] = {}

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
            for index, step in enumerate(steps):
                if step.cluster and index not in causes:
                    self._open_clusters[step.cluster] = step.closes_at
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

    def has_closed(self, closes_at: datetime | None) -> bool:
        """Tell whether every decision that could fall in a cluster has been played."""
        evidence = self.evidence
        if not evidence.is_replay:
            return True
        reached = evidence.complete_until if self.is_over else evidence.times[self.played]
        if reached is None:
            return True
        if evidence.complete_until:
            reached = min(reached, evidence.complete_until)
        return closes_at is not None and closes_at <= reached

    def take_closed_clusters(self) -> list[str]:
        """Return the clusters that closed since the last call, in an order blind to results."""
        waiting = self._open_clusters
        closed = [cluster for cluster, closes_at in waiting.items() if self.has_closed(closes_at)]
        by_time = defaultdict[datetime | None, list[str]](list)
        for cluster in closed:
            by_time[waiting.pop(cluster)].append(cluster)
        times = sorted(when for when in by_time if when)
        timed = [cluster for when in times for cluster in sorted(by_time[when])]
        return timed + by_time[None]

    def gain_in(self, cluster: str, name: str, rival: str) -> Exposure:
        """Return one player's growth in a cluster, less another's."""
        gain = self.cards[name].accounts.growth_in(cluster)
        gain.add(self.cards[rival].accounts.growth_in(cluster), sign=-1)
        return gain
