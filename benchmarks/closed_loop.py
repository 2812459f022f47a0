"""Do agents end with more money because of us, and is nothing else about them changed?

A hundred scripted agents play the simulator in a closed loop. Every call goes through the real
gateway, whose upstream gives the scripted reply. Between stretches of play the flow `train` reads
the logs, and trains, judges, deploys and watches by itself, under the gate's default settings.
The same world is then played without us.

No text tells of a result in either world, so a version needs no model at play, and the one that
is trained is tiny. The product's clock is the simulator's, and it trains in this process.
"""

import argparse
import asyncio
import json
import math
import os
import sys
import tempfile
from collections import Counter, defaultdict
from contextlib import chdir
from datetime import datetime, timedelta
from pathlib import Path
from statistics import stdev

from rig import GATEWAY_SECONDS, Agents, gateway_for, own_services_only

from babylon_rl import load_settings, open_store
from babylon_rl.app.server import prefect_server
from babylon_rl.game.replies import read_reply
from babylon_rl.sim.live.options import LiveOptions
from babylon_rl.sim.live.play import Game, play, write_folder
from babylon_rl.store.registry.deployments import deployment_history
from babylon_rl.store.registry.versions import list_versions
from babylon_rl.training.launch import candidate, worker
from tests import tiny

AS_BUSY_AS_THE_GAME = {"agents": 100, "open_markets": 20, "market_minutes": (15, 135)}
WORLDS = {
    "economy": lambda **size: LiveOptions(perp_share=0.3, **size),
    "no-edge": lambda **size: LiveOptions.headlines(idle_share=1, **size),
}
CHEAP_TRAINING = {
    "training.max_passes": 1,
    "training.prompts_per_step": 16,
    "readiness.max_trajectories": 60,
    "readiness.continue_from": 0,
    "benchmark.max_reply_tokens": 8,
}


class Clock(type):
    """Stands in for the class `datetime` in the product's modules, and tells the game's time."""

    __call__ = staticmethod(datetime)

    def __instancecheck__(cls, value):
        return isinstance(value, datetime)

    def __getattr__(cls, name):
        return getattr(datetime, name)


def set_clock(game):
    clock = Clock("datetime", (), {"now": lambda zone: game.exchange.now.astimezone(zone)})
    for name, module in list(sys.modules.items()):
        if name.startswith("babylon_rl.") and "datetime" in vars(module):
            module.datetime = clock


class Players(Agents):
    """Plays the game's turns. It notes when the upstream traded, and if any other reply changed."""

    def __init__(self, rules):
        super().__init__()
        self.rules, self.counts, self.trading_times = rules, Counter(), []

    def __call__(self, turn):
        text, _ = self.ask(turn.prompt, turn.agent, turn.scripted)
        if read_reply(turn.scripted, self.rules).order:
            self.trading_times.append(turn.time)
        else:
            self.counts["changed" if text != turn.scripted else "unchanged"] += 1
        return text


def money(game):
    """Return what the mean agent has made, with open perpetuals closed and open bets at cost."""
    open_gains = sum(
        perp.quote.worth(held.holding, perp.quote.price) - held.holding.size
        for perp in game.exchange.perps.values()
        for held in perp.open.values()
    )
    return (sum(account.pnl for account in game.accounts) + open_gains) / len(game.accounts)


def social_actions(played):
    return sum(not read_reply(truth.reply, truth.options.rules).order for truth in played.truths)


