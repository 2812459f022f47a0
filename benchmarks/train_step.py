"""Time a forward and backward pass of our trainer beside TRL's GRPOTrainer, in one run.

Both get the same tokens, weights and LoRA shape. TRL runs without gradient checkpointing and is
tried at each micro-batch size, with samples sorted by length so that padding is least; its fastest
counts, and its memory is measured there. Generation and the optimizer are left out on both sides.

The floor is the arithmetic that no method can skip, over the rate of the fastest large product.
That is 4 x parameters for each distinct token, the head for each that predicts a reply, and 12 x
the attention's width for each pair of a token and one that it sees. It leaves out the experts that
a token does not use, the gradient of the embeddings, and all of the last layer but its keys and
values where no reply is predicted. Memory is the peak of tensors allocated in the pass, beyond the
weights. On a CPU, a time is CPU time for each thread.

The `live` shape takes the exact objective's own loss, with its questions. The others are tapered.

`floor_share` takes that product's best rate after the step. On a shared machine the rate swings, so
on a CPU the product is also timed every few seconds during our step, whose clock stops meanwhile.
`floor_share_during` takes the mean of those times.

On a CPU, TRL takes the replies of the `live` shape one at a time, each with the whole prompt. That
would take many minutes, so one is timed and counted for all. Where the CPU has bfloat16, our step
is also timed in that, and its log-probabilities are compared with float32's, as transformers' are.
"""

import argparse
import json
import os
import random
import signal
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import accumulate
from pathlib import Path
from statistics import fmean
from types import SimpleNamespace

import torch
from transformers import AutoConfig, AutoModelForCausalLM
from trl import GRPOTrainer

from babylon_rl.game.actions import Side, Trade
from babylon_rl.game.board import Board
from babylon_rl.models.chat import Question
from babylon_rl.models.loading import cpu_has_bfloat16
from babylon_rl.models.prefix_tree.projections import prepack, product
from babylon_rl.models.prefix_tree.selection import candidates, select_attention
from babylon_rl.processes import allocator_variables
from babylon_rl.settings import Settings, load_settings
from babylon_rl.training.action_lists import ActionList, ListedAction
from babylon_rl.training.calibration import fit_to_prices
from babylon_rl.training.gradient import Gradient
from babylon_rl.training.launch.estimates import SHAPES
from babylon_rl.training.learner import Ranks, add_lora
from babylon_rl.training.logprobs import (
    MicroBatch,
    computed_tokens,
    pack_on_prefixes,
    packed_logprobs,
    unpacked_logprobs,
)
from babylon_rl.training.objectives.exact import ActionTree, Exact
from babylon_rl.training.objectives.tapered import tapered_loss
from babylon_rl.training.samples import Sample

sys.path.insert(0, str(Path(__file__).parent.parent))
from tests import lessons, trl_oracle

CUDA = torch.cuda.is_available()
DEVICE, DTYPE = ("cuda", torch.bfloat16) if CUDA else ("cpu", torch.float32)
TRL_TOKENS = 3000
"""On a CPU running out of memory cannot be caught, and 8,000 tokens did not fit in 23 GB."""
SQUARE = 8192 if CUDA else 2048
SECONDS_BETWEEN_PRODUCTS = 2


