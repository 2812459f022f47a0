"""Checks that a machine has the cards, memory and disk for a profile. Sizes are in GiB."""

import os
import shutil
from contextlib import suppress
from pathlib import Path

from babylon_rl.errors import SettingsError
from babylon_rl.settings import HardwareSettings, JobSettings
from babylon_rl.training.estimates import (
    GIB,
    download_size,
    host_memory,
    training_memory,
    vllm_memory,
)

_CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")
_FIRST_WITH_BFLOAT16 = 8
"""The major compute capability of Ampere cards."""
_VLLM_DEFAULT_SHARE = 0.9


def visible_cards(hardware: HardwareSettings) -> list[float]:
    """Return each card's memory, or raise if the driver or a card is too old to use.

    A profile for the CPU gets an empty list, which spares importing torch.
    """
    if not hardware.gpus:
        return []
    import torch

    try:
        cards = [torch.cuda.get_device_properties(n) for n in range(torch.cuda.device_count())]
    except RuntimeError as error:
        raise SettingsError(
            f"torch cannot use the GPUs: {str(error).partition('. ')[0]}. This torch is built for "
            f"CUDA {torch.version.cuda}, and CUDA 13 needs NVIDIA's driver 580 or later. Update "
            "the driver, or install a torch that is built for it."
        ) from error
    for card in cards[: hardware.gpus]:
        if hardware.check and hardware.dtype == "bfloat16" and card.major < _FIRST_WITH_BFLOAT16:
            raise SettingsError(
                f"The {card.name} cannot compute in bfloat16. Set hardware.dtype=float32, which "
                "takes twice the memory, or use a card of the Ampere generation or later."
            )
    return [card.total_memory / GIB for card in cards]


def check_hardware(settings: JobSettings, cards: list[float]) -> None:
    """Refuse what cannot run on this machine, before any weights are downloaded."""
    hardware, vllm = settings.hardware, settings.vllm
    rolls_out = settings.training.rolls_out
    has_vllm = bool(vllm.url or vllm.command)
    wanted = max(hardware.gpus, vllm.tensor_parallel) if hardware.gpus else 0
    if wanted > len(cards):
        gpus = "1 GPU" if wanted == 1 else f"{wanted} GPUs"
        raise SettingsError(
            f"The profile {settings.profile} needs {gpus}, and this machine has "
            f"{len(cards) or 'none'}. Run it on a machine that has, or use --profile cpu."
        )
    if hardware.strategy == "fsdp" and (rolls_out or hardware.gpus) and not has_vllm:
        raise SettingsError(
            "A sharded model cannot roll out or be benchmarked without vLLM. "
            "Set vllm.url or vllm.command."
        )
    if has_vllm and settings.training.lora_rank > vllm.max_lora_rank:
        raise SettingsError(
            f"training.lora_rank is above vLLM's limit of {vllm.max_lora_rank}. Lower it, or "
            "start vLLM with a higher --max-lora-rank and set vllm.max_lora_rank to match."
        )
    if not (hardware.gpus and hardware.check):
        return
    starts_vllm = has_vllm and not vllm.url
    card = min(cards[:wanted])
    problem = (
        why_it_does_not_fit(settings, card, starts_vllm=starts_vllm, rolls_out=rolls_out)
        or _too_little_host_memory(settings)
        or _too_little_disk(settings.training.base_model)
    )
    if problem:
        raise SettingsError(f"The profile {settings.profile} does not fit. {problem}")


def why_it_does_not_fit(
    settings: JobSettings, card: float, *, starts_vllm: bool, rolls_out: bool
) -> str | None:
    """Say why training, or a vLLM of our own, would not fit cards of this size, if either is so.

    That server shares the cards with training during rollouts, and has them to itself during the
    benchmark.
    """
    vllm, training = settings.vllm, training_memory(settings).total
    shares_cards = starts_vllm and rolls_out
    share = vllm.beside_training().memory_share * card if shares_cards else 0
    if training + share > card:
        beside = f", beside vLLM's {share:.1f}" if share else ""
        return (
            f"Training needs about {training:.1f} GiB on each card{beside}, and a card has "
            f"{card:.1f}. Choose a smaller profile, or lower training.max_sample_tokens or "
            "training.row_tokens."
        )
    if not starts_vllm:
        return None
    needed = vllm_memory(settings)
    if shares_cards and needed > share:
        return (
            f"vLLM needs about {needed:.1f} GiB on each card, and its share beside training is "
            f"{share:.1f}. Set vllm.quantisation=fp8, raise vllm.rollout_memory_share, or run it "
            "on other cards and set vllm.url."
        )
    alone = (vllm.memory_share or _VLLM_DEFAULT_SHARE) * card
    if needed > alone:
        return (
            f"vLLM needs about {needed:.1f} GiB on each card for the benchmark, and would get "
            f"{alone:.1f}. Raise vllm.memory_share or vllm.tensor_parallel, or set "
            "vllm.quantisation=fp8."
        )
    return None


def _too_little_host_memory(settings: JobSettings) -> str | None:
    import psutil  # Every command imports this module.

    held = psutil.virtual_memory().total / GIB
    with suppress(OSError, ValueError):  # There is no such file, or it says "max".
        held = min(held, int(_CONTAINER_LIMIT.read_text()) / GIB)
    needed = host_memory(settings)
    if needed <= held:
        return None
    return (
        f"Loading the model needs about {needed:.0f} GiB of the host's memory, and there is "
        f"{held:.0f}. Give the machine or its container more, or choose a smaller profile."
    )


def _too_little_disk(model: str) -> str | None:
    if os.path.isdir(model):
        return None
    from huggingface_hub import constants

    cache = Path(constants.HF_HUB_CACHE)
    links = (cache / f"models--{model.replace('/', '--')}").glob("snapshots/*/*.safetensors")
    files = {link.resolve() for link in links if link.exists()}
    needed = download_size(model) - sum(file.stat().st_size for file in files) / GIB
    free = shutil.disk_usage(next(filter(os.path.exists, [cache, *cache.parents]))).free / GIB
    if needed <= free:
        return None
    return (
        f"Downloading {model} needs about {needed:.0f} GiB at {cache}, and {free:.0f} is free. "
        "Free some, or set HF_HOME to a folder on a larger disk."
    )
