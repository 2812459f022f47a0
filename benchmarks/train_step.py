"""Time a forward and backward pass of our trainer beside TRL's GRPOTrainer, in one run.

Both get the same tokens, weights and LoRA shape. TRL runs without gradient checkpointing and is
tried at each micro-batch size, with samples sorted by length so that padding is least; its best
counts. Generation and the optimiser's step are left out on both sides.
"""

import argparse
import json
import random
import tempfile
import time
from collections.abc import Callable
from functools import partial

import torch
from datasets import Dataset
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer
from trl import GRPOConfig, GRPOTrainer
from trl.trainer.utils import pad

from babylon_rl.inference.loading import load_base
from babylon_rl.settings import load_settings
from babylon_rl.training.samples import Sample
from babylon_rl.training.trainer import accumulate_gradient, add_lora

CUDA = torch.cuda.is_available()


def shapes() -> dict[str, list[Sample]]:
    rng = random.Random(0)

    def tokens(low: int, high: int) -> tuple[int, ...]:
        return tuple(rng.randrange(100, 30_000) for _ in range(rng.randint(low, high)))

    prompt, shared = tokens(300, 300), tokens(200, 200)
    return {
        "rollouts": [Sample(prompt, tokens(20, 60), (-1) ** n) for n in range(8)],
        "logs": [Sample(shared + tokens(40, 200), tokens(20, 60), (-1) ** n) for n in range(6)],
    }


def build_model(name: str, random_weights: bool):
    torch.manual_seed(0)
    if random_weights:
        dtype = torch.bfloat16 if CUDA else torch.float32
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(name), dtype=dtype)
    else:
        model, _ = load_base(name)
    return model, add_lora(model, load_settings(ambient=False).training).to(
        "cuda" if CUDA else "cpu"
    )


def trl_trainer(adapter, name: str, scratch: str) -> GRPOTrainer:
    config = GRPOConfig(
        scratch, use_cpu=not CUDA, bf16=CUDA, gradient_checkpointing=False, beta=0.0, report_to=[]
    )
    trainer = GRPOTrainer(
        adapter.train(),
        reward_funcs=lambda completions, **_: [0.0] * len(completions),
        args=config,
        train_dataset=Dataset.from_dict({"prompt": ["unused"] * 8}),
        processing_class=AutoTokenizer.from_pretrained(name),
    )
    trainer.current_gradient_accumulation_steps = 1
    return trainer


def trl_pass(trainer: GRPOTrainer, samples: list[Sample], batch_size: int) -> None:
    device = trainer.accelerator.device
    ordered = sorted(samples, key=lambda sample: len(sample.inputs))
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
        trainer.compute_loss(trainer.model, {k: v.to(device) for k, v in inputs.items()}).backward()


def seconds(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    if CUDA:
        torch.cuda.synchronize()
    return time.perf_counter() - started


def main() -> None:
    settings = load_settings(ambient=False).training
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=settings.base_model)
    parser.add_argument("--random-weights", action="store_true", help="read only its config")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--repeats", type=int, default=2, help="the fastest counts")
    parser.add_argument("--json", action="store_true")
    args = parser.parse_args()
    torch.set_num_threads(args.threads)

    ours, _ = build_model(args.model, args.random_weights)
    results = {}
    with tempfile.TemporaryDirectory() as scratch:
        trainer = trl_trainer(build_model(args.model, args.random_weights)[1], args.model, scratch)
        warm_up = shapes()["logs"][:1]
        accumulate_gradient(ours, warm_up, settings.row_tokens)
        trl_pass(trainer, warm_up, 1)
        for name, samples in shapes().items():
            runs = {"ours": partial(accumulate_gradient, ours, samples, settings.row_tokens)} | {
                size: partial(trl_pass, trainer, samples, size)
                for size in range(1, len(samples) + 1)
                if len(samples) % size == 0
            }
            rounds = [{who: seconds(run) for who, run in runs.items()} for _ in range(args.repeats)]
            trl = {who: min(times[who] for times in rounds) for who in runs}
            our_seconds, work = trl.pop("ours"), runs["ours"]()
            results[name] = {
                "tokens": work.tokens,
                "computed_tokens": work.computed_tokens,
                "seconds": our_seconds,
                "trl_seconds_by_batch_size": trl,
                "speedup": min(trl.values()) / our_seconds,
            }
    if args.json:
        print(json.dumps(results, indent=2))
        return
    for name, result in results.items():
        size, best = min(result["trl_seconds_by_batch_size"].items(), key=lambda item: item[1])
        print(
            f"{name}: {result['tokens']} tokens, {result['computed_tokens']} computed. "
            f"Ours {result['seconds']:.2f} s, TRL {best:.2f} s at batch size {size}: "
            f"{result['speedup']:.2f}x"
        )


if __name__ == "__main__":
    main()
