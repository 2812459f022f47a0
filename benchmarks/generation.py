"""Time evaluation's generation on a CPU.

The prompts are answered greedily in float32, and in bfloat16 where the CPU has that. Each case
begins with no earlier reply to draft from. The case that matters is an adapter that writes compact
JSON, such as the demo's:

    benchmarks/generation.py --adapter .babylon-rl-demo/models/v1.0.0-*

`replay` has the demo's recorded prompts. `compact` and `full` have those of the gate's scenarios.
"""

import argparse
import json
import time
from pathlib import Path

from babylon_rl import load_settings
from babylon_rl.envs.episodes import SimulatedEpisode, scenario_episodes
from babylon_rl.game.chat import Prompt, Reply
from babylon_rl.models.chat import Sampling
from babylon_rl.models.loading import cpu_has_bfloat16
from babylon_rl.models.local import LocalModel
from babylon_rl.settings import HardwareSettings
from babylon_rl.sim.live.options import LiveOptions
from babylon_rl.sim.live.play import play

CASES = ["replay", "compact", "full"]


def prompts_of(case: str, count: int) -> list[Prompt]:
    """Return recorded prompts, or the distinct ones that the oracle meets in the scenarios."""
    if case == "replay":
        return [
            truth.prompt for truth in play(LiveOptions.headlines(seed=777, decisions=count)).truths
        ]
    settings = load_settings({"benchmark.runs": count}, ambient=False)
    prompts: dict[Prompt, None] = {}
    for spec in scenario_episodes(settings.benchmark, settings.rules, "generation", case):
        episode = SimulatedEpisode(spec)
        while not episode.done and len(prompts) < count:
            prompts[episode.prompt()] = None
            episode.play(episode.baseline("oracle"))
    return list(prompts)


def timed(args: argparse.Namespace, prompts: list[Prompt], dtype: str) -> tuple[float, list[Reply]]:
    """Return the seconds that the replies take in one type, and the replies."""
    model = LocalModel(args.model, HardwareSettings(dtype=dtype), args.batch_size)
    adapter = "trained" if args.adapter else None
    if adapter:
        model.load(adapter, args.adapter)
    model.answer(adapter, prompts[:1], Sampling(2))  # The weights are read from disk.
    model.drafters.clear()
    started = time.perf_counter()
    replies = model.answer(adapter, prompts, Sampling(args.max_tokens))
    return time.perf_counter() - started, list(replies)


def compare(args: argparse.Namespace, case: str) -> dict:
    """Return each type's time, and how many of bfloat16's replies are the same as float32's."""
    prompts = prompts_of(case, args.decisions)
    seconds, replies = timed(args, prompts, "float32")
    result = {
        "replies": len(replies),
        "prompt_tokens": sum(len(reply.prompt) for reply in replies) / len(replies),
        "reply_tokens": sum(len(reply.tokens) for reply in replies) / len(replies),
        "float32_seconds": seconds,
    }
    if cpu_has_bfloat16():
        result["bfloat16_seconds"], rounded = timed(args, prompts, "bfloat16")
        pairs = zip(replies, rounded, strict=True)
        result["same_replies"] = sum(one.tokens == other.tokens for one, other in pairs)
    return result


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=load_settings(ambient=False).training.base_model)
    parser.add_argument("--adapter", type=Path)
    parser.add_argument("--decisions", type=int, default=96)
    parser.add_argument("--batch-size", type=int, default=64)
    parser.add_argument("--max-tokens", type=int, default=64)
    parser.add_argument("--cases", nargs="*", choices=CASES, default=CASES)
    parser.add_argument("--json", action="store_true")
    args = parser.parse_args()
    results = {case: compare(args, case) for case in args.cases}
    print(json.dumps(results, indent=None if args.json else 2))
