"""Versions in the registry, each a real adapter with random weights."""

from itertools import count

from sqlalchemy import insert

from babylon_rl.release.registry import get_version, register, update_version
from babylon_rl.store.tables import batches
from tests import tiny

_numbers = count()


async def add_version(store, archetype="default", verdict="promoted", **metrics):
    async with store.write() as db:
        batch_id = (await db.execute(insert(batches).returning(batches.c.id))).scalar_one()
    training = store.settings.training.model_copy(update={"archetype": archetype})
    settings, number = store.settings.model_copy(update={"training": training}), next(_numbers)
    adapter = tiny.save_adapter(store.home / f"models/.{number}/adapter", seed=number)
    metrics |= {"curve": [{"loss": 1.0}]}
    version = await register(store, settings, batch_id, adapter, metrics)
    await update_version(store, version, verdict=verdict)
    return await get_version(store, version)
