"""From a saved batch to a registered model version."""

from pathlib import Path
from tempfile import TemporaryDirectory

from sqlalchemy import select

from babylon_rl.progress import in_thread
from babylon_rl.release.registry import get_version, register
from babylon_rl.settings import Settings
from babylon_rl.storage.store import Store
from babylon_rl.storage.tables import batches, versions
from babylon_rl.training.batch import load_batch


async def train_candidate(store: Store, settings: Settings, batch_id: int) -> str:
    """Train on a batch and return the new version. A batch is never trained twice."""
    from babylon_rl.training.trainer import fit  # A run with nothing to do needs no torch.

    async with store.read() as db:
        if done := await db.scalar(
            select(versions.c.version).where(versions.c.batch_id == batch_id)
        ):
            return str(done)
        parent = await db.scalar(select(batches.c.parent).where(batches.c.id == batch_id))
    start = (await get_version(store, parent)).adapter_path if parent else None
    groups = await load_batch(store, settings, batch_id)
    (store.home / "models").mkdir(exist_ok=True)
    with TemporaryDirectory(dir=store.home / "models", prefix=".") as scratch:
        adapter = Path(scratch, "adapter")
        metrics = await in_thread(fit, groups, settings.training, adapter, start)
        return await register(store, settings, batch_id, adapter, metrics)
