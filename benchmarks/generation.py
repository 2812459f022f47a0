"""Time evaluation's generation on a CPU beside the first release's, in one run.

Both answer the same prompts greedily, as the gate does. The first release is taken from git's
history, and computes in float32. Ours is timed in float32, where it must give the same replies, and
in bfloat16 where the CPU has that. It begins each case with no earlier reply to draft from. The
case that matters is an adapter that writes compact JSON, such as the demo's:

    benchmarks/generation.py --adapter .babylon-rl-demo/models/v1.0.0-*

`replay` has the demo's recorded prompts. `compact` and `full` have those of the gate's scenarios.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from babylon_rl import load_settings
from babylon_rl.envs.episodes import SimulatedEpisode, scenario_episodes
from babylon_rl.game.chat import Prompt
from babylon_rl.models.chat import Sampling
from babylon_rl.models.loading import cpu_has_bfloat16
from babylon_rl.models.local import LocalModel
from babylon_rl.settings import HardwareSettings
from babylon_rl.sim.live.options import LiveOptions
from babylon_rl.sim.live.play import play

FIRST_RELEASE = "57df825"
CASES = ["replay", "compact", "full"]
HERE = Path(__file__).resolve().parent


def prompts_of(case: str, count: int) -> list[Prompt]:
    """Return recorded prompts, or the distinct ones that the oracle meets in the scenarios."""
    if case == "replay":
        return [truth.prompt for truth in play(LiveOptions(seed=777, decisions=count)).truths]
    settings = load_settings({"benchmark.runs": count}, ambient=False)
    prompts: dict[Prompt, None] = {}
    for spec in scenario_episodes(settings.benchmark, settings.rules, "generation", case):
        episode = SimulatedEpisode(spec)
        while not episode.done and len(prompts) < count:
            prompts[episode.prompt()] = None
            episode.play(episode.baseline("oracle"))
    return list(prompts)


def first_release(args: argparse.Namespace, prompts: list[Prompt]) -> dict:
    """Return the first release's time, and the tokens of its replies."""
    request = vars(args) | {"prompts": [(prompt.system, prompt.user) for prompt in prompts]}
    archive = subprocess.check_output(["git", "archive", FIRST_RELEASE], cwd=HERE.parent)
    with tempfile.TemporaryDirectory() as copy:
        subprocess.run(["tar", "-xC", copy], input=archive, check=True)
        printed = subprocess.check_output(
            [sys.executable, HERE / "first_release.py"],
            input=json.dumps(request, default=str).encode(),
            env=os.environ | {"PYTHONPATH": copy},
        )
    return json.loads(printed)


def ours(args: argparse.Namespace, prompts: list[Prompt], dtype: str, released: dict) -> dict:
    """Return our time in one type, and how it and the replies compare with the first release's."""
    model = LocalModel(args.model, HardwareSettings(dtype=dtype), args.batch_size)
    adapter = "trained" if args.adapter else None
    if adapter:
        model.load(adapter, args.adapter)
    model.answer(adapter, prompts[:1], Sampling(2))  # The weights are read from disk.
    model.drafters.clear()
    started = time.perf_counter()
    replies = model.answer(adapter, prompts, Sampling(args.max_tokens))
    seconds = time.perf_counter() - started
    pairs = zip(replies, released["replies"], strict=True)
    return {
        "seconds": seconds,
        "speed_up": released["seconds"] / seconds,
        "same_replies": sum(list(reply.tokens) == tokens for reply, tokens in pairs),
        "prompt_tokens": sum(len(reply.prompt) for reply in replies) / len(replies),
        "reply_tokens": sum(len(reply.tokens) for reply in replies) / len(replies),
    }


def compare(args: argparse.Namespace, case: str) -> dict:
    prompts = prompts_of(case, args.decisions)
    released = first_release(args, prompts)
    dtypes = ["float32", "bfloat16"] if cpu_has_bfloat16() else ["float32"]
    return {
        "replies": len(prompts),
        "first_release_seconds": released["seconds"],
        **{dtype: ours(args, prompts, dtype, released) for dtype in dtypes},
    }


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
