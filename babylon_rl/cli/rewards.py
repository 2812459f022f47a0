"""The command that scores."""

from collections.abc import AsyncIterator
from contextlib import aclosing
from typing import Annotated, Any

from typer import Option

from babylon_rl.cli.app import WINDOW_FLAGS, Invocation, command
from babylon_rl.cli.output import Output
from babylon_rl.store.database import open_store
from babylon_rl.store.score_listings import ListedGroup

_ROWS_IN_A_TABLE = 1000


@command(WINDOW_FLAGS)
async def score(
    call: Invocation,
    explain: Annotated[
        str | None, Option(metavar="ID", help="Show one trajectory's reward.")
    ] = None,
    window: Annotated[str | None, Option(metavar="ID", help="List only this window.")] = None,
    limit: Annotated[int | None, Option(min=1, help="List at most this many groups.")] = None,
) -> None:
    """Score the closed windows, and list the groups that carry signal."""
    from babylon_rl.ingestion.windows import Window
    from babylon_rl.rewards import lookup, scoring

    settings = call.settings()
    window_id = Window.from_id(window, settings.windows.hours).id if window else None
    async with open_store(settings) as store:
        report = await scoring.score(store, settings)
        if explain:
            explained = await lookup.explain(store, settings, explain)
            call.out.result(explained)
            if not call.out.as_json:
                for trajectory in explained:
                    _explain(trajectory, call.out)
        else:
            async with aclosing(lookup.list_groups(store, window_id, limit)) as groups:
                await (call.out.stream(groups) if call.out.as_json else _tabulate(groups, call.out))
    if report.judge:
        call.out.say(report.judge.describe())


async def _tabulate(groups: AsyncIterator[ListedGroup], out: Output) -> None:
    """Print a row for each member, in tables of a bounded length."""
    rows: list[dict[str, Any]] = []
    number = 0
    async for group in groups:
        if len(rows) >= _ROWS_IN_A_TABLE:
            out.table(rows, decimals=3)
            rows = []
        number += 1
        shared = {"group": number, "window_id": group.window_id, "basis": group.basis}
        rows += (shared | member.model_dump() for member in group.members)
    out.table(rows, "No closed window has a group whose rewards differ.", decimals=3)


def _explain(score: dict[str, Any], out: Output) -> None:
    heading = "{trajectory_id} by {agent_id} ({archetype}) is rewarded on the {basis} basis."
    out.say(heading.format(**score))
    if score["basis"] in ("hindsight", "episode"):
        weights = (f"{part} {weight:g}" for part, weight in score["weights"].items())
        out.say(f"Weights: {', '.join(weights)}")
    rows = (
        {
            "step": decision["place"][0],
            "trade": decision["state"],
            "profit": decision["profit"],
            **decision["parts"],
            "why": decision["refusal"] or decision["unknown"],
            "reward": decision["reward"],
            "advantage": decision["advantage"],
        }
        for decision in score["decisions"]
    )
    out.table(rows, decimals=3)
    facts = score["opinions"] | {
        name: score[name] for name in ("unjudged", "dropped", "reward", "advantage")
    }
    for name, value in facts.items():
        if value is not None:
            shown = round(value, 4) if isinstance(value, float) else value
            out.say(f"{name.capitalize()}: {shown}")
