"""What a run reports about each archetype and each version that it judged."""

from babylon_rl.settings import Settings
from babylon_rl.store.database import Store
from babylon_rl.store.deployments import live_version
from babylon_rl.store.runs import NOT_READY, PLAYERS, RunResult
from babylon_rl.store.versions import get_version


async def result_for(store: Store, version: str) -> RunResult:
    """Return the result of a run that ended with the verdict on this version."""
    model = await get_version(store, version)
    assert model.verdict and model.reason and model.benchmark  # noqa: PT018
    summary = model.benchmark["summary"]
    return RunResult(
        outcome=model.verdict,
        reason=model.reason,
        base_model=model.base_model,
        archetype=model.archetype,
        version=version,
        state=model.state,
        state_reason=model.state_reason,
        adapter_path=str(model.adapter_path),
        incumbent_version=model.benchmark["incumbent_version"],
        live_version=await live_version(store, model.archetype),
        pnl={player: summary.get(player, {}).get("pnl") for player in PLAYERS},
        evidence=model.benchmark["evidence"],
        evidence_reason=model.benchmark.get("evidence_reason"),
        benchmark=summary,
    )


async def result_when_waiting(store: Store, settings: Settings, reason: str) -> RunResult:
    """Return the result of a run that found nothing to do for the archetype."""
    training = settings.training
    return RunResult(
        outcome=NOT_READY,
        reason=reason,
        base_model=training.base_model,
        archetype=training.archetype,
        live_version=await live_version(store, training.archetype),
    )
