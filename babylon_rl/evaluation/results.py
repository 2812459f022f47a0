"""Turning a finished run into the result that is stored and shown."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence

from babylon_rl.evaluation.causes import replay_warnings
from babylon_rl.evaluation.conduct import fault_in
from babylon_rl.evaluation.eval_run import EvalRun
from babylon_rl.evaluation.metrics import pnl_by_cluster, summarise
from babylon_rl.evaluation.rules import add_best_rule
from babylon_rl.evaluation.runner import StepResult
from babylon_rl.evaluation.statistics import estimate, margin
from babylon_rl.store.eval_results import (
    Disagreement,
    EvalResult,
    Example,
    Interval,
    PlayerSummary,
    TradeTotals,
)
from babylon_rl.store.scores import Traded

StepsByPlayer = Mapping[str, Sequence[StepResult]]

_DISAGREEMENTS = 6
_EXAMPLES_OF_A_FAULT = 2
_SHOWN_CHARACTERS = 6000
_PRICE_BANDS = ("0 to 20%", "20 to 40%", "40 to 60%", "60 to 80%", "80 to 100%")


def build_result(run: EvalRun, name: str, rival: str) -> EvalResult:
    """Play the baselines, and sum the run up with the player `name` measured against `rival`."""
    evidence, best_rule = run.evidence, add_best_rule(run)
    for player in run.cards:
        card = run.catch_up(player, rounds=None if player in evidence.baselines else 1)
        for market in card.places:
            card.settle(market)
    steps = {player: card.steps for player, card in run.cards.items()}
    clusters = _clusters(steps.values())
    ours, theirs = pnl_by_cluster(steps[name], clusters), pnl_by_cluster(steps[rival], clusters)
    differences = [first - second for first, second in zip(ours, theirs, strict=True)]
    gain = estimate(differences)
    summary = {}
    for player, card in run.cards.items():
        count = len(card.starts)  # The base model may have played only the first round.
        played = _clusters(other.steps_of(count) for other in run.cards.values())
        summary[player] = summarise(
            card.steps, played, 1000 * card.seconds / count if count else None
        )
    firsts = {player: card.first_steps() for player, card in run.cards.items()}
    whole = {player: steps[player] for player in steps if len(firsts[player]) == len(firsts[name])}
    pair = {name: steps[name], rival: steps[rival]}
    return EvalResult(
        evidence=evidence.kind,
        unit=evidence.unit,
        summary=summary,
        best_rule=best_rule,
        gain=Interval(mean=gain.mean, margin=margin(gain)),
        differences=differences,
        by_scenario=_summaries_by(whole, lambda step: step.scenario),
        by_archetype=_summaries_by(whole, lambda step: step.archetype),
        by_market_type=_totals_by(pair, kind_of_trade),
        by_price_band=_totals_by(pair, price_band),
        disagreements=_disagreements(firsts[name], firsts[rival]),
        examples=_examples(firsts[name]),
        left_out=run.left_out.total(),
        left_out_by_cause=run.left_out,
        skipped=evidence.skipped,
        warnings=replay_warnings(evidence.skipped, run.left_out, len(evidence.cases)),
    )


def _clusters(steps_of_each: Iterable[Sequence[StepResult]]) -> list[str]:
    """List every episode, or each market in which some player has a settled trade."""
    found = (step.cluster for steps in steps_of_each for step in steps if step.cluster)
    return list(dict.fromkeys(found))


def _summaries_by(
    steps: StepsByPlayer, label_of: Callable[[StepResult], str]
) -> dict[str, dict[str, PlayerSummary]]:
    tables = {}
    for label in dict.fromkeys(label_of(step) for made in steps.values() for step in made):
        chosen = {
            player: [step for step in made if label_of(step) == label]
            for player, made in steps.items()
        }
        clusters = _clusters(chosen.values())
        tables[label] = {player: summarise(made, clusters) for player, made in chosen.items()}
    return tables


def _totals_by(
    steps: StepsByPlayer, label_of: Callable[[Traded], str | None]
) -> dict[str, dict[str, TradeTotals]]:
    tables: dict[str, dict[str, TradeTotals]] = {}
    for player, made in steps.items():
        for step in made:
            trade = Traded.of(step.decision)
            if not (trade and step.cluster and (label := label_of(trade))):
                continue
            if label not in tables:
                tables[label] = {name: TradeTotals() for name in steps}
            totals, profit = tables[label][player], step.decision.profit or 0
            totals.trades += 1
            totals.won += profit > 0
            totals.staked += trade.stake
            totals.pnl += profit
    return dict(sorted(tables.items()))


def kind_of_trade(trade: Traded) -> str:
    """Return the kind that a trade is listed under."""
    if trade.side.is_prediction:
        return "Predictions bought" if trade.side.opens else "Predictions sold"
    return "Perpetuals opened" if trade.side.opens else "Perpetuals closed"


def price_band(trade: Traded) -> str | None:
    """Return the range of prices that a bet is listed under."""
    return _PRICE_BANDS[int(trade.price * len(_PRICE_BANDS))] if trade.price else None


def _disagreements(ours: Sequence[StepResult], theirs: Sequence[StepResult]) -> list[Disagreement]:
    """Return the decisions at which the two players' profits differ the most."""
    pairs = [
        (first, second)
        for first, second in zip(ours, theirs, strict=True)
        if first.decision.trade != second.decision.trade
    ]
    pairs.sort(key=lambda pair: -abs(_profit(pair[0]) - _profit(pair[1])))
    return [
        Disagreement(
            scenario=pair[0].scenario,
            prompt=_excerpt(pair[0].decision.prompt.user),
            replies=[_excerpt(step.decision.reply.text) for step in pair],
            gains=[_profit(step) for step in pair],
        )
        for pair in pairs[:_DISAGREEMENTS]
    ]


def _examples(steps: Sequence[StepResult]) -> list[Example]:
    """Return the first few different replies with each kind of fault."""
    examples, shown = [], defaultdict[str, set[str]](set)
    for step in steps:
        written = step.handed_back or step.decision
        fault, reply = fault_in(written), _excerpt(written.reply.text)
        if fault and reply not in shown[fault] and len(shown[fault]) < _EXAMPLES_OF_A_FAULT:
            shown[fault].add(reply)
            prompt = _excerpt(step.decision.prompt.user)
            examples.append(Example(fault=fault, prompt=prompt, reply=reply))
    return examples


def _excerpt(text: str) -> str:
    """Return the start of a long text, and say how much of it is not shown."""
    hidden = len(text) - _SHOWN_CHARACTERS
    return f"{text[:_SHOWN_CHARACTERS]}\n[{hidden:,} more characters]" if hidden > 0 else text


def _profit(step: StepResult) -> float:
    return sum(leg.decision.profit or 0.0 for leg in (step, *step.more) if leg.cluster)
