"""TRL's GRPOTrainer on given tokens: the oracle for the on-policy loss, and the speed baseline."""

import torch
from datasets import Dataset
from trl import GRPOConfig, GRPOTrainer
from trl.trainer.utils import pad

from tests import tiny


def trainer(adapter, scratch, **changes):
    cuda = torch.cuda.is_available()
    plain = {"use_cpu": not cuda, "bf16": cuda, "activation_checkpointing": False, "beta": 0.0}
    made = GRPOTrainer(
        adapter.train(),
        reward_funcs=lambda completions, **_: [0.0] * len(completions),
        args=GRPOConfig(str(scratch), report_to=[], **plain | changes),
        train_dataset=Dataset.from_dict({"prompt": ["unused"] * 8}),
        processing_class=tiny.tokenizer(),
    )
    made.current_gradient_accumulation_steps = 1
    return made


def backward(grpo, samples, batch_size, reference=None):
    """Returns the sum of the micro-batches' losses."""
    ordered, total = sorted(samples, key=lambda sample: len(sample.inputs)), 0
    for start in range(0, len(ordered), batch_size):
        batch = ordered[start : start + batch_size]
        inputs = {
            "advantages": torch.tensor([float(sample.advantage) for sample in batch]),
            "num_items_in_batch": torch.tensor(sum(len(sample.reply) for sample in samples)),
        }
        for name, part, side in [("prompt", "prompt", "left"), ("completion", "reply", "right")]:
            ids = [torch.tensor(getattr(sample, part)) for sample in batch]
            inputs[f"{name}_ids"] = pad(ids, padding_side=side)
            inputs[f"{name}_mask"] = pad([torch.ones_like(one) for one in ids], padding_side=side)
        if batch[0].logprobs:
            inputs["old_per_token_logps"] = pad([torch.tensor(one.logprobs) for one in batch])
        if reference:
            inputs["ref_per_token_logps"] = pad([reference(sample) for sample in batch])
        on_device = {name: one.to(grpo.accelerator.device) for name, one in inputs.items()}
        (loss := grpo.compute_loss(grpo.model, on_device)).backward()
        total += loss.detach()
    return total
