"""Commands for the registry and the settings."""

from dataclasses import asdict
from typing import Annotated

from typer import Argument, Option

from babylon_rl.cli.app import ARCHETYPE_FLAG, Invocation, command
from babylon_rl.release import deployments
from babylon_rl.release.registry import list_versions
from babylon_rl.storage.store import open_store

Reason = Annotated[str | None, Option(help="Why, for the history.")]


@command()
async def models(call: Invocation) -> None:
    """List the model versions, and the history of deployments."""
    async with open_store(call.settings()) as store:
        versions, history = await list_versions(store), await deployments.deployment_history(store)
    live = {event.archetype: event.version for event in history}.values()
    if call.out.as_json:
        call.out.result(
            [
                asdict(one)
                | {
                    "live": one.version in live,
                    "deployments": [event for event in history if event.version == one.version],
                }
                for one in versions
            ]
        )
        return
    rows = (
        {
            "version": one.version,
            "live": one.version in live,
            "archetype": one.archetype,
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
            "archetype": one.archetype,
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


@command(ARCHETYPE_FLAG)
async def rollback(call: Invocation, reason: Reason = None) -> None:
    """Go back to what was live before the last deploy."""
    async with open_store(resolved := call.settings()) as store:
        deployment = await deployments.rollback(store, reason, resolved.training.archetype)
        live = await deployments.live_version(store, deployment.archetype)
    call.out.say(f"Rolled back. {live or 'The base model'} is live.")
    call.out.result(deployment)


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
