"""The simulator's steps, episodes and outcomes in the game's formats."""

import json
from datetime import datetime, timedelta
from typing import Any

from babylon_rl.game.actions import Trade
from babylon_rl.game.chat import PromptForm
from babylon_rl.game.replies import as_action
from babylon_rl.sim.prompts import render_prompt, render_reply
from babylon_rl.sim.simulation import Fill, Observation, Simulation
from babylon_rl.sim.world import World

Json = dict[str, Any]


def step_record(
    view: Observation, trade: Trade | None, fill: Fill, archetype: str, form: PromptForm
) -> Json:
    """Write one step as the game's recorder would."""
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
        "response": render_reply(trade, form, view.tick.news.headline),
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


def trajectory_record(
    ids: Json, archetype: str, agent: int, start: datetime, steps: list[Json], account: Simulation
) -> Json:
    """Write a trajectory as the game's recorder would. Each step takes a minute."""
    millis = int(start.timestamp() * 1000)
    steps = [
        {"stepNumber": n, "timestamp": millis + 60_000 * n} | step for n, step in enumerate(steps)
    ]
    trajectory = {
        "agentId": f"scripted-{archetype}-{agent}",
        "archetype": archetype,
        "startTime": f"{start:%Y-%m-%dT%H:%M:%S}.000Z",
        "endTime": f"{start + timedelta(minutes=len(steps)):%Y-%m-%dT%H:%M:%S}.000Z",
        "durationMs": 60_000 * len(steps),
        "windowId": _window_id(start),
        "windowHours": 1,
        "scenarioId": _window_id(start),
        "stepsJson": json.dumps(steps),
        "rewardComponentsJson": "{}",
        "metricsJson": "{}",
        "metadataJson": json.dumps({"isTrainingData": True, "scripted": True}),
        "totalReward": round(sum(step["reward"] for step in steps), 6),
        "episodeLength": len(steps),
        "finalStatus": "completed",
        "finalBalance": round(account.balance, 2),
        "finalPnL": round(account.pnl, 2),
        "tradesExecuted": sum("result" in step["action"] for step in steps),
        "isTrainingData": True,
        "isEvaluation": False,
    }
    return {"trajectory": trajectory | ids, "llmCalls": [step["llmCalls"][0] for step in steps]}


def outcome_rows(world: World, first: int, end: int, when: datetime) -> list[Json]:
    """Return the rows of `market_outcomes` for a window that spans these ticks."""
    still_open = world.ticks[end].quotes if end < len(world.ticks) else {}
    opening = {
        key: quote for tick in world.ticks[first:end][::-1] for key, quote in tick.quotes.items()
    }
    rows = []
    for market, quote in opening.items():
        price = still_open[market].price if market in still_open else world.final_prices[market]
        row: Json = {
            "stockTicker": market,
            "startPrice": round(quote.price, 2),
            "endPrice": round(price, 2),
        }
        if quote.is_prediction:
            outcome = "UNRESOLVED" if market in still_open else "YES" if price else "NO"
            row = {"predictionMarketId": market, "question": quote.title, "outcome": outcome}
        rows.append({"windowId": _window_id(when)} | row)
    return rows


def _window_id(time: datetime) -> str:
    return f"{time:%Y-%m-%dT%H}:00"