def estimate_and_result(versions, deploys, played, trading_times):
    """Return the profit for each call at which the upstream traded: by the gate, and in the books.

    The gate prices all of the agents following a version, while a canary's few dilute each other
    less. So the books are read from when the first version went live, less a market's life at each
    end. Its successors serve some of those calls. One market's trades are one observation.
    """
    live = next((one for one in deploys if one.version), None)
    life = timedelta(minutes=AS_BUSY_AS_THE_GAME["market_minutes"][1])
    if live is None or (start := live.created_at + life) >= (end := trading_times[-1] - life):
        return None
    by_market = defaultdict(float)
    for truth in played.truths:
        if truth.trade and start < truth.time < end:
            is_bet = truth.trade.side.is_prediction
            by_market[truth.trade.market if is_bet else f"{truth.time:%j %H}"] += truth.paid or 0
    paid, calls = list(by_market.values()), sum(start < time < end for time in trading_times)
    model = next(model for model in versions if model.version == live.version)
    judged = model.benchmark["summary"]["candidate"]
    markets_a_call = judged["episodes"] / judged["decisions"]
    return {
        "calls": calls,
        "gate": judged["pnl"] * markets_a_call,
        "gate_margin": judged["margin"] * markets_a_call,
        "got": sum(paid) / calls,
        "got_margin": 1.96 * stdev(paid) * math.sqrt(len(paid)) / calls if paid[1:] else None,
    }


async def run_world(options, every, folder):
    from babylon_rl.flows.train import train

    sample = [truth.prompt.user + truth.reply for truth in play(options).truths[:200]]
    model = tiny.save_with_words(folder / "tiny", sample)
    overrides = CHEAP_TRAINING | {"home": folder / "home", "training.base_model": model}
    game, agents = Game(options), Players(options.rules)
    set_clock(game)
    with gateway_for(agents, overrides):
        for hour in range(every, options.hours + 1, every):
            write_folder(played := game.play(every, agents), folder / "logs", replace=True)
            await asyncio.sleep(GATEWAY_SECONDS)
            result = await train([str(folder / "logs")], overrides=overrides)
            await asyncio.sleep(GATEWAY_SECONDS)
            print(f"Hour {hour}: the mean agent has made {money(game):.2f}.", file=sys.stderr)
            for one in (*result.others, result):
                print(f"Hour {hour}, {one.version}: {one.outcome}. {one.reason}", file=sys.stderr)
    async with open_store(load_settings(overrides)) as store:
        versions, deploys = await list_versions(store), await deployment_history(store)

    alone = Game(options)
    without_us = alone.play(options.hours, lambda turn: turn.scripted)
    return {
        "money_with_us": money(game),
        "money_without_us": money(alone),
        "profit_a_call": estimate_and_result(versions, deploys, played, agents.trading_times),
        "social_replies": {name: agents.counts[name] for name in ("unchanged", "changed")},
        "social_actions_without_us": social_actions(without_us),
        "versions": Counter(model.state for model in versions),
        "deploys": [
            f"Hour {(one.created_at - game.exchange.start).total_seconds() / 3600:.0f}: "
            f"{one.action} {one.canary or one.version} to {one.percent or 100}%"
            for one in deploys
        ],
    }


async def main(args):
    candidate.run_ranks = lambda folder, *_: worker.work(folder)
    size = {"seed": args.seed, "hours": args.hours, "decisions": args.hours * args.calls}
    print("The text adds nothing in these worlds, so the model is tiny, and is not asked at play.")
    with tempfile.TemporaryDirectory() as scratch, chdir(scratch):
        folder = Path(args.keep or scratch)
        async with prefect_server(folder):
            for name in args.worlds:
                options = WORLDS[name](**AS_BUSY_AS_THE_GAME, **size)
                figures = await run_world(options, args.every, folder / name)
                print(json.dumps({"world": name} | figures, indent=2), flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--worlds", nargs="+", choices=WORLDS, default=list(WORLDS))
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--hours", type=int, default=72)
    parser.add_argument("--calls", type=int, default=100, help="The agents' calls in an hour.")
    parser.add_argument("--every", type=int, default=1, help="The hours between runs of the loop.")
    parser.add_argument("--keep", type=os.path.abspath, help="A new folder to leave the homes in.")
    own_services_only()
    asyncio.run(main(parser.parse_args()))