def shapes() -> dict[str, list[Sample]]:
    rng = random.Random(0)

    def tokens(low: int, high: int) -> tuple[int, ...]:
        return tuple(rng.randrange(100, 30_000) for _ in range(rng.randint(low, high)))

    def samples(count: int, prompt: Callable[[], tuple[int, ...]]) -> list[Sample]:
        return [Sample(prompt(), tokens(20, 60), (-1) ** n) for n in range(count)]

    def actions(prompt: tuple[int, ...]) -> list[Sample]:
        """Waiting, and eight markets with two sides and two stakes, forking as real replies do."""
        opening, sides, stakes = tokens(4, 4), [tokens(6, 6), tokens(6, 6)], [(7, 8), (9, 8)]
        trade = opening + tokens(8, 8)
        markets = [trade + tokens(18, 18) for _ in range(8)]
        replies = [
            market + side + stake for market in markets for side in sides for stake in stakes
        ]
        replies.append(opening + tokens(5, 5))
        return [Sample(prompt, reply, (-1) ** n) for n, reply in enumerate(replies)]

    prompt, shared, feed = tokens(300, 300), tokens(200, 200), tokens(1500, 1500)
    return {
        "rollouts": samples(8, lambda: prompt),
        "logs": samples(6, lambda: shared + tokens(40, 200)),
        "unshared": samples(6, lambda: tokens(240, 400)),
        "game": samples(4, lambda: feed + tokens(500, 500)),
        "live": actions(tokens(4000, 4000)),
    }


def exact_step(gradient: Gradient, replies: list[Sample]) -> tuple[Callable, list[Sample]]:
    """Return the exact objective's pass over the `live` shape, and all the samples of its tree."""
    results = [lessons.result(f"m{n}", n % 2 == 0) for n in range(8)]
    results = [it._replace(quote=replace(it.quote, market=it.market)) for it in results]
    sides = (Side.BUY_YES, Side.BUY_NO)
    bets = (Trade(it.market, side, stake) for it in results for side in sides for stake in (20, 50))
    trades = [*bets, None]
    actions = [ListedAction("", 1 / len(trades), trade) for trade in trades]
    board = Board(tuple(it.quote for it in results), (), 1000)
    listed = ActionList(lessons.UP, actions, board, results, 1000)
    questions = tuple(Question(tuple(range(n, n + 25)), (1, 2)) for n in range(100, 109))
    tokens = tuple(sample.reply for sample in replies)
    tree = ActionTree(listed, replies[0].prompt, tokens, tuple(map(len, tokens)), questions)
    settings, objective = load_settings(ambient=False).for_job(), Exact(action_lists=[listed])
    objective._by_prices = fit_to_prices(results, settings.training)
    state = {"evidence": (), "trained_on": []}
    trainer = SimpleNamespace(gradient=gradient, settings=settings, state=state)
    return partial(objective.backward, trainer, [tree]), tree.samples()


def our_step(gradient: Gradient, samples: list[Sample]) -> tuple[Callable, list[Sample]]:
    if len(samples[0].inputs) > TRL_TOKENS:
        return exact_step(gradient, samples)
    return partial(gradient.of_samples, samples, tapered_loss), samples


def build_model(settings: Settings, random_weights: bool, dtype: torch.dtype = DTYPE):
    torch.manual_seed(0)
    name = settings.training.base_model
    if random_weights:
        config = SHAPES[name].config() if name in SHAPES else AutoConfig.from_pretrained(name)
        with torch.device(DEVICE):
            model = AutoModelForCausalLM.from_config(config, dtype=dtype)
    else:
        model = AutoModelForCausalLM.from_pretrained(name, dtype=dtype)
    adapter = add_lora(model, settings.training).to(DEVICE)
    select_attention(model, candidates(model.device, settings.hardware.attention))
    return model, adapter


def seconds(work: Callable[[], object]) -> float:
    clock = time.perf_counter if CUDA else lambda: time.process_time() / torch.get_num_threads()
    started = clock()
    try:
        work()
    except torch.OutOfMemoryError:
        return float("inf")
    if CUDA:
        torch.cuda.synchronize()
    return clock() - started


def peak_megabytes(work: Callable[[], object], model) -> float:
    model.zero_grad()
    if CUDA:
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        work()
        return (torch.cuda.max_memory_allocated() - before) / 1e6
    with torch.profiler.profile(profile_memory=True) as profile:
        work()
    events = [one for one in profile.profiler.kineto_results.events() if one.name() == "[memory]"]
    return max(accumulate(one.nbytes() for one in sorted(events, key=lambda e: e.start_ns()))) / 1e6


