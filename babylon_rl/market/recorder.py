"""Scripted agents' play, written as the game's recorder writes it."""

import json
import random
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any

from babylon_rl.errors import SettingsError
from babylon_rl.market.actions import Trade
from babylon_rl.market.agents import CAST, ScriptedAgent
from babylon_rl.market.prompts import Form, as_action, render_prompt, render_reply
from babylon_rl.market.simulation import Fill, Simulation, View
from babylon_rl.market.world import World, make_world

START = datetime(2025, 1, 1, tzinfo=UTC)
"""Fixed, so that one seed always gives the same files."""


@dataclass(frozen=True)
class Recording:
    """What to simulate. Each worker plays one world an hour, and all its agents face that world."""

    hours: int = 144
    agents: int = 12
    workers: int = 1
    seed: int = 0
    prompts: Form = "compact"
    skill: float | None = None
    """One skill for every agent, where 0 trades at random. By default their skills differ."""


def generate(out: Path, recording: Recording | None = None) -> int:
    """Write simulated logs under `out`, and return how many trajectories they hold.

    >>> generate(Path("logs"), Recording(hours=2, agents=6))  # doctest: +SKIP
    12
    """
    plan = recording or Recording()
    workers = range(1, plan.workers + 1)
    try:
        with ThreadPoolExecutor() as pool:
            return sum(pool.map(lambda worker: _write_batch(out, plan, worker), workers))
    except OSError as error:
        raise SettingsError(
            f"Cannot write logs to {out}: {error.strerror}. Choose a folder that can be written."
        ) from error


def _write_batch(out: Path, plan: Recording, worker: int) -> int:
    folder = (out / f"batch_{worker}" if plan.workers > 1 else out) / "trajectories"
    folder.mkdir(parents=True, exist_ok=True)
    for hour in range(plan.hours):
        scenario = f"sim-{plan.seed}-{worker}-{hour}"
        world = make_world(f"logs/{scenario}")
        for number in range(plan.agents):
            agent = CAST[number % len(CAST)]
            if plan.skill is not None:
                agent = replace(agent, skill=plan.skill)
            start = START + timedelta(hours=hour, minutes=1)
            record = _play(world, scenario, agent, number, start, plan.prompts)
            path = folder / f"{record['trajectory']['trajectoryId']}.json"
            path.write_text(json.dumps(record, indent=2), encoding="utf-8")
    return plan.hours * plan.agents


def _play(
    world: World, scenario: str, agent: ScriptedAgent, number: int, start: datetime, form: Form
) -> dict[str, Any]:
    trajectory_id = f"{scenario}-{number}"
    simulation, rng = Simulation(world), random.Random(trajectory_id)
    steps: list[dict[str, Any]] = []
    while not simulation.done:
        view = simulation.view()
        trade = agent.decide(view, rng)
        when = start + timedelta(minutes=len(steps))
        timing = {"stepNumber": len(steps), "timestamp": int(when.timestamp() * 1000)}
        steps.append(timing | _step(view, trade, simulation.step(trade), agent.archetype, form))
    trajectory = {
        "trajectoryId": trajectory_id,
        "agentId": f"scripted-{agent.archetype}-{number}",
        "archetype": agent.archetype,
        "startTime": f"{start:%Y-%m-%dT%H:%M:%S}.000Z",
        "endTime": f"{start + timedelta(minutes=len(steps)):%Y-%m-%dT%H:%M:%S}.000Z",
        "durationMs": 60_000 * len(steps),
        "windowId": f"{start:%Y-%m-%dT%H}:00",
        "windowHours": 1,
        "scenarioId": scenario,
        "stepsJson": json.dumps(steps),
        "rewardComponentsJson": "{}",
        "metricsJson": "{}",
        "metadataJson": json.dumps({"isTrainingData": True, "scripted": True}),
        "totalReward": round(sum(step["reward"] for step in steps), 6),
        "episodeLength": len(steps),
        "finalStatus": "completed",
        "finalBalance": round(simulation.balance, 2),
        "finalPnL": round(simulation.pnl, 2),
        "tradesExecuted": sum("result" in step["action"] for step in steps),
        "isTrainingData": True,
        "isEvaluation": False,
    }
    return {"trajectory": trajectory, "llmCalls": [step["llmCalls"][0] for step in steps]}


def _step(
    view: View, trade: Trade | None, fill: Fill, archetype: str, form: Form
) -> dict[str, Any]:
    system, user = render_prompt(view, form, archetype)
    action_type, parameters = as_action(trade)
    action = {"actionType": action_type, "parameters": parameters, "success": fill.error is None}
    if fill.error:
        action["error"] = fill.error
    if opened := fill.opened:
        action["result"] = {"marketId": opened.market, "side": opened.side, "shares": opened.shares}
    call = {
        "model": "scripted",
        "systemPrompt": system,
        "userPrompt": user,
        "response": render_reply(trade, form, f"The news says: {view.tick.news.headline}"),
        "temperature": 1.0,
        "maxTokens": 256,
        "purpose": "action",
    }
    return {
        "environmentState": {
            "agentBalance": round(view.balance, 2),
            "agentPnL": round(view.pnl, 2),
            "openPositions": len(view.positions),
        },
        "providerAccesses": [],
        "llmCalls": [call],
        "action": action,
        "reward": -0.1 if fill.error else 0.1,
    }
