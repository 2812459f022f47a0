import os
import time
from datetime import UTC, datetime, timedelta

import pytest
from sqlalchemy import update

from babylon_rl import deploy, rollback
from babylon_rl.errors import ModelError
from babylon_rl.release.export import stored_models, upload_model
from babylon_rl.release.retention import prune
from babylon_rl.store.registry.lifecycle import record_trial_failure
from babylon_rl.store.registry.versions import list_versions
from babylon_rl.store.tables import versions
from tests.records import put
from tests.versions import add_placeholder, add_version, judge


async def test_only_old_adapters_that_failed_and_never_went_live_are_pruned(store, settings):
    verdicts = ["rejected", "inconclusive", "promoted", None, "rejected"]
    *_, forced = [await add_version(store, verdict=verdict) for verdict in verdicts]
    await deploy(store, forced.version, force=True, reason="To see.")
    await rollback(store)
    recent, _newest = [await add_version(store, verdict="rejected") for _ in range(2)]
    aged = update(versions).values(created_at=datetime.now(UTC) - timedelta(15))
    async with store.write() as db:
        await db.execute(aged.where(versions.c.version != recent.version))
    for model in await list_versions(store):
        await upload_model(store, settings, model.version)

    assert [(await prune(store, settings))["adapters"] for _ in range(2)] == [2, 0]
    kept = {f"v1.0.{number}" for number in range(2, 7)}
    assert {one.version for one in await list_versions(store) if one.has_adapter} == kept
    assert {one["version"] for one in await stored_models(settings)} == kept


@pytest.mark.parametrize("store_server", [None])
async def test_a_version_that_collects_evidence_keeps_its_adapter(store, configure):
    for _ in range(2):
        await judge(store, await add_placeholder(store), "inconclusive", awaits_evidence=True)
    await prune(store, configure({"retention.adapter_days": 0}))
    assert [(one.state, one.has_adapter) for one in await list_versions(store)] == [
        ("collecting", True)
    ] * 2
    await record_trial_failure(store, "v1.0.0", ModelError("It is away."))
    await prune(store, configure({"retention.adapter_days": 0}))
    assert (await list_versions(store))[0].has_adapter


@pytest.mark.parametrize("store_server", [None])
async def test_files_go_by_their_age_and_a_users_own_stay(store, settings):
    stays = {
        ("checkpoints/batch-1-a/step-20/state", 2): True,
        ("checkpoints/batch-2-a/step-20/state", 4): False,
        ("checkpoints/batch-2-a/metrics.jsonl", 4): True,
        ("checkpoints/batch-3-a/metrics.jsonl", 31): False,
        ("checkpoints/mine/step-20/state", 400): True,
        ("models/.left/adapter/weights", 2): False,
        ("reports/new.html", 29): True,
        ("reports/old.html", 31): False,
    }
    for name, _ in stays:
        put(store.home / name, "")
    for name, days in stays:
        for path in [store.home / name, *(store.home / name).parents][: name.count("/")]:
            os.utime(path, (time.time() - days * 86_400,) * 2)
    await prune(store, settings)
    assert {key: (store.home / key[0]).exists() for key in stays} == stays
