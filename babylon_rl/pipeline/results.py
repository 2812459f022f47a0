"""What a run reports about the version that it judged."""

from babylon_rl.store.database import Store
from babylon_rl.store.deployments import live_version
from babylon_rl.store.runs import PLAYERS, RunResult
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
        version=version,
        adapter_path=str(model.adapter_path),
        incumbent_version=model.benchmark["incumbent_version"],
        live_version=await live_version(store, model.archetype),
        pnl={player: summary.get(player, {}).get("pnl") for player in PLAYERS},
        evidence=model.benchmark["evidence"],
        benchmark=summary,
    )
