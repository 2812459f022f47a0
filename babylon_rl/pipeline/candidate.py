"""From a saved batch to a registered model version."""

import shutil
from pathlib import Path
from tempfile import TemporaryDirectory

from babylon_rl.errors import StoppedError, TrainingError
from babylon_rl.pipeline.training_data import load_training_data
from babylon_rl.progress import in_thread
from babylon_rl.settings import Settings
from babylon_rl.store.batches import get_batch, untrained_batches
from babylon_rl.store.database import Store
from babylon_rl.store.states import DISTRUSTED
from babylon_rl.store.versions import get_version, register
from babylon_rl.training.dataset import TrainingData
from babylon_rl.training.job import Job, job_folder
from babylon_rl.training.launch import run_job
from babylon_rl.training.memory import check_hardware, visible_cards


async def train_candidate(store: Store, settings: Settings, batch_id: int) -> str:
    """Train on a batch and return the new version. A batch is never trained twice."""
    batch = await get_batch(store, batch_id)
    if batch.version:
        return batch.version
    parent = batch.parent
    await in_thread(lambda: check_hardware(settings.for_job(), visible_cards(settings.hardware)))
    folder = job_folder(settings.for_job(), batch_id)
    job = Job(
        **vars(await _fixed_data(store, settings, batch_id, folder)),
        settings=settings.for_job(),
        parent=(await get_version(store, parent)).adapter_path if parent else None,
    )
    try:
        metrics = await in_thread(run_job, job, folder)
    except TrainingError as error:
        if not isinstance(error, StoppedError):  # Resuming would only fail the same way.
            for checkpoint in folder.glob("step-*"):
                shutil.rmtree(checkpoint)
        raise
    (store.home / "models").mkdir(exist_ok=True)
    with TemporaryDirectory(dir=store.home / "models", prefix=".") as scratch:
        shutil.copytree(folder / "adapter", adapter := Path(scratch, "adapter"))
        version = await register(store, settings.public(), batch_id, adapter, metrics)
    (folder / "result.json").unlink()
    (folder / "data.json").unlink()
    for heavy in (folder / "adapter", *folder.glob("step-*")):
        shutil.rmtree(heavy)
    return version


async def _fixed_data(
    store: Store, settings: Settings, batch_id: int, folder: Path
) -> TrainingData:
    """Markets go on resolving, and a checkpoint suits only the data that it was made from."""
    path = folder / "data.json"
    if path.exists() and any(folder.glob("step-*")):
        return TrainingData.model_validate_json(path.read_bytes())
    data = await load_training_data(store, settings, batch_id)
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)  # It will hold prompts.
    path.write_text(data.model_dump_json(), encoding="utf-8")
    return data


async def interrupted_batch(store: Store, settings: Settings) -> int | None:
    """Return the newest batch whose training, under these settings, can be resumed."""
    for batch in await untrained_batches(store, settings.training.archetype):
        folder = job_folder(settings.for_job(), batch.id)
        if any(folder.glob("step-*")) or (folder / "result.json").exists():
            parent = await get_version(store, batch.parent) if batch.parent else None
            return None if parent and parent.state in DISTRUSTED else batch.id
    return None
