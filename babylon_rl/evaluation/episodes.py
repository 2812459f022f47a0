"""Episodes in a simulated world, and the evidence that they make."""

import random
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial

from babylon_rl.envs.simulator import SimulatorEnv
from babylon_rl.envs.snapshots import load_snapshots
from babylon_rl.errors import SettingsError
from babylon_rl.evaluation.runner import Case, StepResult
from babylon_rl.game.actions import Side, Trade
from babylon_rl.game.chat import Prompt, Reply
from babylon_rl.settings import BenchmarkSettings, GameRules, archetype_name
from babylon_rl.sim.agents import CAST, both_sides, oracle
from babylon_rl.sim.prompts import Form, render_prompt, render_reply
from babylon_rl.sim.scenarios import SCENARIOS
from babylon_rl.sim.simulation import Simulation
from babylon_rl.sim.world import World

_LATE_TICKS = 2


@dataclass(frozen=True)
class EvalSet:
    kind: str
    cases: Sequence[Case]
    yardsticks: Sequence[str]
    form: Form = "full"
    available: int = 0
    """For replay, the markets on which the recorded replies could be settled."""
    skipped: Counter[str] = field(default_factory=Counter)
    """For replay, the recorded decisions that were looked at and cannot be used, by cause."""


@dataclass(frozen=True)
class Best:
    """An action that optimality asks for. With no side, any trade that opens will do."""

    tick: int
    market: str
    side: Side | None
    within: int = _LATE_TICKS


@dataclass
class WorldEpisode:
    name: str
    scenario: str
    archetype: str
    persona: str
    world: World
    form: Form
    best: Sequence[Best] | None = None
    """By default, what the oracle does at each tick."""
    _taken: set[Best] = field(default_factory=set)

    def __post_init__(self) -> None:
        self.simulation, self.rng = Simulation(self.world), random.Random(self.name)
        self.agent = self.rng.choice(CAST)

    @property
    def done(self) -> bool:
        return self.simulation.done

    def prompt(self) -> Prompt:
        return Prompt(*render_prompt(self.simulation.view(), self.form, self.persona))

    def yardstick(self, name: str) -> Reply:
        view = self.simulation.view()
        deciders: dict[str, Callable[[], Trade | None]] = {
            "nothing": lambda: None,
            "random": lambda: self.rng.choice(both_sides(view)),
            "scripted": lambda: self.agent.decide(view, self.rng),
            "oracle": lambda: oracle(view),
        }
        return Reply(render_reply(deciders[name](), self.form, view.tick.news.headline))

    def step(self, reply: Reply) -> StepResult:
        simulation = self.simulation
        decision = SimulatorEnv(simulation, self.form, self.persona).pay(reply)
        tick = simulation.number
        before = simulation.pnl
        best = self._best()
        fill = simulation.step(decision.trade)
        taken = {
            one
            for one in best
            if fill.opened
            and fill.opened.market == one.market
            and one.side in (None, fill.opened.side)
            and abs(tick - one.tick) <= one.within
        } - self._taken
        self._taken |= taken
        return StepResult(
            self.name,
            self.scenario,
            self.archetype,
            decision,
            pnl=simulation.pnl - before,
            best_listed=sum(one.tick == tick for one in best),
            best_taken=len(taken),
        )

    def _best(self) -> Sequence[Best]:
        if self.best is not None:
            return self.best
        trade = oracle(self.simulation.view())
        return [Best(self.simulation.number, trade.market, trade.side, 0)] if trade else []


def scenario_evidence(
    settings: BenchmarkSettings, rules: GameRules, seed: str, form: Form, persona: str | None = None
) -> EvalSet:
    """The scenarios in turn. No seed of training's begins with `benchmark/`."""
    known = list(dict.fromkeys(one.archetype for one in SCENARIOS))
    wanted = {archetype_name(name) for name in (settings.archetypes or "").split(",")} - {""}
    if unknown := wanted.difference(known):
        raise SettingsError(
            f"No scenario is for {', '.join(sorted(unknown))}. Choose from {', '.join(known)}."
        )
    chosen = [one for one in SCENARIOS if one.archetype in (wanted or known)]
    cases = []
    for number in range(settings.runs * len(chosen)):
        one = chosen[number % len(chosen)]
        name = f"benchmark/{seed}/{number}"
        world = one.world(name, settings.ticks, rules)
        cases.append(
            partial(
                WorldEpisode, name, one.name, one.archetype, persona or one.archetype, world, form
            )
        )
    return EvalSet("scenarios", cases, ("nothing", "random", "scripted", "oracle"), form)


def snapshot_evidence(
    settings: BenchmarkSettings, rules: GameRules, persona: str | None = None
) -> EvalSet:
    """Make an episode of each of the game's benchmark files."""
    persona, cases = persona or "trader", []
    for snapshot in load_snapshots(settings, rules):
        names = (str(snapshot.path), snapshot.path.stem, persona, persona)
        best = [Best(*action) for action in snapshot.optimal_actions]
        cases.append(partial(WorldEpisode, *names, snapshot.world, "full", best))
    return EvalSet("snapshots", cases, ("nothing", "random"))
