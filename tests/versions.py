"""Versions in the registry, each a real adapter with random weights."""

from itertools import count

from sqlalchemy import insert

from babylon_rl.store.tables import batches
from babylon_rl.store.versions import get_version, register, update_version
from tests import tiny

_numbers = count()


async def add_version(store, archetype="default", verdict="promoted", **metrics):
    async with store.write() as db:
        batch_id = (await db.execute(insert(batches).returning(batches.c.id))).scalar_one()
    training = store.opened_with.training.model_copy(update={"archetype": archetype})
    settings, number = store.opened_with.model_copy(update={"training": training}), next(_numbers)
    adapter = tiny.save_adapter(store.home / f"models/.{number}/adapter", seed=number)
    metrics |= {"curve": [{"loss": 1.0}]}
    version = await register(store, settings.public(), batch_id, adapter, metrics)
    await update_version(store, version, verdict=verdict)
    return await get_version(store, version)