def large_product(dtype: torch.dtype) -> Callable[[], object]:
    square = torch.randn(SQUARE, SQUARE, device=DEVICE, dtype=dtype)
    return partial(product, square, square.T)


def seconds_beside(work: Callable[[], object], probe: Callable[[], object]) -> tuple[float, float]:
    """Return the time of the work, and the mean time of the products that interrupt it."""
    products = [seconds(probe)]
    if CUDA:
        return seconds(work), products[0]

    def interrupt(*_: object) -> None:
        products.append(seconds(probe))
        signal.setitimer(signal.ITIMER_REAL, SECONDS_BETWEEN_PRODUCTS)

    signal.signal(signal.SIGALRM, interrupt)
    signal.setitimer(signal.ITIMER_REAL, SECONDS_BETWEEN_PRODUCTS)
    total = seconds(work)
    signal.setitimer(signal.ITIMER_REAL, 0)
    return total - sum(products[1:]), fmean(products)


def weights_used(config, *modules: torch.nn.Module) -> float:
    """Return how many of these modules' frozen weights one token is multiplied by."""
    total = 0.0
    for module in modules:
        for name, weight in module.named_parameters():
            if ".experts" in name:
                total += weight[0].numel() * config.num_experts_per_tok
            elif "lora_" not in name and weight.ndim > 1:
                total += weight.numel()
    return total


def floor_flops(model, samples: list[Sample]) -> float:
    """Return the floor's arithmetic."""
    *lower, last = model.get_decoder().layers
    first, top = lower[0].self_attn, last.self_attn
    weights = partial(weights_used, model.config)
    row = MicroBatch.of(samples)
    seen = [position + 1 for position in row.tree.positions]
    predictors = set(row.predictors)

    keys_and_values = weights(top.k_proj, top.v_proj)
    per_token = 4 * (weights(*lower) + keys_and_values)
    per_token -= 2 * weights(first.q_proj, first.k_proj, first.v_proj)
    per_predictor = 4 * (weights(last, model.get_output_embeddings()) - keys_and_values)
    pairs = len(lower) * sum(seen) + sum(seen[node] for node in predictors)
    per_pair = 12 * model.config.num_attention_heads * top.head_dim
    return per_token * len(seen) + per_predictor * len(predictors) + per_pair * pairs


def trl_runs(trl: GRPOTrainer, samples: list[Sample]) -> tuple[dict[int, Callable], int]:
    """Return TRL's pass at each batch size that fits, and how many such passes make the step."""
    if len(samples[0].inputs) > TRL_TOKENS and not CUDA:
        return {1: partial(trl_oracle.backward, trl, samples[:1], 1)}, len(samples)
    return {
        size: partial(trl_oracle.backward, trl, samples, size)
        for size in range(1, len(samples) + 1)
        if len(samples) % size == 0 and (CUDA or size * len(samples[0].inputs) <= TRL_TOKENS)
    }, 1


def against_floor(gradient: Gradient, samples: list[Sample], repeats: int) -> dict:
    """Time our step, and compare it with the floor in the same type."""
    probe = large_product(gradient.model.dtype)
    step, samples = our_step(gradient, samples)
    fastest, product_during = min(seconds_beside(step, probe) for _ in range(repeats))
    product_after = min(seconds(probe) for _ in range(5))
    floor = floor_flops(gradient.model, samples) / (2 * SQUARE**3)
    return {
        "seconds": fastest,
        "floor_share": floor * product_after / fastest,
        "floor_share_during": floor * product_during / fastest,
        "product_gflops": 2 * SQUARE**3 / product_after / 1e9,
    }


def against_trl(
    ours: Gradient, our_seconds: float, trl: GRPOTrainer, samples: list[Sample], repeats: int
) -> dict:
    """Time TRL's step, and measure its memory and ours."""
    runs, passes = trl_runs(trl, samples)
    times = {size: passes * min(seconds(run) for _ in range(repeats)) for size, run in runs.items()}
    times = {size: taken for size, taken in times.items() if taken < float("inf")}
    best = min(times, key=times.get)
    return {
        "trl_seconds_by_batch_size": times,
        "speedup": times[best] / our_seconds,
        "peak_mb": peak_megabytes(our_step(ours, samples)[0], ours.model),
        "trl_peak_mb": peak_megabytes(runs[best], trl.model),
    }


