"""What Weights & Biases is told of a version once it has a verdict."""

from babylon_rl.progress import in_thread
from babylon_rl.settings import Settings
from babylon_rl.store.database import Store
from babylon_rl.store.versions import get_version, lineage_of
from babylon_rl.training.tracker import TrackedVerdict, track_verdict, tracking_mode


async def send_verdict(store: Store, settings: Settings, version: str) -> None:
    """Add a version's trial, verdict and lineage to the W&B run that trained it, if it had one."""
    if tracking_mode(settings.wandb) == "off":
        return
    model = await get_version(store, version)
    if not (model.metrics.get("wandb_run_id") and model.benchmark):
        return
    ancestors = (await lineage_of(store, model))[1:]
    verdict = TrackedVerdict(
        run_id=model.metrics["wandb_run_id"],
        project=model.settings["wandb"]["project"],
        entity=model.settings["wandb"]["entity"],
        summary={
            "version": version,
            "verdict": model.verdict,
            "reason": model.reason,
            "state": model.state,
            "incumbent": model.benchmark["incumbent_version"],
            "evidence": model.benchmark["evidence"],
            "gain": model.benchmark["gain"],
        },
        players=model.benchmark["summary"],
        collection=f"adapter-{model.archetype}",
        aliases=[version, model.served_name],
        parent_alias=ancestors[0].served_name if ancestors else None,
        lineage={
            "version": version,
            "ancestors": [ancestor.version for ancestor in ancestors],
            "base_model": model.base_model,
            "base_revision": model.metrics.get("base_revision"),
            "archetype": model.archetype,
            "trajectories": model.trajectories,
            "adapter_path": str(model.adapter_path),
        },
    )
    await in_thread(track_verdict, verdict, settings.for_job())
