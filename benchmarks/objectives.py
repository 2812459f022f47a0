"""Which objective learns most from the same logs in the same time?

Each trains the model on simulated logs in the live game's shape, with short prompts, and then
answers prompts from another world. The figure is its share of the oracle's expected profit there.
All start from one adapter, which imitated the logs for a few steps, since sampling needs a model
that can write an action. Each gets the same minutes, and the TRL engine five times as many. Those
are CPU time, so run it with one thread. Sampling makes at most one pass over the logs.
"""

import argparse
import asyncio
import json
import tempfile
import time
from pathlib import Path
from unittest.mock import patch

import torch
from peft import AutoPeftModelForCausalLM
from transformers import AutoTokenizer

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
    # TRL computes the prompt again for each reply, so smaller groups let it see more prompts.
    # Its run is longer, and with no KL penalty it stops exploring.
    "trl": SAMPLING | {"training.engine": "trl", "online.group_size": 4, "online.kl_weight": 0.1},
}
FIRST_STEPS = {
    "training.objective": "imitation",
    "training.max_steps": 20,
    "training.trajectories_per_step": 2,
    "training.learning_rate": 1e-3,
    "training.gradient_history": 0,
}
# Only some objectives can stop early on held-out markets, so here none does.
TO_THE_LAST_MINUTE = {"training.repeat_budget_tokens": 10**7, "training.validation_share": 0}
TRL_TIME = 5
LONG_SHOT = 0.25
REPLY_TOKENS = 48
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
    with patch("time.perf_counter", time.process_time):  # Other work takes no steps from it.
        work(folder / name)
    curve = json.loads((folder / name / "result.json").read_text())["curve"]
    cost = {
        "cpu_seconds": round(time.process_time() - started),
        "steps": len(curve),
        "trusted_steps": sum(bool(step.get("forecast_trust")) for step in curve),
    }
    return folder / name / "adapter", cost


def our_replies(settings, adapter, prompts, sampling):
    model = LocalModel(settings.training.base_model, settings.hardware)
    model.load("trained", adapter)
    return [reply.text for reply in model.answer("trained", prompts, sampling)]


def peft_replies(settings, adapter, prompts):
    """Answer greedily with PEFT and transformers alone, in float32, which every CPU is fast at."""
    model = AutoPeftModelForCausalLM.from_pretrained(adapter, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(settings.training.base_model, padding_side="left")
    chats = [
        [{"role": "system", "content": prompt.system}, {"role": "user", "content": prompt.user}]
        for prompt in prompts
    ]
    inputs = tokenizer.apply_chat_template(
        chats, add_generation_prompt=True, padding=True, return_tensors="pt"
    )
    output = model.generate(**inputs, max_new_tokens=REPLY_TOKENS, do_sample=False)
    written = output[:, inputs["input_ids"].shape[1] :]
    return tokenizer.batch_decode(written, skip_special_tokens=True)


def is_losing_long_shot(truth, trade):
    chance = truth.board.quote(trade.market, True).price
    price = chance if trade.side.is_yes else 1 - chance
    return price < LONG_SHOT and truth.expected_profit(trade) < 0


def measure(truths, replies):
    """Return the share of the oracle, and the share of the prompts at which each thing happened."""
    intents = [read_reply(reply, RULES) for reply in replies]
    social = [it for it in intents if it and not it.order and not it.action.ends_tick]
    trades = [truth.trade_in(reply) for truth, reply in zip(truths, replies, strict=True)]
    made = [(truth, trade) for truth, trade in zip(truths, trades, strict=True) if trade]
    no_edge = sum(truth.best_trade() is None for truth in truths)
    needless = sum(truth.best_trade() is None for truth, _ in made)
    return {
        "share_of_oracle": share_of_oracle(truths, trades),
        "trades": len(made) / len(truths),
        "trades_where_no_edge": needless / no_edge if no_edge else None,
        "losing_long_shots": sum(is_losing_long_shot(*bet) for bet in made) / len(truths),
        "social": len(social) / len(truths),
        "unreadable": intents.count(None) / len(truths),
    }


def unseen_truths(world, seed, count):
    """Play another world. A popular market is left out, so those prompts are the plain world's."""
    options = WORLDS[world] | {"popular_share": 0}
    return play(LiveOptions(seed=UNSEEN_SEEDS_FROM + seed, decisions=count, **options)).truths


def compare(folder, world, seed, args):
    write_folder(
        play(LiveOptions(seed=seed, decisions=args.prompts, **WORLDS[world])), folder / "logs"
    )
    truths = unseen_truths(world, seed, args.unseen)
    prompts = [truth.prompt for truth in truths]
    yield {"method": "logged agents", **measure(truths, [truth.reply for truth in truths])}

    common = {"training.seed": seed, "benchmark.holdout_hours": 0, "readiness.force": True}
    changes = dict(setting.split("=", 1) for setting in args.set)
    settings = load_settings(common | changes, ambient=False)
    if args.first_run:
        adapter, cost = train(folder, "exact", common | changes)
        replies = peft_replies(settings, adapter, prompts)
        yield {"method": "exact, in plain PEFT", **cost, **measure(truths, replies)}
        return

    common |= TO_THE_LAST_MINUTE | {"training.max_passes": args.passes}
    sampling = Sampling(REPLY_TOKENS, args.temperature, seed)
    start, cost = train(folder, "start", common | changes | FIRST_STEPS)
    replies = our_replies(settings, start, prompts, sampling)
    yield {"method": "starting adapter", **cost, **measure(truths, replies)}
    for method in args.method or METHODS:
        minutes = {"training.minutes": args.minutes * (TRL_TIME if method == "trl" else 1)}
        adapter, cost = train(folder, method, common | METHODS[method] | changes | minutes, start)
        replies = our_replies(settings, adapter, prompts, sampling)
        yield {"method": method, **cost, **measure(truths, replies)}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--method", action="append", choices=METHODS, help="default: all")
    parser.add_argument("--world", action="append", choices=WORLDS, help="default: the first two")
    parser.add_argument("--seed", action="append", type=int, help="default: 21, 22 and 23")
    parser.add_argument("--prompts", type=int, default=700, help="to train on")
    parser.add_argument("--unseen", type=int, default=150, help="prompts to measure on")
    parser.add_argument("--minutes", type=float, default=6, help="the most for each method")
    parser.add_argument("--passes", type=int, default=3, help="the most over the logs")
    parser.add_argument(
        "--first-run",
        action="store_true",
        help="only exact, from the base, at the defaults, with greedy replies.\n"
        "It ignores --method, --minutes, --passes and --temperature",
    )
    parser.add_argument("--temperature", type=float, default=0, help="of the measured replies")
    parser.add_argument("--set", action="append", default=[], metavar="SETTING=VALUE")
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="a new one, for the adapters")
    args = parser.parse_args()
    collect_garbage_seldom()
    torch.set_flush_denormal(True)  # As a training process does.
    for world in args.world or list(WORLDS)[:2]:
        for seed in args.seed or (21, 22, 23):
            with tempfile.TemporaryDirectory() as scratch:
                folder = (args.keep or Path(scratch)) / f"{world}-{seed}"
                for row in compare(folder, world, seed, args):
                    print(json.dumps({"world": world, "seed": seed, **row}), flush=True)
