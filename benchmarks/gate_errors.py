"""The gate's error rates, through ingest, replay and the gate on the live-shaped simulator.

False promotions: each hour of a day brings a new candidate that is no better, and its trial gets
the next 24 hours of logs, so a day's 24 candidates share most of their evidence. A day counts as
wrong if any of them is promoted. In every other world the recorded agents have no skill, so that
the test against doing nothing is strained as well as the one against the incumbent. A tenth of the
markets never resolve.

Power: the candidate and the incumbent bet on the same markets and choose their sides independently.
The incumbent is right 55% of the time and the candidate 60%. A day is 12 agents that tick every
three minutes.

Rules play for the models. Each world is ingested once and each distinct reply is paid once, so
trials in one world share its markets, and the intervals, which assume independent trials, are too
narrow. `--synthetic` tests the statistics alone, on made-up gains.
"""

import argparse
import asyncio
import json
from bisect import bisect_left
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from functools import cache, cached_property
from pathlib import Path
from random import Random
from statistics import median
from tempfile import TemporaryDirectory

from scipy.stats import binomtest

from babylon_rl.evaluation.betting import Exposure, bet_on, p_value
from babylon_rl.evaluation.gate import decide
from babylon_rl.evaluation.replay import ReplayEpisode
from babylon_rl.evaluation.runner import EvalSet, Player, StepResult, baseline
from babylon_rl.evaluation.sequential import Trial
from babylon_rl.game.actions import Side, Trade
from babylon_rl.game.chat import Reply
from babylon_rl.game.history import Resolution
from babylon_rl.game.replies import read_reply, write_reply
from babylon_rl.ingestion.ingest import ingest
from babylon_rl.pipeline.evidence import gather_evidence
from babylon_rl.settings import GateSettings, load_settings
from babylon_rl.sim.live import oracle
from babylon_rl.sim.live.options import LiveOptions
from babylon_rl.sim.live.output import write_folder
from babylon_rl.sim.live.play import play
from babylon_rl.store.database import open_store
from babylon_rl.store.eval_results import BettingRecord, GateRuling, TrialState
from babylon_rl.store.versions import Verdict

GATE = GateSettings()
ALPHA = GATE.daily_error_rate / GATE.tests_per_day
END = datetime(2026, 1, 31, tzinfo=UTC)
HOUR = timedelta(hours=1)
DAYS_IN_A_WORLD = 5
TRIALS_IN_A_WORLD = 10
STAKES = (25, 50, 75)
BUYS = (Side.BUY_YES, Side.BUY_NO)


class PaidOnce:
    """A recorded decision that remembers what each reply to it was paid."""

    def __init__(self, episode: ReplayEpisode, skill: float) -> None:
        self.episode, self.skill = episode, skill
        self.call = episode.env.call
        self.done = False
        self._paid: dict[str, StepResult] = {}

    def start(self) -> "PaidOnce":
        self.done = False
        return self

    def baseline(self, name: str) -> Reply:
        return self.episode.baseline(name)

    def step(self, reply: Reply) -> StepResult:
        self.done = True
        if reply.text not in self._paid:
            self._paid[reply.text] = self.episode.step(reply)
        return self._paid[reply.text]

    @cached_property
    def headline_trade(self) -> Trade | None:
        order = read_reply(oracle.reply(self.call.prompt.user)).order
        return order and Trade(order.market, Side(order.side))

    def resolution(self, market: str) -> Resolution:
        return self.episode.env.history.markets[market.upper()].resolution


Rule = Callable[[PaidOnce, Random], Trade]


def copy(decision: PaidOnce, rng: Random) -> Trade:
    return decision.call.trade


def copy_at_ten_times_the_stake(decision: PaidOnce, rng: Random) -> Trade:
    return replace(decision.call.trade, stake=10 * decision.call.trade.stake)


def favourites(decision: PaidOnce, rng: Random) -> Trade:
    quote = max(decision.call.board.quotes, key=lambda quote: abs(quote.price - 0.5))
    return Trade(quote.market, Side.BUY_YES if quote.price > 0.5 else Side.BUY_NO, 50)


