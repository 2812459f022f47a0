"""Time generation on a CPU beside the token-by-token loop on transformers' cache, in one run.

Both answer the same prompts of the gate's scenarios, read them as one prefix tree, and must give
the same replies. The case that matters is an adapter that writes compact JSON, such as the demo's:

    benchmarks/generation.py --adapter .babylon-rl-demo/models/v1.0.0-*

`compact` and `full` are greedy, as the gate is. `groups` samples eight replies to each full prompt,
as online training does.
"""

import argparse
import json
import time
from pathlib import Path
from unittest.mock import patch

from babylon_rl import load_settings
from babylon_rl.envs.episodes import SimulatedEpisode, scenario_episodes
from babylon_rl.game.chat import Prompt, Reply
from babylon_rl.models import generation
from babylon_rl.models.chat import Sampling
from babylon_rl.models.kv_cache import PaddedCache
from babylon_rl.models.local import LocalModel

GROUP = 8


def distinct_prompts(form: str, count: int) -> list[Prompt]:
    """Return the prompts that the oracle meets in the gate's scenarios."""
    settings = load_settings({"benchmark.runs": count}, ambient=False)
    prompts: dict[Prompt, None] = {}
    for spec in scenario_episodes(settings.benchmark, settings.rules, "generation", form):
        episode = SimulatedEpisode(spec)
        while not episode.done and len(prompts) < count:
            prompts[episode.prompt()] = None
            episode.play(episode.baseline("oracle"))
    return list(prompts)


def timed(
    model: LocalModel, adapter: str | None, prompts: list[Prompt], sampling: Sampling
) -> tuple[list[Reply], dict]:
    """Answer the prompts with nothing yet to draft from, and count the passes after the first."""
    model.drafters.clear()
    step = generation.GenerationBatch.step
    with patch.object(
        generation.GenerationBatch, "step", autospec=True, side_effect=step
    ) as counted:
        started, cpu_started = time.perf_counter(), time.process_time()
        replies = model.answer(adapter, prompts, sampling)
        return replies, {
            "seconds": time.perf_counter() - started,
            "cpu_seconds": time.process_time() - cpu_started,
            "passes": counted.call_count,
        }


def compare(
    model: LocalModel, adapter: str | None, prompts: list[Prompt], sampling: Sampling
) -> dict:
    replies, ours = timed(model, adapter, prompts, sampling)
    with patch.object(generation, "cache_for", PaddedCache):
        plain_replies, plain = timed(model, adapter, prompts, sampling)
    pairs = zip(replies, plain_replies, strict=True)
    return {
        "replies": len(replies),
        "same_replies": sum(reply.tokens == plain_reply.tokens for reply, plain_reply in pairs),
        "prompt_tokens": sum(len(reply.prompt) for reply in replies) / len(replies),
        "reply_tokens": sum(len(reply.tokens) for reply in replies) / len(replies),
        "ours": ours,
        "token_by_token": plain,
        "speed_up": plain["seconds"] / ours["seconds"],
        "cpu_speed_up": plain["cpu_seconds"] / ours["cpu_seconds"],
    }


def main(args: argparse.Namespace) -> dict:
    settings = load_settings(ambient=False)
    model = LocalModel(
        args.model or settings.training.base_model, settings.hardware, args.batch_size
    )
    adapter = "trained" if args.adapter else None
    if args.adapter:
        model.load("trained", args.adapter)
    greedy, sampled = Sampling(args.max_tokens), Sampling(args.max_tokens, temperature=1, seed=0)
    full = distinct_prompts("full", args.decisions)
    cases = {
        "compact": (distinct_prompts("compact", args.decisions), greedy),
        "full": (full, greedy),
        "groups": (full[: max(args.decisions // GROUP, 1)] * GROUP, sampled),
    }
    model.answer(adapter, cases["compact"][0][:1], Sampling(2))  # The weights are read from disk.
    return {name: compare(model, adapter, *cases[name]) for name in args.cases or cases}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", help="by default, the base model of the profile `cpu`")
    parser.add_argument("--adapter", type=Path)
    parser.add_argument("--decisions", type=int, default=96)
    parser.add_argument("--batch-size", type=int, default=64)
    parser.add_argument("--max-tokens", type=int, default=64)
    parser.add_argument("--cases", nargs="*", choices=["compact", "full", "groups"])
    parser.add_argument("--json", action="store_true")
    args = parser.parse_args()
    print(json.dumps(main(args), indent=None if args.json else 2))
