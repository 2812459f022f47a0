"""Whole episodes for benchmarks, in a simulated scenario or in one of the game's snapshots."""

import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from babylon_rl.envs.simulator import SimulatorEnv
from babylon_rl.envs.snapshots import SnapshotEpisode, load_snapshots
from babylon_rl.errors import SettingsError
from babylon_rl.game.actions import Side
from babylon_rl.game.chat import Prompt, PromptForm, Reply
from babylon_rl.game.decision import Decision
from babylon_rl.game.replies import write_reply
from babylon_rl.settings import BenchmarkSettings, GameRules, archetype_name
from babylon_rl.sim.episodes import CAST, SCENARIOS, Episode, episode_world

_LATE_TICKS = 2


@dataclass(frozen=True)
class OptimalAction:
    """An action that the optimality metric asks for. With no side, any trade that opens will do."""

    tick: int
    market: str
    side: Side | None
    within: int = _LATE_TICKS
    """How many ticks early or late it may be taken."""


@dataclass(frozen=True)
class EpisodeSpec:
    """Everything that fixes an episode, so that each player can play the same one."""

    name: str
    scenario: str
    archetype: str
    """The archetype that its results are filed under."""
    persona: str
    """The archetype that its prompts address."""
    begin: Callable[[], Episode]
    form: PromptForm
    optimal_actions: Sequence[OptimalAction] | None = None
    """By default, what the oracle does at each tick."""


@dataclass(frozen=True)
class TickResult:
    """What came of one reply in an episode."""

    decision: Decision
    pnl: float
    """The change in the account's value over the tick."""
    optimal_listed: int
    optimal_taken: int


class SimulatedEpisode:
    """One player's way through an episode, a tick at a time."""

    def __init__(self, spec: EpisodeSpec) -> None:
        self.spec = spec
        self.episode = spec.begin()
        self._rng = random.Random(spec.name)
        self._scripted_agent = self._rng.choice(CAST)
        self.bankroll = self.episode.bankroll
        self._taken: set[OptimalAction] = set()

    @property
    def done(self) -> bool:
        """Whether the last tick has been played."""
        return self.episode.done

    def prompt(self) -> Prompt:
        """Return the prompt of the current tick."""
        return self.episode.shown(self.spec.form, self.spec.persona)[1]

    def baseline(self, name: str) -> Reply:
        """Return the reply of a baseline: `nothing`, `random`, `scripted` or `oracle`."""
        episode = self.episode
        match name:
            case "nothing":
                trade = None
            case "random":
                trade = episode.guess(self._rng)
            case "scripted":
                trade = self._scripted_agent.decide(episode, self._rng)
            case "oracle":
                trade = episode.oracle()
            case _:
                raise KeyError(name)
        return Reply(
            write_reply(trade, episode.scene.headlines[0] if self.spec.form == "full" else None)
        )

    def play(self, reply: Reply) -> TickResult:
        """Carry out a reply, and move on to the next tick."""
        episode = self.episode
        decision = SimulatorEnv(episode, self.spec.form, self.spec.persona).pay(reply)
        tick, pnl_before, trade = episode.number, episode.pnl, decision.trade
        optimal = self._optimal_actions()
        episode.step(trade)
        opened = trade if trade and trade.side.opens else None
        matched = {
            action
            for action in optimal
            if opened
            and opened.market == action.market
            and action.side in (None, opened.side)
            and abs(tick - action.tick) <= action.within
        }
        newly_taken = matched - self._taken
        self._taken |= matched
        return TickResult(
            decision,
            pnl=episode.pnl - pnl_before,
            optimal_listed=sum(action.tick == tick for action in optimal),
            optimal_taken=len(newly_taken),
        )

    def _optimal_actions(self) -> Sequence[OptimalAction]:
        if self.spec.optimal_actions is not None:
            return self.spec.optimal_actions
        trade = self.episode.oracle()
        if trade is None:
            return []
        return [OptimalAction(self.episode.number, trade.market, trade.side, within=0)]


def scenario_episodes(
    settings: BenchmarkSettings,
    rules: GameRules,
    seed: str,
    form: PromptForm,
    persona: str | None = None,
) -> list[EpisodeSpec]:
    """Draw `benchmark.runs` episodes of each chosen scenario, taking the scenarios in turn.

    Their seeds begin with `benchmark/`, as no seed of training's does.
    """
    known = list(dict.fromkeys(scenario.archetype for scenario in SCENARIOS))
    wanted = {archetype_name(name) for name in (settings.archetypes or "").split(",")} - {""}
    if unknown := wanted.difference(known):
        raise SettingsError(
            f"No scenario is for {', '.join(sorted(unknown))}. Choose from {', '.join(known)}."
        )
    chosen = [scenario for scenario in SCENARIOS if scenario.archetype in (wanted or known)]
    specs = []
    for number, scenario in enumerate(chosen * settings.runs):
        name = f"benchmark/{seed}/{number}"
        spec = EpisodeSpec(
            name=name,
            scenario=scenario.name,
            archetype=scenario.archetype,
            persona=persona or scenario.archetype,
            begin=partial(
                Episode.of, episode_world(name, rules, settings.ticks, **scenario.changes)
            ),
            form=form,
        )
        specs.append(spec)
    return specs


def snapshot_episodes(
    settings: BenchmarkSettings, rules: GameRules, persona: str | None = None
) -> list[EpisodeSpec]:
    """Make an episode of each of the game's benchmark files."""
    return [
        EpisodeSpec(
            name=str(snapshot.path),
            scenario=snapshot.path.stem,
            archetype=persona or "trader",
            persona=persona or "trader",
            begin=partial(SnapshotEpisode, snapshot, rules),
            form="full",
            optimal_actions=[OptimalAction(*action) for action in snapshot.optimal_actions],
        )
        for snapshot in load_snapshots(settings)
    ]
