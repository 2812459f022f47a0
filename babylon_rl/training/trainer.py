"""The training loop: steps over groups of episodes, saved as a PEFT adapter."""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import Any, cast

import torch
from accelerate import PartialState
from accelerate.utils import set_seed
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import PreTrainedModel

from babylon_rl.errors import TrainingError
from babylon_rl.inference.loading import load_adapter, load_base
from babylon_rl.progress import track
from babylon_rl.settings import TrainingSettings
from babylon_rl.training.logprobs import can_pack, packed_logprobs, unpacked_logprobs
from babylon_rl.training.loss import tapered_loss
from babylon_rl.training.optimiser import Optimiser
from babylon_rl.training.packing import pack
from babylon_rl.training.samples import Episode, Sample, Sampler
from babylon_rl.training.schedule import plan_steps

_ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]


@dataclass(frozen=True)
class Pass:
    """One forward and backward pass over a step's samples."""

    loss: float
    tokens: int
    computed_tokens: int


def fit(
    groups: Sequence[Sequence[Episode]], settings: TrainingSettings, out: Path, parent: Path | None
) -> dict[str, Any]:
    """Train an adapter, from `parent` or afresh, save it in `out`, and return its metrics."""
    set_seed(settings.seed % 2**32)
    model, chat = load_base(settings.base_model)
    adapter = load_adapter(model, parent, trainable=True) if parent else add_lora(model, settings)
    adapter.to(PartialState().device).eval()  # No dropout: it would make the taper noisy.
    weights = [weight for weight in adapter.parameters() if weight.requires_grad]
    before = [weight.detach().clone() for weight in weights]

    sampler = Sampler(chat, settings.max_sample_tokens)
    steps = plan_steps([list(map(sampler.samples, group)) for group in groups], settings)
    if not steps:
        raise TrainingError(
            f"Training took no step: {sampler.counts['dropped']} samples were too long and none "
            f"was left. Raise training.max_sample_tokens, now {settings.max_sample_tokens}."
        )
    optimiser = Optimiser(weights, len(steps), settings)
    started, passes = time.perf_counter(), []
    for number, samples in enumerate(track("Training", steps)):
        passes.append(accumulate_gradient(model, samples, settings.row_tokens))
        norm = torch.nn.utils.clip_grad_norm_(weights, settings.max_grad_norm)
        if not math.isfinite(passes[-1].loss + norm.item()):
            raise _diverged(number + 1)
        optimiser.step()
    seconds = time.perf_counter() - started

    if not all(weight.isfinite().all() for weight in weights):
        raise _diverged(len(steps))
    if all(map(torch.equal, before, weights)):
        raise TrainingError(
            "Training left the weights unchanged. Check training.learning_rate, and that "
            "`babylon-rl score` lists groups whose rewards differ."
        )
    adapter.save_pretrained(str(out), safe_serialization=True, save_embedding_layers=False)
    return {
        "steps": len(steps),
        "samples": dict(sampler.counts),
        "tokens": sum(one.tokens for one in passes),
        "computed_tokens": sum(one.computed_tokens for one in passes),
        "prompt_tokens": median(len(sample.prompt) for step in steps for sample in step),
        "seconds": seconds,
        "losses": [one.loss for one in passes],
    }


def add_lora(model: PreTrainedModel, settings: TrainingSettings) -> PeftModel:
    """Adapt every linear layer, or attention alone where there are experts, which servers skip."""
    has_experts = any(".experts" in name for name, _ in model.named_parameters())
    config = LoraConfig(
        task_type="CAUSAL_LM",
        r=settings.lora_rank,
        lora_alpha=settings.lora_alpha,
        target_modules=_ATTENTION if has_experts else "all-linear",
    )
    return cast(PeftModel, get_peft_model(model, config))


def accumulate_gradient(model: PreTrainedModel, samples: Sequence[Sample], row_tokens: int) -> Pass:
    """Add the gradient of the mean loss per trajectory. How rows divide it makes no difference."""
    packed = can_pack(model.config)
    logprobs = packed_logprobs if packed else unpacked_logprobs
    trajectories = sum(sample.weight for sample in samples)
    tokens = sum(len(sample.inputs) for sample in samples)
    total, nodes = 0.0, 0
    for row in pack(samples, row_tokens if packed else 1):
        logprob_S = torch.stack([reply_N.sum() for reply_N in logprobs(model, row)])
        advantage_S = logprob_S.new_tensor([sample.advantage for sample in row.samples])
        weight_S = logprob_S.new_tensor([sample.weight / trajectories for sample in row.samples])
        loss = tapered_loss(logprob_S, advantage_S, weight_S)
        loss.backward()
        total += loss.item()
        nodes += len(row.tokens)
    return Pass(total, tokens, nodes if packed else tokens)


def _diverged(step: int) -> TrainingError:
    return TrainingError(
        f"Training met a value that is not finite at step {step}. Lower training.learning_rate."
    )