def measure(
    ours: Gradient,
    halved: Gradient | None,
    trl: GRPOTrainer | None,
    samples: list[Sample],
    repeats: int,
) -> dict:
    all_ours = our_step(ours, samples)[1]
    result = {
        "tokens": sum(len(sample.inputs) for sample in all_ours),
        "computed_tokens": computed_tokens(pack_on_prefixes(all_ours, ours.row_tokens)),
        **against_floor(ours, samples, repeats),
    }
    if halved:
        result["bfloat16"] = against_floor(halved, samples, repeats)
        result["bfloat16_speedup"] = result["seconds"] / result["bfloat16"]["seconds"]
    if trl:
        result |= against_trl(ours, result["seconds"], trl, samples, repeats)
    return result


def summary(name: str, result: dict) -> str:
    line = (
        f"{name}: {result['computed_tokens']} of {result['tokens']} tokens computed in "
        f"{result['seconds']:.2f} s, at {result['floor_share']:.0%} of the floor"
    )
    if "speedup" not in result:
        return line
    return (
        f"{line} and {result['speedup']:.2f}x TRL, in {result['peak_mb']:.0f} MB to TRL's "
        f"{result['trl_peak_mb']:.0f}"
    )


@torch.no_grad()
def bfloat16_errors(model, halved) -> dict[str, float]:
    """Return the mean distance of bfloat16's log-probabilities from float32's, on both paths."""
    row = MicroBatch.of(shapes()["rollouts"])
    exact_N = unpacked_logprobs(model, row)[0]
    paths = {"ours": packed_logprobs, "transformers": unpacked_logprobs}
    return {
        name: (path(halved, row)[0] - exact_N).abs().mean().item() for name, path in paths.items()
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--profile", default="cpu", help="for the model and the size of a row")
    parser.add_argument("--random-weights", action="store_true", help="download no weights")
    parser.add_argument("--shape", action="append", choices=shapes(), help="default: all")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--repeats", type=int, default=2, help="the fastest counts")
    parser.add_argument("--no-trl", action="store_true", help="time only our step")
    parser.add_argument("--json", action="store_true")
    args = parser.parse_args()
    # A training process has these two settings. They hold for both sides.
    if not CUDA and allocator_variables().keys() - os.environ.keys():
        os.execve(sys.executable, sys.orig_argv, os.environ | allocator_variables())
    torch.set_flush_denormal(True)
    torch.set_num_threads(args.threads)

    settings = load_settings({"profile": args.profile}, ambient=False)
    warm_up = shapes()["logs"][:1]

    def gradient(dtype: torch.dtype) -> Gradient:
        model = build_model(settings, args.random_weights, dtype)[0]
        prepack(model)  # As training does.
        made = Gradient(model, settings.training.row_tokens, Ranks())
        made.of_samples(warm_up, tapered_loss)
        return made

    ours, halved, trl = gradient(DTYPE), None, None
    if not CUDA and cpu_has_bfloat16():
        halved = gradient(torch.bfloat16)
    results = {}
    with tempfile.TemporaryDirectory() as scratch:
        if not args.no_trl:
            trl = trl_oracle.trainer(build_model(settings, args.random_weights)[1], scratch)
            trl_oracle.backward(trl, warm_up, 1)
        for name in args.shape or shapes():
            results[name] = measure(ours, halved, trl, shapes()[name], args.repeats)
            print(summary(name, results[name]), file=sys.stderr if args.json else None, flush=True)
    if args.json:
        errors = {"bfloat16_error": bfloat16_errors(ours.model, halved.model)} if halved else {}
        print(json.dumps(results | errors, indent=2))


if __name__ == "__main__":
    main()
