"""The stages that turn scored logs into a live model."""

from collections.abc import Sequence
from typing import Any

from babylon_rl.pipeline import trial
from babylon_rl.pipeline.candidate import train_candidate
from babylon_rl.pipeline.next_action import NextAction
from babylon_rl.pipeline.readiness import save_batch
from babylon_rl.release.deployments import promote
from babylon_rl.settings import Settings
from babylon_rl.store.database import open_store
from babylon_rl.store.versions import Verdict, get_version
from babylon_rl.tasks.policy import HOUR, MINUTE, logged_progress, progress_artifact, publish, stage
from babylon_rl.training.launch import cut_short_notice, forecast_notice


@stage(10 * MINUTE)
async def select_batch(settings: Settings, action: NextAction) -> int:
    """Return the batch to train on: the one that was interrupted, or else a new one."""
    if action.batch_id:
        await publish("select-batch", action.reason, [{"batch": action.batch_id}])
        return action.batch_id
    assert action.plan
    async with open_store(settings) as store:
        batch_id = await save_batch(store, action.plan)
    row = {"batch": batch_id, "trajectories": len(action.plan.keys), **vars(action.plan.start)}
    await publish("select-batch", action.plan.reason, [row])
    return batch_id


@stage(24 * HOUR)
async def fit(settings: Settings, batch_id: int) -> str:
    """Train an adapter and register it."""
    async with open_store(settings) as store, progress_artifact("fit-progress", "Training"):
        with logged_progress():
            version = await train_candidate(store, settings, batch_id)
        model = await get_version(store, version)
    sizes = ("steps", "tokens", "computed_tokens", "seconds")
    row = {name: model.metrics.get(name) for name in sizes}
    description = f"Trained {model.version} on {model.trajectories} trajectories."
    notices = forecast_notice(model.metrics), cut_short_notice(model.metrics)
    description = " ".join(filter(None, (description, *notices)))
    await publish("fit", description, [row | model.metrics["samples"]])
    await publish("fit-curve", "Training, step by step.", curve_rows(model.metrics["curve"]))
    return model.version


def curve_rows(curve: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
    """Return up to a hundred evenly spaced steps, and each one that measured held-out markets."""
    stride = 1 + len(curve) // 100
    return [
        step
        for number, step in enumerate(curve)
        if number % stride == 0 or step.get("validation_reward") is not None
    ]


@stage(6 * HOUR)
async def benchmark(settings: Settings, version: str) -> None:
    """Play the candidate and the live model through the same fresh evidence."""
    async with open_store(settings) as store:
        with logged_progress():
            result = await trial.benchmark(store, settings, version)
    rows = [{"player": player, **figures} for player, figures in result["summary"].items()]
    await publish(
        "benchmark",
        f"{version}, on {result['evidence']}. {result.get('evidence_reason', '')}",
        rows,
    )


@stage(5 * MINUTE)
async def gate(settings: Settings, version: str) -> Verdict:
    """Rule on the stored trial, and record the verdict."""
    async with open_store(settings) as store:
        verdict, reason = await trial.gate(store, settings, version)
    await publish("gate", reason, [{"version": version, "verdict": verdict.value}])
    return verdict


@stage(30 * MINUTE)
async def deploy(settings: Settings, version: str) -> None:
    """Make the version live, or a canary, by `deploy.strategy`, unless a canary is running."""
    async with open_store(settings) as store:
        deployment = await promote(store, settings, version)
    if deployment is None:
        news = "was not deployed, as a canary is running or the live model has changed"
    else:
        news = "is a canary" if deployment.canary else "is live"
    row = {"version": version, "deployed": bool(deployment)}
    await publish("deploy", f"{version} {news}.", [row])
