"""Several players' moves through the same evidence, side by side."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from babylon_rl.evaluation.causes import replay_warnings
from babylon_rl.evaluation.episodes import EvalSet
from babylon_rl.evaluation.metrics import finite, per_cluster, summarise
from babylon_rl.evaluation.runner import Player, StepResult, play, yardstick
from babylon_rl.evaluation.statistics import Estimate
from babylon_rl.progress import track

_DISAGREEMENTS = 6
_CHUNK = 64
_SHOWN_CHARACTERS = 6000


class EvalRun:
    def __init__(self, evidence: EvalSet, contestants: Mapping[str, Player]) -> None:
        self.evidence = evidence
        self.contestants = list(contestants)
        self.played = 0
        self.players = {**contestants, **{name: yardstick(name) for name in evidence.yardsticks}}
        self.moves: dict[str, list[StepResult]] = {name: [] for name in self.players}
        self.left_out = Counter[str]()

    def play_until(self, cases: int) -> None:
        """A decision that some contestant's trade makes unfair is left out for every player."""
        fresh = self.evidence.cases[self.played : cases]
        chunks = [fresh[start : start + _CHUNK] for start in range(0, len(fresh), _CHUNK)]
        new: dict[str, list[StepResult]] = {name: [] for name in self.players}
        turns = [(name, chunk) for name in self.players for chunk in chunks]
        for name, chunk in track(f"Benchmarking {self.evidence.kind}", turns):
            new[name] += play(self.players[name], chunk)
        for row in zip(*new.values(), strict=True):
            moves = dict(zip(new, row, strict=True))
            if cause := next(filter(None, (moves[it].left_out for it in self.contestants)), None):
                self.left_out[cause] += 1
                continue
            for name, move in moves.items():
                self.moves[name].append(move)
        self.played = cases

    @property
    def unit(self) -> str:
        return "market" if self.evidence.kind == "replay" else "episode"

    def clusters(self) -> dict[str, StepResult]:
        """Each with one of its moves. In replay they are the markets that were traded."""
        found = (move for moves in self.moves.values() for move in moves)
        return {
            move.cluster: move for move in found if move.decision.trade or self.unit == "episode"
        }

    def differences(self, one: str, other: str, clusters: Sequence[str]) -> list[float]:
        pairs = zip(*(per_cluster(self.moves[who], clusters) for who in (one, other)), strict=True)
        return [ours - theirs for ours, theirs in pairs]

    def result(self, one: str, other: str) -> dict[str, Any]:
        """What is stored and shown, with `one` measured against `other`."""
        clusters = list(self.clusters())
        gain = Estimate.of(differences := self.differences(one, other, clusters))
        return {
            "evidence": self.evidence.kind,
            "unit": self.unit,
            "left_out": self.left_out.total(),
            "left_out_by_cause": dict(self.left_out),
            "skipped": dict(self.evidence.skipped),
            "warnings": replay_warnings(
                self.evidence.skipped, self.left_out, len(self.evidence.cases)
            ),
            "summary": {name: summarise(moves, clusters) for name, moves in self.moves.items()},
            "gain": {"mean": gain.mean, "margin": finite(gain.margin())},
            "differences": differences,
            "by_scenario": self._broken_down("scenario"),
            "by_archetype": self._broken_down("archetype"),
            "disagreements": self._disagreements(one, other),
        }

    def _broken_down(self, by: str) -> dict[str, dict[str, dict[str, Any]]]:
        tables, counted = {}, self.clusters()
        for label in dict.fromkeys(getattr(move, by) for move in self.moves[self.contestants[0]]):
            own = {
                name: [move for move in moves if getattr(move, by) == label]
                for name, moves in self.moves.items()
            }
            clusters = sorted(
                {move.cluster for moves in own.values() for move in moves} & counted.keys()
            )
            tables[label] = {name: summarise(moves, clusters) for name, moves in own.items()}
        return tables

    def _disagreements(self, one: str, other: str) -> list[dict[str, Any]]:
        pairs = [
            pair
            for pair in zip(self.moves[one], self.moves[other], strict=True)
            if pair[0].decision.trade != pair[1].decision.trade
        ]
        pairs.sort(key=lambda pair: -abs(_profit(pair[0]) - _profit(pair[1])))
        return [
            {
                "scenario": pair[0].scenario,
                "prompt": pair[0].decision.prompt.user[-_SHOWN_CHARACTERS:],
                "replies": [move.decision.reply.text[:_SHOWN_CHARACTERS] for move in pair],
                "gains": list(map(_profit, pair)),
            }
            for pair in pairs[:_DISAGREEMENTS]
        ]


def _profit(move: StepResult) -> float:
    return move.decision.profit or 0.0
