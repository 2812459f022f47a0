"""Commands for the registry, and for the state of the whole."""

from dataclasses import asdict
from typing import Annotated

from typer import Argument, Option

from babylon_rl.cli.app import Invocation, command
from babylon_rl.release import deployments
from babylon_rl.release.registry import list_versions
from babylon_rl.storage.store import open_store

Reason = Annotated[str | None, Option(help="Why, for the history.")]


@command()
async def models(call: Invocation) -> None:
    """List the model versions, and the history of deployments."""
    async with open_store(call.settings()) as store:
        versions, history = await list_versions(store), await deployments.deployment_history(store)
    live = history[-1].version if history else None
    if call.out.as_json:
        call.out.result(
            [
                asdict(one)
                | {
                    "live": one.version == live,
                    "deployments": [event for event in history if event.version == one.version],
                }
                for one in versions
            ]
        )
        return
    rows = (
        {
            "version": one.version,
            "live": one.version == live,
            "verdict": one.verdict,
            "parent": one.parent or "base",
            "trajectories": one.trajectories,
            "P&L": one.benchmark and one.benchmark["summary"]["candidate"]["pnl"],
            "trained": one.created_at,
        }
        for one in versions
    )
    call.out.table(rows, "No model yet. `babylon-rl run SOURCE` trains one.")
    call.out.table(
        {
            "when": one.created_at,
            "action": one.action,
            "live": one.version or "base",
            "reason": one.reason,
        }
        for one in history
    )


@command()
async def deploy(
    call: Invocation,
    version: Annotated[str, Argument(help="Such as v1.0.0.")],
    force: Annotated[bool, Option("--force", help="Even if it did not pass the gate.")] = False,
    reason: Reason = None,
) -> None:
    """Make a version the live one."""
    async with open_store(call.settings()) as store:
        deployment = await deployments.deploy(store, version, force=force, reason=reason)
    call.out.say(f"{version} is live.")
    call.out.result(deployment)


@command()
async def rollback(call: Invocation, reason: Reason = None) -> None:
    """Go back to what was live before the last deploy."""
    async with open_store(call.settings()) as store:
        deployment = await deployments.rollback(store, reason)
    call.out.say(f"Rolled back. {deployment.version or 'The base model'} is live.")
    call.out.result(deployment)


@command()
async def status(call: Invocation) -> None:
    """Show totals, judge scores, the live version, and whether training would start."""
    from babylon_rl.release.runs import last_run
    from babylon_rl.rewards.scoring import score
    from babylon_rl.training.readiness import plan_training
    from babylon_rl.trajectories.catalogue import totals

    async with open_store(settings := call.settings()) as store:
        await score(store, settings)
        counts, plan = await totals(store), await plan_training(store, settings)
        live, run = await deployments.live_version(store), await last_run(store)
    judge = counts["judge_scores"]
    spread = (
        ", from {min:.2f} to {max:.2f}, mean {mean:.2f}".format(**judge) if judge["scored"] else ""
    )
    call.out.say(
        "Trajectories  {trajectories:,} from {agents:,} agents, with {llm_calls:,} LLM calls\n"
        "Kept apart    {for_evaluation:,} for evaluation, {rejected:,} rejected\n"
        "Outcomes      {market_outcomes:,}".format(**counts)
    )
    call.out.say(f"Judge scores  {judge['scored']:,}{spread}")
    call.out.say(f"Live          {live or 'the base model'}")
    call.out.say(f"Training      {'ready' if plan.ready else 'not ready'}: {plan.reason}")
    if run:
        call.out.say(
            f"Last run      {run['created_at']:%Y-%m-%d %H:%M} UTC, {run['outcome'] or 'not ended'}"
        )
    call.out.result(
        counts | {"live_version": live, "ready": plan.ready, "reason": plan.reason, "last_run": run}
    )


@command()
async def settings(call: Invocation) -> None:
    """Show the settings as a run would resolve them, without secrets."""
    resolved = call.settings()
    if call.out.as_json:
        call.out.result(resolved.public())
    else:
        call.out.table(
            {"setting": key, "value": str(value)} for key, value in resolved.dotted().items()
        )
