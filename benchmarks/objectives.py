"""How much of the oracle's expected profit does training earn, in each of several worlds?

The model is trained on simulated logs in the live game's shape, with short prompts, and then
answers prompts from another world. By default that is the exact objective, from the base model and
at the default settings. It is measured choosing from its forecasts, through the gateway, and
writing in plain PEFT.

With --method, objectives are compared. All start from one adapter, which imitated the logs for a
few steps, since sampling needs a model that can write an action. Each gets the same minutes, and
TRL five times as many. Those are CPU time, so run it with one thread. `trl` is paid our valuation
of a profit. `trl-brier` states a market's chance for the Brier score, and our rules then choose.

With --ablation, the exact objective is also trained without one of its parts. For the larger model,
add --set training.base_model=HuggingFaceTB/SmolLM2-360M-Instruct.
"""

import argparse
import asyncio
import json
import shutil
import sys
import tempfile
import time
from dataclasses import replace
from functools import partial
from pathlib import Path
from unittest.mock import patch

import torch
from peft import AutoPeftModelForCausalLM
from rig import GATEWAY_SECONDS, Agents, gateway_for, own_services_only
from transformers import AutoTokenizer

from babylon_rl import deploy, ingest, load_settings, open_store
from babylon_rl.game.actions import Side, Trade
from babylon_rl.game.board import read_board
from babylon_rl.game.replies import read_reply, write_reply
from babylon_rl.models.chat import Sampling
from babylon_rl.models.local import LocalModel
from babylon_rl.processes import collect_garbage_seldom
from babylon_rl.rewards.forecasts import (
    BASELINE,
    Calibration,
    choose_reply,
    load_forecaster,
    quoted_log_odds,
)
from babylon_rl.rewards.scoring import score
from babylon_rl.sim.live.options import LiveOptions, News
from babylon_rl.sim.live.play import play, write_folder
from babylon_rl.sim.live.truth import share_of_oracle
from babylon_rl.store.registry.versions import register
from babylon_rl.training.batch import load_training_data
from babylon_rl.training.calibration import fit_to_prices
from babylon_rl.training.launch.job import Job
from babylon_rl.training.launch.worker import work
from babylon_rl.training.learner import Ranks, load_learner
from babylon_rl.training.readiness import plan_training, save_batch

IDLE_BESIDE = {"second_headline": True}
WORLDS = {
    "idle-headline": partial(LiveOptions.headlines, **IDLE_BESIDE),
    "coin-tosses": partial(
        LiveOptions.headlines, idle_share=1, prices=(0.3, 0.7), long_shot_bias=-1
    ),
    "fair-prices": partial(LiveOptions.headlines, idle_share=1),
    "plain": LiveOptions.headlines,
    "real-headlines": partial(LiveOptions.headlines, **IDLE_BESIDE),
    "economy": LiveOptions,
    "long-shots-lose": partial(LiveOptions.headlines, long_shot_bias=0.5),
    "popular-market": partial(LiveOptions.headlines, popular_share=0.1),
}
PROMPTS, USUAL_PROMPTS = {"plain": 700, "real-headlines": 2000}, 500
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
    "trl-brier": {},
}
MONEY_ALONE = "[default]\nweights = { pnl = 1, format = 0, reasoning = 0, behaviour = 0 }"
ABLATIONS = {
    "averaging": {"training.averaged_share": 0},
    "critic-weight": {"training.critic_weight": 1},
    "higher-rate": {"training.exact_rate_factor": 1},
    "endings": {"training.ending_tokens": 0},
    "least-edge": {"training.min_edge": 0},
    "frozen-layers": {"training.exact_depth": 1},
}
CHANCE_QUESTION = "{title} The chance of YES on {market}, in percent, is "
FIRST_STEPS = {
    "training.objective": "imitation",
    "training.max_steps": 20,
    "training.trajectories_per_step": 2,
    "training.learning_rate": 1e-3,
    "training.gradient_history": 0,
}
# Only sampling can stop early on held-out markets, so here none does.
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


