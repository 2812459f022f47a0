"""Made-up records in the game's shapes."""

import json
from datetime import UTC, datetime, timedelta

START = datetime(2025, 3, 14, 9, 20, tzinfo=UTC)
WINDOW = "2025-03-14T09:00"


def millis(time):
    return round(time.timestamp() * 1000)


def call(agent=0, number=0, **changes):
    trade = {"marketType": "prediction", "marketId": "31", "side": "buy_no", "amount": 20}
    return {
        "model": "some-model",
        "systemPrompt": f"You are agent {agent}, and you trade for profit.",
        "userPrompt": f"Tick {number}. Will the bridge open in May? Café talk says no. 📉",
        "response": json.dumps({"thought": "It is late.", "action": "TRADE", "parameters": trade}),
        "temperature": 0.5,
        "maxTokens": 200,
        "purpose": "action",
    } | changes


def steps(agent=0, count=2):
    trade = json.loads(call()["response"])["parameters"]
    return [
        {
            "stepNumber": number,
            "timestamp": millis(START) + number,
            "environmentState": {"agentBalance": 1000, "agentPnL": 0, "openPositions": 0},
            "providerAccesses": [{"providerName": "markets", "data": {"n": 1}, "purpose": "look"}],
            "llmCalls": [call(agent, number)],
            "action": {"actionType": "TRADE", "parameters": dict(trade), "success": True},
            "reward": 0.1,
        }
        for number in range(count)
    ]


def row(agent=0, episode=None, start=START, **changes):
    """A row of the game's table."""
    episode = steps(agent) if episode is None else episode
    window = f"{start:%Y-%m-%dT%H}:00"
    return {
        "trajectoryId": f"t{agent}",
        "agentId": f"agent-{agent}",
        "archetype": "trader",
        "startTime": start.isoformat().replace("+00:00", "Z"),
        "endTime": (start + timedelta(seconds=4)).isoformat().replace("+00:00", "Z"),
        "durationMs": 4000,
        "windowId": window,
        "scenarioId": window,
        "stepsJson": json.dumps(episode),
        "rewardComponentsJson": "{}",
        "metricsJson": "{}",
        "metadataJson": "{}",
        "totalReward": 0.2,
        "episodeLength": len(episode),
        "finalStatus": "completed",
        "finalPnL": 7.5,
        "isTrainingData": True,
    } | changes


def recorded(trajectory):
    """A row as the recorder's file holds it."""
    calls = [one for step in json.loads(trajectory["stepsJson"]) for one in step["llmCalls"]]
    return {"trajectory": trajectory, "llmCalls": calls}


def native(agent=0, **changes):
    return {
        "trajectoryId": f"t{agent}",
        "agentId": f"agent-{agent}",
        "startTime": millis(START),
        "endTime": millis(START) + 4000,
        "steps": steps(agent),
        "totalReward": 0.2,
        "metrics": {"finalPnL": 7.5, "finalStatus": "completed"},
        "metadata": {},
    } | changes


def hugging_face(agent=0):
    def snake(name):
        return "".join(f"_{c.lower()}" if c.isupper() else c for c in name)

    return {
        "trajectory_id": f"t{agent}",
        "agent_id": f"agent-{agent}",
        "start_time": START.isoformat(),
        "steps": [
            {
                "step_number": step["stepNumber"],
                "environment_state": {"agent_balance": 1000, "agent_pnl": 0},
                "llm_calls": [{snake(k): v for k, v in step["llmCalls"][0].items()}],
                "action": {"type": "TRADE", "parameters": step["action"]["parameters"]},
                "reward": 0.1,
            }
            for step in steps(agent)
        ],
        "total_reward": 0.2,
        "final_pnl": 7.5,
    }


def art(agent=0, reward=0.6, scenario="s1", calls=None):
    calls = calls or [call(agent, 0), call(agent, 1)]
    messages = [{"role": "system", "content": calls[0]["systemPrompt"]}]
    for one in calls:
        messages.append({"role": "user", "content": one["userPrompt"]})
        messages.append({"role": "assistant", "content": one["response"]})
    metadata = {"trajectoryId": f"t{agent}", "agentId": f"agent-{agent}", "scenarioId": scenario}
    return {"messages": messages, "reward": reward, "metadata": metadata, "metrics": {}}


def lines(*records):
    return "".join(json.dumps(record) + "\n" for record in records)


def put(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    if not isinstance(content, str | bytes):
        content = json.dumps(content, indent=2)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path
