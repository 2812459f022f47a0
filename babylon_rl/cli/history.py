"""Commands that look back at the runs and the versions. The console shows the same records."""

from typing import Annotated

from typer import Option

from babylon_rl.cli.app import Invocation, command
from babylon_rl.cli.models import MODELS, Version
from babylon_rl.store.database import read_only_store
from babylon_rl.store.versions import get_version


@command()
async def runs(
    call: Invocation,
    limit: Annotated[int, Option(min=1, max=10**6, help="List at most this many.")] = 50,
) -> None:
    """List the runs of the loop, newest first, each with its outcome and the reason for it."""
    from babylon_rl.store.run_history import list_runs

    async with read_only_store(call.settings()) as store:
        listed = await list_runs(store, limit=limit)
    if call.out.as_json:
        return call.out.result(listed)
    rows = (
        {
            "started": run.created_at,
            "run": run.id[:8],
            "profile": run.profile,
            "minutes": run.seconds and run.seconds / 60,
            "version": ", ".join(run.versions) or None,
            "outcome": run.outcome.replace("_", " "),
            "why": run.reason,
        }
        for run in listed
    )
    return call.out.table(rows, "No run yet. `babylon-rl run SOURCE` starts one.", decimals=1)


@command(under=MODELS)
async def show(call: Invocation, version: Version) -> None:
    """Show a version's lineage, figures, checks at the gate and history, and its report's path."""
    from babylon_rl.pipeline.inspection import version_details

    async with read_only_store(call.settings()) as store:
        model = await version_details(store, version)
    out = call.out
    if out.as_json:
        return out.result(model)
    line = [model.base_model, *(ancestor.version for ancestor in model.ancestors), model.version]
    if model.ancestors and model.ancestors[0].parent:
        line.insert(1, "...")
    out.say(f"{model.version} ({model.state}): {model.state_reason}")
    out.say(f"Lineage: {' > '.join(line)}")
    if model.children:
        out.say(f"Trained from it: {', '.join(model.children)}")
    out.table({"figure": name, "value": value} for name, value in model.figures.titled().items())
    checks = (check.model_dump(exclude={"advice"}) for check in model.checks)
    out.table(checks, "The gate has not ruled on it.")
    out.table(
        {"when": step.created_at, "state": step.state, "why": step.reason}
        for step in model.transitions
    )
    for warning in model.warnings:
        out.say(f"Warning: {warning}")
    out.say(f"Adapter: {model.adapter_path}{'' if model.has_adapter else ' (not on this machine)'}")
    out.say(f"Report: {model.report_path or 'none is kept'}")
    return out.say("With --json it gives its settings and its training curve too.")


@command(under=MODELS)
async def diff(call: Invocation, first: Version, second: Version) -> None:
    """Show two versions side by side, with the settings that differ."""
    from babylon_rl.pipeline.inspection import compare_versions

    async with read_only_store(call.settings()) as store:
        pair = compare_versions(await get_version(store, first), await get_version(store, second))
    if call.out.as_json:
        return call.out.result(pair)
    left, right = (figures.titled() for figures in pair.figures)
    call.out.table({"figure": name, first: left[name], second: right[name]} for name in left)
    rows = (
        {"setting": name, first: str(values[0]), second: str(values[1])}
        for name, values in pair.settings.items()
    )
    return call.out.table(rows, "No setting differs.")
