"""Episodes in a simulated world, and the evidence that they make."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial

from babylon_rl.envs.episodes import SimulatedEpisode, scenario_episodes, snapshot_episodes
from babylon_rl.evaluation.runner import Case, StepResult
from babylon_rl.game.chat import PromptForm, Reply
from babylon_rl.settings import BenchmarkSettings, GameRules


@dataclass(frozen=True)
class EvalSet:
    kind: str
    cases: Sequence[Case]
    yardsticks: Sequence[str]
    form: PromptForm = "full"
    available: int = 0
    """For replay, the markets on which the recorded replies could be settled."""
    skipped: Counter[str] = field(default_factory=Counter)
    """For replay, the recorded decisions that were looked at and cannot be used, by cause."""


class WorldEpisode(SimulatedEpisode):
    """A simulated episode, as the runner plays it."""

    def yardstick(self, name: str) -> Reply:
        return self.baseline(name)

    def step(self, reply: Reply) -> StepResult:
        result = self.play(reply)
        return StepResult(
            self.spec.name,
            self.spec.scenario,
            self.spec.archetype,
            result.decision,
            pnl=result.pnl,
            best_listed=result.optimal_listed,
            best_taken=result.optimal_taken,
        )


def scenario_evidence(
    settings: BenchmarkSettings,
    rules: GameRules,
    seed: str,
    form: PromptForm,
    persona: str | None = None,
) -> EvalSet:
    """Make episodes of the simulator's scenarios."""
    specs = scenario_episodes(settings, rules, seed, form, persona)
    cases = [partial(WorldEpisode, spec) for spec in specs]
    return EvalSet("scenarios", cases, ("nothing", "random", "scripted", "oracle"), form)


def snapshot_evidence(
    settings: BenchmarkSettings, rules: GameRules, persona: str | None = None
) -> EvalSet:
    """Make an episode of each of the game's benchmark files."""
    cases = [partial(WorldEpisode, spec) for spec in snapshot_episodes(settings, rules, persona)]
    return EvalSet("snapshots", cases, ("nothing", "random"))
