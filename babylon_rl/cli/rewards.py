"""The command that scores."""

from typing import Annotated, Any

from typer import Option

from babylon_rl.cli.app import WINDOW_FLAGS, Invocation, command
from babylon_rl.cli.output import Output
from babylon_rl.store.database import open_store


@command(WINDOW_FLAGS)
async def score(
    call: Invocation,
    explain: Annotated[
        str | None, Option(metavar="ID", help="Show one trajectory's reward.")
    ] = None,
) -> None:
    """Score the closed windows, and list the groups that carry signal."""
    from babylon_rl.rewards import lookup, scoring

    async with open_store(settings := call.settings()) as store:
        usage = (await scoring.score(store, settings)).judge
        found = await (
            lookup.explain(store, settings, explain) if explain else lookup.list_groups(store)
        )
    if call.out.as_json:
        call.out.result(found)
    elif explain:
        for sheet in found:
            _explain(sheet, call.out)
    else:
        rows = (
            {"group": number, "window_id": group["window_id"], "basis": group["basis"], **member}
            for number, group in enumerate(found, 1)
            for member in group["members"]
        )
        call.out.table(rows, "No closed window has a group whose rewards differ.", decimals=3)
    if usage:
        call.out.say(
            f"The judge took {usage.requests:,} requests, {usage.prompt_tokens:,} prompt tokens "
            f"and {usage.completion_tokens:,} reply tokens. {usage.cached:,} answers were cached."
        )


def _explain(sheet: dict[str, Any], out: Output) -> None:
    out.say(
        "{trajectory_id} by {agent_id} ({archetype}) is rewarded on the {basis} basis.".format(
            **sheet
        )
    )
    if sheet["basis"] in ("hindsight", "episode"):
        out.say("Weights: " + ", ".join(f"{part} {n:g}" for part, n in sheet["weights"].items()))
    rows = (
        {"step": one["place"][0], "trade": one["state"], "profit": one["profit"], **one["parts"]}
        | {"why": one.get("refusal") or one.get("unknown")}
        | {"reward": one["reward"], "advantage": one["advantage"]}
        for one in sheet["decisions"]
    )
    out.table(rows, decimals=3)
    facts = sheet["opinions"] | {
        name: sheet[name] for name in ("unjudged", "dropped", "reward", "advantage")
    }
    for name, value in facts.items():
        if value is not None:
            out.say(
                f"{name.capitalize()}: {round(value, 4) if isinstance(value, float) else value}"
            )
