"""Does online training improve a partly trained model?

The real model first learns the reply format from a few hours of random traders' logs, too few to
show it how to trade. It then trains online. Both versions play the same unseen scenarios.
"""

import argparse
import asyncio
import json
import tempfile
from pathlib import Path

from babylon_rl import ingest, load_settings, open_store
from babylon_rl.evaluation.comparison import ab_test
from babylon_rl.jobs.candidate import train_candidate
from babylon_rl.market.recorder import Recording, generate
from babylon_rl.rewards.scoring import score
from babylon_rl.training.readiness import Plan, Start, Strategy, plan_training, save_batch


async def main(home: Path, hours: int, steps: int, seed: int) -> dict:
    common = {"home": home, "training.seed": seed, "training.max_passes": 1}
    offline = load_settings(common | {"training.learning_rate": 6e-4}, ambient=False)
    changes = {
        "training.mode": "online",
        "training.max_steps": steps,
        "online.max_reply_tokens": 48,
    }
    online = load_settings(common | changes, ambient=False)
    generate(home / "logs", Recording(hours=hours, skill=0, seed=seed))
    async with open_store(offline) as store:
        await ingest(store, offline, [home / "logs"])
        await score(store, offline)
        batch_id = await save_batch(store, await plan_training(store, offline))
        before = await train_candidate(store, offline, batch_id)
        plan = Plan(True, "", Start(Strategy.CONTINUE, before, ""), {})
        after = await train_candidate(store, online, await save_batch(store, plan))
        result = await ab_test(store, online, before, after)
    seats = {"before": "model_a", "after": "model_b", "oracle": "oracle"}
    shown = ("pnl", "margin", "readable", "staked", "accuracy")
    figures = {
        name: {key: result["summary"][seat][key] for key in shown} for name, seat in seats.items()
    }
    return figures | {"gain": result["gain"], "improved": result["winner"] == "model_b"}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--hours", type=int, default=30, help="of logs, a step each")
    parser.add_argument("--steps", type=int, default=30, help="online")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        print(json.dumps(asyncio.run(main(Path(scratch), args.hours, args.steps, args.seed))))
