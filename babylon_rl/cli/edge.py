"""The command that says whether there is anything to learn."""

from typing import Annotated, Any

from typer import Option

from babylon_rl.cli.app import Invocation, command
from babylon_rl.cli.output import Output
from babylon_rl.game.causes import describe
from babylon_rl.store.database import open_store
from babylon_rl.store.edge import EdgeReport, Payoff, Record

_AGENTS_AT_EACH_END = 3


@command()
async def edge(
    call: Invocation,
    hours: Annotated[int, Option(min=1, help="Look at this many of the newest hours.")] = 168,
) -> None:
    """Find out whether the logs have anything to learn, and what it is worth. It needs no model."""
    from babylon_rl.pipeline.edge import find_edge

    settings = call.settings()
    async with open_store(settings) as store:
        report = await find_edge(store, settings, hours)
    call.out.result(report)
    if not call.out.as_json:
        _show(report, call.out)


def _show(report: EdgeReport, out: Output) -> None:
    agents, numbers, text = report.agents, report.numbers, report.text
    out.say(f"YOUR AGENTS. {agents.finding}")
    ends = agents.by_agent[:]
    del ends[_AGENTS_AT_EACH_END:-_AGENTS_AT_EACH_END]
    groups = {
        "": [*filter(None, [agents.total]), *agents.by_kind],
        "Bets at ": agents.by_price_band,
        "Served by ": agents.by_model,
        "Agent ": ends,
    }
    out.table(_record(label, record) for label, records in groups.items() for record in records)
    out.say(f"NUMBERS: {numbers.verdict}. {numbers.finding}")
    out.table(map(_rule, numbers.rules))
    out.table(
        {"Quoted": f"{it.quoted:.0%}", "YES": f"{it.came_true:.0%}", "Markets": it.markets}
        for it in numbers.calibration
    )
    out.say(f"TEXT: {text.verdict}. {text.finding}")
    out.table(
        {"Section": it.name, "Sentences": it.sentences}
        | ({} if it.share is None else {"Share of the gain": f"{it.share:.0%}"})
        for it in text.sections
    )
    if text.phrases:
        out.table(
            {
                "Phrase": it.phrase,
                "Markets": it.markets,
                "YES or up": f"{it.came_true:.0%}",
                "Example": it.example,
            }
            for it in text.phrases
        )
    out.say(f"WHAT NEXT. {report.next.finding}")
    out.say(
        f"\nRules and text were tried on {report.prompts:,} prompts, drawn from "
        f"{report.trajectories:,} trajectories in {report.hours:,} hours. ± is a 95% interval."
    )
    if report.skipped:
        out.say(f"Prompts that could not be used: {describe(report.skipped)}.")


def _record(label: str, record: Record) -> dict[str, Any]:
    return {
        "Trades of": label + record.name,
        "Count": record.trades,
        "Won": f"{record.hit_rate:.0%}",
        "Staked": record.staked,
        "Fees": record.fees,
        "Profit": record.profit,
        "±": record.margin,
        "Growth": f"{record.growth:+.1%}",
    }


def _rule(rule: Payoff) -> dict[str, Any]:
    return {
        "Rule": rule.name,
        "Markets": rule.markets,
        "Gain": f"{rule.gain:+.1%}",
        "±": None if rule.margin is None else f"{rule.margin:.1%}",
        "p": f"{rule.p_value:.2g}",
        "Edge": rule.verdict,
    }
