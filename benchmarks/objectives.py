"""Which objective learns most from the same logs in the same time?

Each trains the model on simulated logs in the live game's shape, with short prompts, and then
answers prompts from another world. The figure is its share of the oracle's expected profit there.
All start from one adapter, which imitated the logs for a few steps, since sampling needs a model
that can write an action. Each may pass over the logs again until its minutes are used, and the TRL
engine gets five times as many. Run it with one thread, so that those minutes are CPU time.
"""

import argparse
import asyncio
import json
import tempfile
import time
from pathlib import Path

import torch

from babylon_rl import ingest, load_settings, open_store
from babylon_rl.game.replies import read_reply
from babylon_rl.models.chat import Sampling
from babylon_rl.models.local import LocalModel
from babylon_rl.pipeline.readiness import plan_training, save_batch
from babylon_rl.pipeline.training_data import load_training_data
from babylon_rl.processes import collect_garbage_seldom
from babylon_rl.rewards.scoring import score
from babylon_rl.sim.live.books import RULES
from babylon_rl.sim.live.options import LiveOptions
from babylon_rl.sim.live.output import write_folder
from babylon_rl.sim.live.play import play
from babylon_rl.sim.live.truth import share_of_oracle
from babylon_rl.training.job import Job
from babylon_rl.training.worker import work

WORLDS = {
    "plain": {},
    "idle-headline": {"second_headline": True},
    "fair-prices": {"idle_share": 1},
    "long-shots-lose": {"long_shot_bias": 0.5},
    "popular-market": {"popular_share": 0.1},
}
# Small steps and no KL penalty, which would cost a second forward pass, suit a short run.
SAMPLING = {
    "training.objective": "sampled",
    "online.states": 2,
    "online.group_size": 8,
    "online.kl_weight": 0,
    "online.max_reply_tokens": 32,
}
METHODS = {
    "exact": {"training.objective": "exact"},
    "sampled": SAMPLING,
    "tapered": {"training.objective": "tapered"},
    "imitation": {"training.objective": "imitation"},
    "trl": SAMPLING | {"training.engine": "trl"},
}
FIRST_STEPS = {
    "training.objective": "imitation",
    "training.max_steps": 20,
    "training.trajectories_per_step": 2,
    "training.learning_rate": 1e-3,
    "training.gradient_history": 0,
}
TRL_TIME = 5
LONG_SHOT = 0.25
UNSEEN_SEEDS_FROM = 10_000


async def training_data(settings, logs):
    async with open_store(settings) as store:
        await ingest(store, settings, [logs])
        await score(store, settings)
        batch = await save_batch(store, await plan_training(store, settings))
        return await load_training_data(store, settings, batch)


def train(folder, name, overrides, parent=None):
    """Train in this process, and return the adapter's folder and what the training cost."""
    settings = load_settings(overrides | {"home": folder / "home"}, ambient=False)
    data = asyncio.run(training_data(settings, folder / "logs"))
    (folder / name).mkdir()
    Job(**vars(data), settings=settings.for_job(), parent=parent).write(folder / name)
    started = time.process_time()
    work(folder / name)
    steps = json.loads((folder / name / "result.json").read_text())["steps"]
    cost = {"cpu_seconds": round(time.process_time() - started), "steps": steps}
    return folder / name / "adapter", cost


def measure(truths, replies):
    intents = [read_reply(reply, RULES) for reply in replies]
    social = [it for it in intents if it and not it.order and not it.action.ends_tick]
    trades = [truth.trade_in(reply) for truth, reply in zip(truths, replies, strict=True)]
    prices = []
    for truth, trade in zip(truths, trades, strict=True):
        if trade:
            chance = truth.board.quote(trade.market, True).price
            prices.append(chance if trade.side.is_yes else 1 - chance)
    return {
        "share_of_oracle": share_of_oracle(truths, trades),
        "trades": len(prices) / len(truths),
        "social": len(social) / len(truths),
        "unreadable": intents.count(None) / len(truths),
        "long_shots": sum(price < LONG_SHOT for price in prices) / len(truths),
    }


def compare(folder, world, seed, args):
    write_folder(
        play(LiveOptions(seed=seed, decisions=args.prompts, **WORLDS[world])), folder / "logs"
    )
    unseen = LiveOptions(seed=UNSEEN_SEEDS_FROM + seed, decisions=args.unseen, **WORLDS[world])
    truths = play(unseen).truths
    yield {"method": "logged agents", **measure(truths, [truth.reply for truth in truths])}

    common = {"training.seed": seed, "benchmark.holdout_hours": 0, "readiness.force": True}
    if not args.first_run:
        common |= {"training.repeat_budget_tokens": 10**7, "training.max_passes": args.passes}
    common |= dict(setting.split("=", 1) for setting in args.set)
    start = None if args.first_run else train(folder, "start", common | FIRST_STEPS)[0]
    for method in ["exact"] if args.first_run else args.method or METHODS:
        overrides = common | METHODS[method]
        if not args.first_run:
            overrides["training.minutes"] = args.minutes * (TRL_TIME if method == "trl" else 1)
        adapter, cost = train(folder, method, overrides, start)
        settings = load_settings(common, ambient=False)
        model = LocalModel(settings.training.base_model, settings.hardware)
        model.load(method, adapter)
        replies = model.answer(
            method, [truth.prompt for truth in truths], Sampling(48, args.temperature, seed)
        )
        figures = measure(truths, [reply.text for reply in replies])
        yield {"method": method, **cost, **figures}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--method", action="append", choices=METHODS, help="default: all")
    parser.add_argument("--world", action="append", choices=WORLDS, help="default: the first two")
    parser.add_argument("--seed", action="append", type=int, help="default: 11, 12 and 13")
    parser.add_argument("--prompts", type=int, default=700, help="to train on")
    parser.add_argument("--unseen", type=int, default=200, help="prompts to measure on")
    parser.add_argument("--minutes", type=float, default=6, help="the most for each method")
    parser.add_argument("--passes", type=int, default=3, help="the most over the logs")
    parser.add_argument(
        "--first-run", action="store_true", help="only exact, from the base, at the defaults"
    )
    parser.add_argument("--temperature", type=float, default=0, help="of the measured replies")
    parser.add_argument("--set", action="append", default=[], metavar="SETTING=VALUE")
    args = parser.parse_args()
    collect_garbage_seldom()
    torch.set_flush_denormal(True)  # As a training process does.
    for world in args.world or list(WORLDS)[:2]:
        for seed in args.seed or (11, 12, 13):
            with tempfile.TemporaryDirectory() as scratch:
                for row in compare(Path(scratch), world, seed, args):
                    print(json.dumps({"world": world, "seed": seed, **row}), flush=True)
