"""Scripted agents' play, written as the game's recorder writes it."""

import json
import random
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from datetime import UTC, datetime, timedelta
from functools import partial
from itertools import count, islice
from pathlib import Path
from typing import Literal

from babylon_rl.errors import SettingsError
from babylon_rl.game.chat import PromptForm
from babylon_rl.sim.agents import CAST, ScriptedAgent
from babylon_rl.sim.records import Json, outcome_rows, step_record, trajectory_record
from babylon_rl.sim.simulation import Simulation
from babylon_rl.sim.world import WorldRules, make_world

START = datetime(2025, 1, 1, tzinfo=UTC)
"""Fixed, so that one seed always gives the same files."""
_GAME_RULES = WorldRules(ticks=12, market_life=3, bankroll=5000)

LogShape = Literal["episodes", "game"]


@dataclass(frozen=True)
class Recording:
    """What to simulate. Each worker has worlds of its own, and all its agents face them."""

    hours: int = 144
    agents: int = 12
    workers: int = 1
    seed: int = 0
    shape: LogShape = "episodes"
    """`episodes`: a world each hour, and a trajectory is all of it. `game`: as the live game, a
    trajectory is one tick, P&L covers the account's life, and markets resolve hours later."""
    prompts: PromptForm | None = None
    """By default compact for episodes, and full for the game's shape."""
    skill: float | None = None
    """One skill for every agent, where 0 trades at random. By default their skills differ."""
    outcomes: bool = True

    @property
    def cast(self) -> list[ScriptedAgent]:
        """The agents that play."""
        cast = [CAST[number % len(CAST)] for number in range(self.agents)]
        return cast if self.skill is None else [replace(agent, skill=self.skill) for agent in cast]


def generate(out: Path, recording: Recording | None = None) -> int:
    """Write simulated logs under `out`, and return how many trajectories they hold."""
    plan = recording or Recording()
    try:
        with ThreadPoolExecutor() as pool:
            list(pool.map(partial(_write, out, plan), range(1, plan.workers + 1)))
    except OSError as error:
        raise SettingsError(
            f"Cannot write logs to {out}: {error.strerror}. Choose a folder that can be written."
        ) from error
    return plan.workers * plan.hours * plan.agents


def _folder(out: Path, plan: Recording, worker: int) -> Path:
    """Choose the folder for one worker's logs.

    Outcomes apply to the logs in their folder, so other worlds' logs must not share it.
    """
    folder = out / f"batch_{worker}" if plan.workers > 1 else out
    prefix = f"{_name(plan, worker)}-"
    if any(not path.name.startswith(prefix) for path in folder.glob("trajectories/*.json")):
        return out / f"batch_{prefix[:-1]}"
    return folder


def _name(plan: Recording, worker: int) -> str:
    return f"sim-{plan.shape}-{plan.seed}-{worker}"


def _write(out: Path, plan: Recording, worker: int) -> None:
    folder = _folder(out, plan, worker)
    (folder / "trajectories").mkdir(parents=True, exist_ok=True)
    hours = (_episodes if plan.shape == "episodes" else _ticks)(plan, _name(plan, worker))
    outcomes = []
    for records, rows in islice(hours, plan.hours):
        outcomes += rows
        for record in records:
            path = folder / "trajectories" / f"{record['trajectory']['trajectoryId']}.json"
            path.write_text(json.dumps(record, indent=2), encoding="utf-8")
    if plan.outcomes:
        lines = "".join(json.dumps(row) + "\n" for row in outcomes)
        (folder / "market_outcomes.jsonl").write_text(lines, encoding="utf-8")


def _episodes(plan: Recording, name: str) -> Iterator[tuple[list[Json], list[Json]]]:
    for hour in count():
        scenario = f"{name}-{hour}"
        start = START + timedelta(hours=hour, minutes=1)
        world, records = make_world(f"logs/{scenario}"), []
        for number, agent in enumerate(plan.cast):
            simulation = Simulation(world)
            rng = random.Random(f"{scenario}-{number}")
            steps = []
            while not simulation.done:
                view = simulation.view()
                trade = agent.decide(view, rng)
                fill = simulation.step(trade)
                steps.append(
                    step_record(view, trade, fill, agent.archetype, plan.prompts or "compact")
                )
            ids = {"trajectoryId": f"{scenario}-{number}", "scenarioId": scenario}
            records.append(
                trajectory_record(ids, agent.archetype, number, start, steps, simulation)
            )
        yield records, outcome_rows(world, 0, len(world.ticks), start)


def _ticks(plan: Recording, name: str) -> Iterator[tuple[list[Json], list[Json]]]:
    """Yield each hour's trajectories and outcomes, in the game's shape.

    One tick an hour. Its change in P&L is its own fee, and what earlier positions did.
    """
    rng, length = random.Random(name), _GAME_RULES.ticks
    balances = [_GAME_RULES.bankroll] * plan.agents
    recorded_pnl = [0.0] * plan.agents
    for season in count():
        world = make_world(f"logs/{name}-{season}", _GAME_RULES)
        simulations = [Simulation(world, balance) for balance in balances]
        for tick in range(length):
            hour, records = season * length + tick, []
            start = START + timedelta(hours=hour, minutes=1)
            for number, (agent, simulation) in enumerate(zip(plan.cast, simulations, strict=True)):
                view = replace(simulation.view(), pnl=recorded_pnl[number])
                trade = agent.decide(view, rng)
                step = step_record(
                    view, trade, simulation.execute(trade), agent.archetype, plan.prompts or "full"
                )
                ids = {"trajectoryId": f"{name}-{hour}-{number}"}
                records.append(
                    trajectory_record(ids, agent.archetype, number, start, [step], simulation)
                )
                recorded_pnl[number] = simulation.pnl
                simulation.advance()
            yield records, outcome_rows(world, tick, tick + 1, start)
        balances = [simulation.balance for simulation in simulations]
