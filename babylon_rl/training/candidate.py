"""From a saved batch to a registered model version."""

from itertools import groupby
from pathlib import Path
from tempfile import TemporaryDirectory

from sqlalchemy import select

from babylon_rl.inference.chat import Prompt
from babylon_rl.progress import in_thread
from babylon_rl.release.registry import get_version, register
from babylon_rl.rewards.groups import batch_scale
from babylon_rl.settings import Settings
from babylon_rl.storage.store import Store
from babylon_rl.storage.tables import batch_members, batches, versions
from babylon_rl.training.samples import Episode
from babylon_rl.trajectories.catalogue import load_trajectories
from babylon_rl.trajectories.validation import decision_calls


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
    groups = await load_groups(store, settings, batch_id)
    (store.home / "models").mkdir(exist_ok=True)
    with TemporaryDirectory(dir=store.home / "models", prefix=".") as scratch:
        adapter = Path(scratch, "adapter")
        metrics = await in_thread(fit, groups, settings.training, adapter, start)
        return await register(store, settings, batch_id, adapter, metrics)


async def load_groups(store: Store, settings: Settings, batch_id: int) -> list[list[Episode]]:
    """A batch as the trainer gets it."""
    query = select(batch_members).where(batch_members.c.batch_id == batch_id)
    async with store.read() as db:
        rows = (
            await db.execute(query.order_by(batch_members.c.group_id, batch_members.c.key))
        ).all()
        loaded = await load_trajectories(db, [row.key for row in rows])
    scale = batch_scale([row.advantage for row in rows])

    def episode(key: str, advantage: float) -> Episode:
        calls = decision_calls(loaded[key], settings.ingest.min_call_chars)
        exchanges = [
            (Prompt(call.system_prompt, call.user_prompt), call.response) for call in calls
        ]
        return Episode(exchanges, advantage / scale)

    return [
        [episode(row.key, row.advantage) for row in group]
        for _, group in groupby(rows, lambda row: row.group_id)
    ]
