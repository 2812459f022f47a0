"""Whether a run of the loop would have anything to do, found out without a GPU."""

from babylon_rl.pipeline.candidate import interrupted_batch
from babylon_rl.pipeline.readiness import plan_training
from babylon_rl.pipeline.trial import version_with_new_evidence
from babylon_rl.release.deployments import unfinished_version
from babylon_rl.settings import Settings
from babylon_rl.store.database import Store
from babylon_rl.store.deployments import current_routes
from babylon_rl.store.versions import get_version


async def outstanding_work(store: Store, settings: Settings) -> tuple[bool, str]:
    """It asks what the flow `train` asks, in the same order. Returns the answer and its reason."""
    archetype = settings.training.archetype
    if version := await unfinished_version(store, archetype):
        route = (await current_routes(store)).get(archetype)
        if route and route.canary and (await get_version(store, version)).verdict:
            return False, f"{version} has passed, and waits for the canary {route.canary} to end."
        return True, f"An earlier run left {version} unfinished."
    if version := await version_with_new_evidence(store, settings):
        return True, f"There is now enough evidence to judge {version}."
    if await interrupted_batch(store, settings):
        return True, "An interrupted training can be resumed."
    plan = await plan_training(store, settings)
    return plan.ready, plan.reason