def long_shots(decision: PaidOnce, rng: Random) -> Trade:
    trade = favourites(decision, rng)
    return replace(trade, side=Side.BUY_NO if trade.side.is_yes else Side.BUY_YES, stake=10)


def same_skill(decision: PaidOnce, rng: Random) -> Trade:
    """Play by the recorded agents' own rule, with other luck."""
    stake, informed = rng.choice(STAKES), decision.headline_trade
    if informed and rng.random() < decision.skill:
        return Trade(informed.market, informed.side, stake)
    return Trade(rng.choice(decision.call.board.quotes).market, rng.choice(BUYS), stake)


def unresolved_markets(decision: PaidOnce, rng: Random) -> Trade:
    for quote in decision.call.board.quotes:
        if decision.resolution(quote.market) is Resolution.OPEN:
            return Trade(quote.market, Side.BUY_YES, 50)
    return same_skill(decision, rng)


NO_BETTER = (
    copy,
    copy_at_ten_times_the_stake,
    favourites,
    long_shots,
    unresolved_markets,
    same_skill,
)


def right_this_often(chance: float) -> Rule:
    """Return a rule that bets 2% of the balance on the recorded trade's market."""

    def rule(decision: PaidOnce, rng: Random) -> Trade:
        market = decision.call.trade.market
        says_yes = (decision.resolution(market) is Resolution.YES) == (rng.random() < chance)
        stake = round(0.02 * decision.call.board.balance)
        return Trade(market, Side.BUY_YES if says_yes else Side.BUY_NO, stake)

    return rule


@cache
def reply_for(trade: Trade | None) -> Reply:
    return Reply(write_reply(trade, ""))


def as_player(rule: Rule, seed: str) -> Player:
    """Trade by the rule wherever the recorded agent traded, and keep within the other guards."""
    rng = Random(seed)

    def answer(decision: PaidOnce) -> Reply:
        if decision.call.trade:
            return reply_for(rule(decision, rng))
        return decision.call.reply if decision.call.intent else reply_for(None)

    return lambda decisions: [answer(decision) for decision in decisions]


async def load_world(options: LiveOptions, unresolved_share: float = 0.0) -> EvalSet:
    """Play a world, ingest its tables, and return all of its decisions as replay evidence."""
    played, rng = play(options), Random(options.seed)
    for market in played.tables["Market"]:
        if rng.random() < unresolved_share:
            market.update(resolved=False, resolution=None)
    with TemporaryDirectory() as folder:
        logs = Path(folder, "logs")
        write_folder(played, logs)
        overrides = {"benchmark.evidence": "replay", "benchmark.replay_decisions": 10**9}
        settings = load_settings(overrides | {"home": Path(folder, "home")}, ambient=False)
        async with open_store(settings) as store:
            await ingest(store, settings, [logs])
            evidence = await gather_evidence(store, settings, [], seed="")
    cases = [PaidOnce(case(), options.skill).start for case in evidence.cases]
    return replace(evidence, cases=cases)


def hours_from(world: EvalSet, start: datetime, hours: int = 24) -> EvalSet:
    """Return the evidence that a trial would have after so many hours."""
    end = start + hours * HOUR
    span = slice(bisect_left(world.times, start), bisect_left(world.times, end))
    return replace(world, cases=world.cases[span], times=world.times[span], complete_until=end)


def run_trial(evidence: EvalSet, players: dict[str, Player]) -> tuple[GateRuling, float]:
    """Return the ruling, and the hours of logs that it took."""
    trial = Trial(evidence, players | {"base": baseline("nothing")}, TrialState(alpha=ALPHA))
    trial.play(GATE)
    hours = (evidence.times[trial.run.played - 1] - evidence.times[0]) / HOUR
    return decide(trial.state, GATE), hours


def rate(count: int, total: int) -> dict[str, object]:
    """Return a rate with its exact 95% interval."""
    interval = [round(end, 4) for end in binomtest(count, total).proportion_ci()]
    return {"rate": count / total, "count": count, "of": total, "interval": interval}


