"""Commands for the registry and the settings."""

from typing import Annotated

from typer import Argument, Option

from babylon_rl.cli.app import ARCHETYPE_FLAG, Flags, Invocation, command, group
from babylon_rl.release import deployments
from babylon_rl.store.database import open_store
from babylon_rl.store.deployments import Deployment, deployment_history, live_version
from babylon_rl.store.versions import list_versions

MODELS = group("models", "List the model versions and their deployments, or work on them.")
STRATEGY_FLAGS: Flags = {
    "deploy.strategy": (str, Option(help="immediate, gradual or test.")),
    "deploy.percent": (int, Option(help="For gradual: the share of agents to begin with.")),
    "deploy.agents": (str, Option(help="For test: their ids, with commas between.")),
}
Version = Annotated[str, Argument(help="Such as v1.0.0.")]
Reason = Annotated[str | None, Option(help="Why, for the history.")]


@command(under=MODELS, name="")
async def models(call: Invocation) -> None:
    """List the model versions, and the history of deployments."""
    async with open_store(call.settings()) as store:
        versions = await list_versions(store)
        history = await deployment_history(store)
    live = {event.archetype: event.version for event in history}.values()
    if call.out.as_json:
        call.out.result(
            [
                one.model_dump()
                | {
                    "live": one.version in live,
                    "deployments": [
                        event for event in history if one.version in (event.version, event.canary)
                    ],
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
            "canary": one.canary and f"{one.canary} for {_audience(one)}",
            "reason": one.reason,
        }
        for one in history
    )


@command(under=MODELS)
async def usage(call: Invocation) -> int:
    """Show which agents used which version in the last day. Exits 1 if that is not as deployed."""
    from babylon_rl.release import usage as used

    async with open_store(settings := call.settings()) as store:
        rows = await used.usage(store, settings.serve, settings.database_url)
    call.out.listing(rows, "No call was made in the last day.")
    return int(any(row["not_as_deployed"] for row in rows))


@command({**STRATEGY_FLAGS, "vllm.url": (str, Option("--vllm-url", help="Load it here first."))})
async def deploy(
    call: Invocation,
    version: Version,
    force: Annotated[bool, Option("--force", help="Even if it did not pass the gate.")] = False,
    reason: Reason = None,
) -> None:
    """Make a version the live one, for all agents or for some."""
    for flag, strategy in {"deploy.percent": "gradual", "deploy.agents": "test"}.items():
        if flag in call.overrides:
            call.overrides.setdefault("deploy.strategy", strategy)
    async with open_store(settings := call.settings()) as store:
        percent, agents = settings.deploy.audience
        done = await deployments.deploy(
            store, settings, version, force=force, reason=reason, percent=percent, agents=agents
        )
    call.out.say(f"{version} is live{f' for {_audience(done)}' if done.canary else ''}.")
    call.out.result(done)


@command(ARCHETYPE_FLAG)
async def rollback(
    call: Invocation,
    version: Annotated[str | None, Argument(help="One that was live. Default: the last.")] = None,
    reason: Reason = None,
) -> None:
    """Withdraw the canary, or go back to what was live before."""
    async with open_store(resolved := call.settings()) as store:
        deployment = await deployments.rollback(
            store, resolved, reason, resolved.training.archetype, version
        )
        live = await live_version(store, deployment.archetype)
    call.out.say(f"Rolled back. {live or 'The base model'} is live.")
    call.out.result(deployment)


def _audience(route: Deployment) -> str:
    return ", ".join([f"{route.percent}% of agents"] * bool(route.percent) + route.agents)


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
