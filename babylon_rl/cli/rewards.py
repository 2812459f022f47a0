"""Commands for rewards and readiness."""

from typing import Annotated, Any

from typer import Option

from babylon_rl.cli.app import TRAINING_FLAGS, WINDOW_FLAGS, Invocation, command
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


@command({**WINDOW_FLAGS, **TRAINING_FLAGS})
async def status(call: Invocation) -> None:
    """Show totals, rewards, the live version, and whether and from what training would start."""
    from babylon_rl.ingestion.catalogue import totals
    from babylon_rl.pipeline.readiness import plan_training
    from babylon_rl.rewards import lookup, scoring
    from babylon_rl.store.deployments import live_version
    from babylon_rl.store.runs import last_run
    from babylon_rl.store.versions import newest_version

    async with open_store(settings := call.settings()) as store:
        await scoring.score(store, settings, ask_judge=False)
        counts = await totals(store) | await lookup.reward_totals(store)
        plan = await plan_training(store, settings)
        run = await last_run(store)
        live = await live_version(store, settings.training.archetype)
        if newest := await newest_version(store, settings.training.archetype):
            counts["warnings"] += [f"{newest.version}: {text}" for text in newest.warnings]
    judged = counts["judge_scores"]
    trades = counts["trades"]
    start = plan.start
    lines = {
        "Trajectories": "{trajectories:,} from {agents:,} agents; {scored:,} scored".format(
            **counts
        ),
        "Kept apart": "{for_evaluation:,} for evaluation, {rejected:,} rejected".format(**counts),
        "Trades": trades["count"]
        and "{settled:.0%} settled, {waiting:.0%} waiting, {unsettled:.0%} unsettled".format(
            **trades
        ),
        "Rules": settings.rules.summary(),
        "Game's scores": judged["scored"]
        and "{scored:,}, from {min:.2f} to {max:.2f}, mean {mean:.2f}".format(**judged),
        "Unjudged": counts["unjudged"],
        "Live": live or "the base model",
        "Training": f"{'ready' if plan.ready else 'not ready'}: {plan.reason}",
        "Starts from": f"{start.parent or 'the base model'} ({start.strategy}): {start.reason}",
        "Last run": run and f"{run.created_at:%Y-%m-%d %H:%M} UTC, {run.outcome or 'not ended'}",
    }
    for name, text in lines.items():
        if text:
            call.out.say(f"{name:15}{text}")
    for warning in counts["warnings"]:
        call.out.say(f"{'Warning':15}{warning}")
    readiness = {
        "ready": plan.ready,
        "reason": plan.reason,
        "missing": plan.missing,
        "start": plan.start,
    }
    call.out.result(
        counts | readiness | {"live_version": live, "last_run": run, "rules": settings.rules}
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