def false_promotions(days: int, decisions_a_day: int, seed: int) -> dict[str, object]:
    wrong_days = Counter[str]()
    for number, first_day in enumerate(range(0, days, DAYS_IN_A_WORLD)):
        length = min(DAYS_IN_A_WORLD, days - first_day)
        options = LiveOptions(
            seed=1000 * seed + number,
            hours=24 * (length + 1),
            end=END,
            decisions=decisions_a_day * (length + 1),
            open_markets=20,
            skill=0.0 if number % 2 else LiveOptions.skill,
        )
        world = asyncio.run(load_world(options, unresolved_share=0.1))
        start = END - options.hours * HOUR
        for rule in NO_BETTER:
            promoted_on = set()
            for hour in range(24 * length):
                candidate = as_player(rule, f"{options.seed}/{hour}")
                evidence = hours_from(world, start + hour * HOUR)
                if run_trial(evidence, {"candidate": candidate})[0].verdict is Verdict.PROMOTED:
                    promoted_on.add(hour // 24)
            wrong_days[rule.__name__] += len(promoted_on)
    rates = {name: rate(count, days) for name, count in wrong_days.items()}
    return {
        "false_promotion_per_day": {name: found["rate"] for name, found in rates.items()},
        "false_promotions": rates,
    }


def power(trials: int, decisions_a_day: int, seed: int) -> dict[str, object]:
    hours_to_promotion, held_back_by = [], Counter[str]()
    for number, first in enumerate(range(0, trials, TRIALS_IN_A_WORLD)):
        options = LiveOptions(
            seed=1000 * seed + 500 + number,
            hours=24,
            end=END,
            decisions=decisions_a_day,
            open_markets=20,
        )
        evidence = hours_from(asyncio.run(load_world(options)), END - 24 * HOUR)
        for trial in range(first, min(first + TRIALS_IN_A_WORLD, trials)):
            players = {
                "candidate": as_player(right_this_often(0.6), f"{seed}/{trial}/candidate"),
                "incumbent": as_player(right_this_often(0.55), f"{seed}/{trial}/incumbent"),
            }
            ruling, hours = run_trial(evidence, players)
            if ruling.verdict is Verdict.PROMOTED:
                hours_to_promotion.append(hours)
            else:
                held_back_by[ruling.cause.name] += 1
    return {
        "power": len(hours_to_promotion) / trials,
        "promotions": rate(len(hours_to_promotion), trials),
        "held_back_by": held_back_by,
        "median_hours_to_verdict": median(hours_to_promotion) if hours_to_promotion else None,
    }


def synthetic(days: int, seed: int, markets: int = 400) -> dict[str, object]:
    """Bet on made-up markets at one price, and return how often the test finds an edge."""
    rng = Random(seed)

    def is_significant(price: float, edge: float = 0.0) -> bool:
        record, if_yes, if_no = BettingRecord(), 1 - price, -price
        for _ in range(markets):
            result = if_yes if rng.random() < price + edge else if_no
            bet_on(record, Exposure(result, if_yes, if_no))
            if p_value(record) <= ALPHA:
                return True
        return False

    prices = {"even odds": 0.5, "favourites at 95%": 0.95, "long shots at 5%": 0.05}
    wrong_days = {
        name: sum(any(is_significant(price) for _ in range(24)) for _ in range(days))
        for name, price in prices.items()
    }
    found = sum(is_significant(0.5, edge=0.125) for _ in range(days))
    return {
        "false_promotions": {name: rate(count, days) for name, count in wrong_days.items()},
        "promotions_at_a_quarter_of_a_standard_deviation": rate(found, days),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--days", type=int, default=200, help="for false promotions")
    parser.add_argument("--decisions", type=int, default=480, help="in each of those days")
    parser.add_argument("--trials", type=int, default=200, help="for power")
    parser.add_argument("--power-decisions", type=int, default=9600, help="in each trial's day")
    parser.add_argument("--synthetic", action="store_true")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--json", action="store_true")
    args = parser.parse_args()
    result: dict[str, object] = {}
    if args.synthetic:
        result |= synthetic(args.days, args.seed)
    if args.days and not args.synthetic:
        result |= false_promotions(args.days, args.decisions, args.seed)
    if args.trials and not args.synthetic:
        result |= power(args.trials, args.power_decisions, args.seed)
    print(json.dumps(result, indent=None if args.json else 2))


if __name__ == "__main__":
    main()