def prepare(folder, overrides):
    settings = load_settings(overrides | {"home": folder / "home"}, ambient=False)
    return settings, asyncio.run(training_data(settings, folder / "logs"))


def train(folder, name, settings, data, parent=None):
    """Train in this process, and return the adapter's folder and what the training found."""
    (folder / name).mkdir()
    Job(objective=data, settings=settings.for_job(), parent=parent).write(folder / name)
    started = time.process_time()
    with patch("time.perf_counter", time.process_time):  # Other work takes no steps from it.
        work(folder / name)
    result = json.loads((folder / name / "result.json").read_text())
    found = {key: result.get(key) for key in ("steps", "calibration", "held_out_forecasts")}
    return folder / name / "adapter", {"cpu_seconds": round(time.process_time() - started)} | found


def written_replies(settings, adapter, prompts, sampling):
    model = LocalModel(settings.training.base_model, settings.hardware)
    model.load("trained", adapter)
    return [reply.text for reply in model.answer("trained", prompts, sampling)]


async def put_live(settings, adapter):
    async with open_store(settings) as store:
        batch = await save_batch(store, await plan_training(store, settings))
        copy = shutil.copytree(adapter, settings.home / "models" / ".copy" / "adapter")
        version = await register(store, settings.public(), batch, copy, {})
        await deploy(store, version, force=True, reason="To be measured.")
    return version


def chosen_replies(settings, adapter, truths):
    """Ask the real gateway. Its upstream always trades, so the version is asked every time."""
    home = shutil.copytree(settings.home, adapter.parent / "home")
    agents = Agents()
    overrides = {"home": home, "hardware": settings.hardware.model_dump()}
    overrides |= {"training": settings.training.model_dump(), "serve.scope": "trades"}
    with gateway_for(agents, overrides):
        version = asyncio.run(put_live(load_settings(overrides), adapter))
        time.sleep(GATEWAY_SECONDS)
        answers = [agents.ask(it.prompt, "agent", write_reply(any_bet(it))) for it in truths]
    if missed := sum(by != version for _, by in answers):
        sys.exit(f"The gateway passed {missed} calls to the upstream, so there is no figure.")
    return [text for text, _ in answers]


def any_bet(truth):
    return Trade(truth.board.quotes[0].market, Side.BUY_YES, 10)


def peft_replies(settings, adapter, prompts):
    """Answer greedily with PEFT and transformers alone, in float32, which every CPU is fast at."""
    model = AutoPeftModelForCausalLM.from_pretrained(adapter, dtype=torch.float32)
    model.to("cuda" if settings.hardware.gpus else "cpu")
    tokenizer = AutoTokenizer.from_pretrained(settings.training.base_model, padding_side="left")
    chats = [
        [{"role": "system", "content": prompt.system}, {"role": "user", "content": prompt.user}]
        for prompt in prompts
    ]
    inputs = tokenizer.apply_chat_template(
        chats, add_generation_prompt=True, padding=True, return_tensors="pt"
    ).to(model.device)
    output = model.generate(**inputs, max_new_tokens=REPLY_TOKENS, do_sample=False)
    written = output[:, inputs["input_ids"].shape[1] :]
    return tokenizer.batch_decode(written, skip_special_tokens=True)


