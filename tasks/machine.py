"""The stages that look after the machine that trains."""

from babylon_rl.operations import retention
from babylon_rl.progress import in_thread
from babylon_rl.settings import Settings
from babylon_rl.store.database import open_store
from babylon_rl.tasks.policy import MINUTE, publish, stage
from babylon_rl.training.memory import check_hardware, visible_cards


@stage(10 * MINUTE)
async def check_machine(settings: Settings) -> None:
    """Check that the profile fits this machine, before anything else can fail."""
    check_hardware(settings.for_job(), cards := await in_thread(visible_cards, settings.hardware))
    row = {"profile": settings.profile, "gpus": len(cards)}
    await publish("check-machine", "The profile can run here.", [row])


@stage(30 * MINUTE, retry_after=[2])
async def prune(settings: Settings) -> None:
    """Remove the checkpoints, adapters and logs that are past their retention."""
    async with open_store(settings) as store:
        pruned = await retention.prune(store, settings)
    await publish("prune", f"Removed {sum(pruned.values())} old things.", [pruned])
