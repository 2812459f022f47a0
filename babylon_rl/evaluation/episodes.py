"""Episodes in a simulated world, and the evidence that they make."""

from functools import partial

from babylon_rl.envs.episodes import SimulatedEpisode, scenario_episodes, snapshot_episodes
from babylon_rl.evaluation.replay import PERPETUAL_MOVE
from babylon_rl.evaluation.runner import EvalSet, StepResult
from babylon_rl.game.chat import PromptForm, Reply
from babylon_rl.settings import BenchmarkSettings, GameRules


class WorldEpisode(SimulatedEpisode):
    """A simulated episode, as the runner plays it. It is one cluster, with one account."""

    def step(self, reply: Reply) -> StepResult:
        """Carry out a reply, and return the change in the account's value over the tick."""
        result = self.play(reply)
        trade, at_risk = result.decision.trade, 0.0
        if trade and trade.side.opens:
            at_risk = (trade.stake or 0) * (1 if trade.side.is_prediction else PERPETUAL_MOVE)
        return StepResult(
            decision=result.decision,
            account=self.spec.name,
            bankroll=self.bankroll,
            scenario=self.spec.scenario,
            archetype=self.spec.archetype,
            cluster=self.spec.name,
            pnl=result.pnl,
            at_risk=at_risk,
            optimal_listed=result.optimal_listed,
            optimal_taken=result.optimal_taken,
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
    return EvalSet("scenarios", cases, ("nothing", "random", "scripted", "oracle"))


def snapshot_evidence(
    settings: BenchmarkSettings, rules: GameRules, persona: str | None = None
) -> EvalSet:
    """Make an episode of each of the game's benchmark files."""
    cases = [partial(WorldEpisode, spec) for spec in snapshot_episodes(settings, rules, persona)]
    return EvalSet("snapshots", cases, ("nothing", "random"))
