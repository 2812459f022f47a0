"""Deleting old checkpoints, adapters, logs and data. A version's row in the store always stays."""

import asyncio
import shutil
from collections.abc import Iterable
from datetime import UTC, datetime, timedelta
from pathlib import Path

from babylon_rl.ingestion.archive import prune_archives
from babylon_rl.ingestion.markets.results import first_time_needed
from babylon_rl.ingestion.values import Window
from babylon_rl.release.export import forget_model
from babylon_rl.settings import Settings
from babylon_rl.store.artifacts import archive_storage
from babylon_rl.store.database import Store
from babylon_rl.store.disk import prune_market_rows, prune_trajectories
from babylon_rl.store.registry.runs import delete_ended_runs
from babylon_rl.store.registry.states import WAITING
from babylon_rl.store.registry.versions import failed_versions, get_version
from babylon_rl.training.launch.job import job_folders

_SCRATCH_DAYS = 1
"""The age at which a temporary folder in `models` is deleted. Nobody still writes to it then."""


async def prune(store: Store, settings: Settings) -> dict[str, int]:
    """Remove what is past its retention, and return how many of each kind went.

    Hold the training lease, or a job may lose its folder.
    """
    keep = settings.retention
    home = store.home
    jobs = job_folders(settings.for_job())
    heavy = [path for job in jobs for path in (*job.glob("step-*"), *job.glob(".partial"))]
    logs = [*jobs, *home.glob("reports/*"), *home.glob("wandb/run-*")]
    pruned = {
        "checkpoints": await asyncio.to_thread(_remove_older, heavy, keep.checkpoint_days),
        "adapters": await _prune_adapters(store, settings),
        "logs": await asyncio.to_thread(_remove_older, logs, keep.log_days),
        "scratch": await asyncio.to_thread(_remove_older, home.glob("models/.*"), _SCRATCH_DAYS),
    }
    if keep.trajectory_days is not None:
        first_kept = Window.containing(_ago(keep.trajectory_days), settings.windows.hours)
        pruned["trajectories"] = await prune_trajectories(store, first_kept.start)
        pruned["market_rows"] = await prune_market_rows(store, first_time_needed(first_kept))
    if keep.archive_days is not None:
        storage, oldest = archive_storage(settings), _ago(keep.archive_days)
        pruned["archives"] = await asyncio.to_thread(prune_archives, storage, oldest)
    await delete_ended_runs(store, _ago(keep.log_days))
    return pruned


async def _prune_adapters(store: Store, settings: Settings) -> int:
    """Delete and count old adapters that never passed the gate, sparing those still on trial.

    This machine's copy goes last, so that a pruning that was cut short is taken up again.
    """
    here = [f"models/{path.name}" for path in store.home.glob("models/*")]
    pruned = 0
    for version in await failed_versions(store, _ago(settings.retention.adapter_days), here):
        model = await get_version(store, version)
        if model.state not in WAITING:
            await asyncio.to_thread(forget_model, settings, model)
            pruned += 1
    return pruned


def _remove_older(paths: Iterable[Path], days: float) -> int:
    oldest = _ago(days).timestamp()
    old = [path for path in paths if path.lstat().st_mtime < oldest]
    for path in old:
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path)
        else:
            path.unlink()
    return len(old)


def _ago(days: float) -> datetime:
    return datetime.now(UTC) - timedelta(days=days)