def brier_replies(folder, settings, data, truths):
    """Train TRL to state a market's chance for the Brier score, and choose by what it states."""
    from datasets import Dataset
    from transformers import PrinterCallback, TrainerCallback
    from trl import GRPOConfig, GRPOTrainer

    training, learner = settings.training, load_learner(settings.for_job(), None, Ranks())
    tokenizer, deadline = learner.chat.tokenizer, time.process_time() + 60 * training.minutes

    def asked(prompt, quote):
        start = tokenizer.decode(learner.chat.encode_prompt(prompt))
        return start + CHANCE_QUESTION.format(title=quote.title, market=quote.market)

    def stated(text):
        return int(text) / 100 if text.isdecimal() else None

    def brier(completions, up, **_):
        pairs = zip(map(stated, completions), up, strict=True)
        return [0.0 if chance is None else 1 - (chance - result) ** 2 for chance, result in pairs]

    class Deadline(TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            control.should_training_stop |= time.process_time() > deadline

    results = [(listed.prompt, result) for listed in data.action_lists for result in listed.results]
    rows = [{"prompt": asked(prompt, result.quote), "up": result.up} for prompt, result in results]
    config = GRPOConfig(
        output_dir=str(folder / "trl-brier"),
        loss_type=training.trl_loss,
        num_generations=4,
        per_device_train_batch_size=4,
        gradient_accumulation_steps=training.prompts_per_step,
        max_completion_length=2,  # A digit is a token.
        num_train_epochs=training.max_passes,
        learning_rate=training.learning_rate * settings.online.learning_rate_share,
        lr_scheduler_type="constant",
        scale_rewards="none",  # Scaling by a group's spread would make the score improper.
        seed=training.seed,
        use_cpu=True,
        bf16=False,
        activation_checkpointing=False,
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
    )
    trainer = GRPOTrainer(
        learner.adapter,
        reward_funcs=brier,
        args=config,
        train_dataset=Dataset.from_list(rows),
        processing_class=tokenizer,
        callbacks=[Deadline()],
    )
    trainer.remove_callback(PrinterCallback)
    trainer.train()

    def log_odds(prompt, quote):
        inputs = tokenizer(asked(prompt, quote), return_tensors="pt")
        output = learner.adapter.generate(**inputs, max_new_tokens=2, do_sample=False)
        chance = stated(tokenizer.decode(output[0, inputs["input_ids"].shape[1] :]))
        return quoted_log_odds(quote if chance is None else replace(quote, price=chance))

    by_prices = fit_to_prices([result for _, result in results], training)
    forecaster = by_prices.model_copy(update={"bets": Calibration(a=0, b=1)})
    replies = []
    for truth in truths:
        quotes = read_board(truth.prompt.user).quotes
        logits = {it.market: log_odds(truth.prompt, it) for it in quotes} | {BASELINE: 0}
        replies.append(choose_reply(forecaster, truth.prompt, logits, settings.rules) or "")
    return replies, {"steps": trainer.state.global_step}


def is_losing_long_shot(truth, trade):
    chance = truth.board.quote(trade.market, True).price
    price = chance if trade.side.is_yes else 1 - chance
    return price < LONG_SHOT and truth.expected_profit(trade) < 0


def measure(truths, replies):
    """Return the share of the oracle, and the share of the prompts at which each thing happened."""
    intents = [read_reply(reply) for reply in replies]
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


def play_world(world, args, split, **options):
    """Play a world. Real headlines are tested on a split that training never saw."""
    if world == "real-headlines":
        options["news"] = News.read(args.headlines, split)
    return play(WORLDS[world](**options))


def compare(folder, world, seed, args):
    count = args.prompts or PROMPTS.get(world, USUAL_PROMPTS)
    write_folder(play_world(world, args, "train", seed=seed, decisions=count), folder / "logs")
    unseen = {"seed": UNSEEN_SEEDS_FROM + seed, "decisions": args.unseen, "popular_share": 0}
    truths = play_world(world, args, "test", **unseen).truths
    prompts = [truth.prompt for truth in truths]
    yield {"method": "logged agents", **measure(truths, [truth.reply for truth in truths])}

    common = {"training.seed": seed, "benchmark.holdout_hours": 0, "readiness.force": True}
    changes = dict(setting.split("=", 1) for setting in args.set)
    settings, data = prepare(folder, common | changes)
    results = [result for listed in data.action_lists for result in listed.results]
    by_prices = fit_to_prices(results, settings.training)
    replies = [choose_reply(by_prices, prompt, {}, settings.rules) or "" for prompt in prompts]
    yield {"method": "prices alone", **by_prices.bets.model_dump(), **measure(truths, replies)}
    if args.no_model:
        return
    if not args.method:
        variants = {f"exact without {name}": ABLATIONS[name] for name in args.ablation}
        for method, without in ({"exact": {}} | variants).items():
            adapter, found = train(folder, method, *prepare(folder, common | changes | without))
            replies = chosen_replies(settings, adapter, truths)
            yield {"method": f"{method}, chosen", **measure(truths, replies), **found}
            replies = peft_replies(settings, adapter, prompts[: args.written])
            yield {"method": f"{method}, written", **measure(truths[: args.written], replies)}
        return

    (folder / "archetypes.toml").write_text(MONEY_ALONE)
    common |= {"rewards.archetypes_file": folder / "archetypes.toml"}
    common |= TO_THE_LAST_MINUTE | {"training.max_passes": args.passes}
    sampling = Sampling(REPLY_TOKENS, args.temperature, seed)
    start, found = train(folder, "start", *prepare(folder, common | changes | FIRST_STEPS))
    replies = written_replies(settings, start, prompts, sampling)
    yield {"method": "starting adapter", **measure(truths, replies), **found}
    for method in args.method:
        minutes = {"training.minutes": args.minutes * (TRL_TIME if "trl" in method else 1)}
        own = prepare(folder, common | METHODS[method] | changes | minutes)
        if method == "trl-brier":
            replies, found = brier_replies(folder, *own, truths)
            yield {"method": f"{method}, chosen", **measure(truths, replies), **found}
            continue
        adapter, found = train(folder, method, *own, start)
        replies = written_replies(settings, adapter, prompts, sampling)
        yield {"method": f"{method}, written", **measure(truths, replies), **found}
        if load_forecaster(adapter):
            replies = chosen_replies(settings, adapter, truths)
            yield {"method": f"{method}, chosen", **measure(truths, replies)}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--world", action="append", choices=WORLDS, help="default: the first five")
    parser.add_argument("--headlines", type=Path, metavar="FILE", help="for real-headlines")
    parser.add_argument("--seed", action="append", type=int, help="default: 21, 22 and 23")
    parser.add_argument("--prompts", type=int, help="to train on. default: 500, 700 or 2,000")
    parser.add_argument("--unseen", type=int, default=150, help="prompts to measure on")
    parser.add_argument("--written", type=int, help="of those, to write at. default: all")
    parser.add_argument("--ablation", action="append", default=[], choices=ABLATIONS)
    parser.add_argument("--no-model", action="store_true", help="only what prices alone earn")
    parser.add_argument("--method", action="append", choices=METHODS, help="to compare")
    parser.add_argument("--minutes", type=float, default=6, help="the most for each --method")
    parser.add_argument("--passes", type=int, default=3, help="the most for each --method")
    parser.add_argument("--temperature", type=float, default=0, help="of a --method's replies")
    parser.add_argument("--set", action="append", default=[], metavar="SETTING=VALUE")
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="a new one, for the adapters")
    args = parser.parse_args()
    worlds = args.world or list(WORLDS)[: 5 if args.headlines else 4]
    if "real-headlines" in worlds and not args.headlines:
        parser.error("the world real-headlines needs --headlines")
    own_services_only()
    collect_garbage_seldom()
    torch.set_flush_denormal(True)  # As a training process does.
    for world in worlds:
        for seed in args.seed or (21, 22, 23):
            with tempfile.TemporaryDirectory() as scratch:
                folder = (args.keep or Path(scratch)) / f"{world}-{seed}"
                for row in compare(folder, world, seed, args):
                    print(json.dumps({"world": world, "seed": seed, **row}), flush=True)
