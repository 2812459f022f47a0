"""One real training step, on samples of the greatest length, in the processes that a run uses."""

import shutil

from babylon_rl.errors import TrainingError
from babylon_rl.game.chat import Prompt
from babylon_rl.models.backend import PROBE
from babylon_rl.progress import in_thread
from babylon_rl.settings import Settings, load_settings
from babylon_rl.store.database import open_store
from babylon_rl.store.leases import TRAINING, lease
from babylon_rl.training.job import Job, jobs_folder
from babylon_rl.training.launch import run_job
from babylon_rl.training.memory import check_hardware, visible_cards
from babylon_rl.training.samples import LoggedReply

_ONE_STEP = {
    "training.mode": "offline",
    "training.max_steps": 1,
    "checkpoints.resume": None,
    "wandb.mode": "off",
}


async def take_trial_step(settings: Settings) -> str:
    """Take one step of training, register nothing, and describe how it went.

    It holds the training lease, since a run would need the same cards.
    """
    check_hardware(settings.for_job(), visible_cards(settings.hardware))
    once = load_settings(settings.dotted() | _ONE_STEP, ambient=False)
    hardware = settings.hardware
    prompt = Prompt("You trade.", " ".join(map(str, range(once.training.max_sample_tokens))))
    members = range(max(2, hardware.ranks_per_node * hardware.nodes))
    group = [[LoggedReply(prompt, f"{n} {PROBE}", (-1) ** n)] for n in members]
    folder = jobs_folder(settings.for_job()) / "doctor"
    async with open_store(settings) as store, lease(store, TRAINING):
        shutil.rmtree(folder, ignore_errors=True)
        job = Job(settings=once.for_job(), groups=[group], check_packing=True)
        metrics = await in_thread(run_job, job, folder)
        shutil.rmtree(folder)

    step = f"A step of {metrics['computed_tokens']:,} tokens took {metrics['seconds']:.1f} s."
    if not (gaps := metrics["packing"]):
        return f"{step} This kind of model is never packed."
    step += f" Attention used the kernel {metrics['attention_kernel']}."
    gap = (
        f"Packed and unpacked differ by {gaps['logprob_gap']:.1g} in log-probability, and by "
        f"{gaps['gradient_gap']:.1g} of the gradient."
    )
    if not all(found <= metrics["largest_gap"] for found in gaps.values()):
        raise TrainingError(
            f"{gap} That is too much, so do not train with this profile here. Try another version "
            "of torch, or hardware.dtype=float32, and report the card and the model."
        )
    return f"{step} {gap}"
