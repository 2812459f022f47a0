"""Does the loop learn what the rewards say, and only that? Each case runs `babylon-rl run` whole.

true      Agents trade at random, and only episode P&L is logged. The model should be promoted.
shuffled  The same logs, with P&L shuffled among the trajectories. It should not be.
cue       702 three-step trajectories that owe nothing to the simulator. Profit follows the colour
          of a light 85% of the time. The adapter is loaded in plain PEFT and asked 100 new prompts.
game      Three random traders' logs in the live game's shape, where only hindsight has signal.
game-full The same with full prompts, which is seven times the work.
"""

import argparse
import json
import random
import subprocess
import sys
import tempfile
from datetime import timedelta
from pathlib import Path

from peft import AutoPeftModelForCausalLM
from transformers import AutoTokenizer

sys.path.insert(0, str(Path(__file__).parent.parent))
from tests import records

SYSTEM = "You are a trader in a market game. Answer in JSON only."
SIDES = {"blue": "buy_yes", "red": "buy_no"}


def command(*words: object) -> dict:
    arguments = [sys.executable, "-m", "babylon_rl", *map(str, words), "--json"]
    return json.loads(subprocess.run(arguments, stdout=subprocess.PIPE, check=True).stdout)


def run(folder: Path, seed: int, *flags: str) -> dict:
    home = ["--home", folder / "home", "--set", f"training.seed={seed}"]
    return command("run", folder / "logs", "--profile", "cpu", *home, *flags)


def random_traders(folder: Path, seed: int, *, shuffle: bool) -> dict:
    command("generate", folder / "logs", "--skill", 0, "--no-outcomes", "--seed", seed)
    if shuffle:
        files = {path: json.loads(path.read_text()) for path in sorted(folder.rglob("*.json"))}
        pnls = [record["trajectory"]["finalPnL"] for record in files.values()]
        random.Random(seed).shuffle(pnls)
        for (path, record), pnl in zip(files.items(), pnls, strict=True):
            record["trajectory"]["finalPnL"] = pnl
            records.put(path, record)
    result = run(folder, seed)
    return {key: result[key] for key in ("outcome", "reason", "pnl")} | {
        "second_run": run(folder, seed)["outcome"]
    }


def game(folder: Path, seed: int, prompts: str) -> dict:
    shape = ["--shape", "game", "--prompts", prompts, "--hours", 540, "--agents", 3, "--skill", 0]
    command("generate", folder / "logs", *shape, "--seed", seed)
    result = run(folder, seed, "--batch-size", "9", "--minutes", "600")
    return {key: result[key] for key in ("outcome", "reason", "pnl")}


def situation(rng: random.Random) -> tuple[str, str]:
    """A prompt, and the side that its cue points to."""
    colour, company = rng.choice(list(SIDES)), rng.choice(["Acme", "Bolt", "Core", "Dawn"])
    market = (
        f"Market m-{rng.randint(1, 9)}: Will {company} ship by June? YES {rng.randint(40, 60)}c"
    )
    return f"{market}\nThe signal light is {colour}.\nWhat do you do?", SIDES[colour]


def cue(folder: Path, seed: int) -> dict:
    rng = random.Random(seed)
    for hour in range(117):
        faced = [(*situation(rng), rng.random() < 0.85) for _ in range(3)]
        for agent in range(6):
            steps, pnl = records.steps(agent, 3), 0
            for step, (prompt, hinted, truthful) in zip(steps, faced, strict=True):
                side = rng.choice(list(SIDES.values()))
                reply = json.dumps({"action": "TRADE", "parameters": {"side": side, "amount": 10}})
                step["llmCalls"] = [
                    records.call(systemPrompt=SYSTEM, userPrompt=prompt, response=reply)
                ]
                pnl += 10 if (side == hinted) == truthful else -10
            row = records.row(agent, steps, records.START + timedelta(hours=hour), finalPnL=pnl)
            records.put(folder / f"logs/{hour}-{agent}.json", records.recorded(row))
    result = run(folder, seed)

    model = AutoPeftModelForCausalLM.from_pretrained(result["adapter_path"], dtype="float32")
    tokenizer = AutoTokenizer.from_pretrained(result["base_model"], padding_side="left")
    prompts, hints = zip(*(situation(rng) for _ in range(100)), strict=True)
    chats = [
        [{"role": "system", "content": SYSTEM}, {"role": "user", "content": one}] for one in prompts
    ]
    inputs = tokenizer.apply_chat_template(
        chats, add_generation_prompt=True, padding=True, return_tensors="pt"
    )
    output = model.generate(**inputs, max_new_tokens=32, do_sample=False)
    replies = tokenizer.batch_decode(output[:, inputs["input_ids"].shape[1] :])
    return {
        "follows_cue": sum(hint in reply for hint, reply in zip(hints, replies, strict=True)) / 100
    }


CASES = {
    "true": lambda folder, seed: random_traders(folder, seed, shuffle=False),
    "shuffled": lambda folder, seed: random_traders(folder, seed, shuffle=True),
    "cue": cue,
    "game": lambda folder, seed: game(folder, seed, "compact"),
    "game-full": lambda folder, seed: game(folder, seed, "full"),
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--case", action="append", choices=CASES, help="default: all")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    for name in args.case or CASES:
        with tempfile.TemporaryDirectory() as scratch:
            print(json.dumps({"case": name, **CASES[name](Path(scratch), args.seed)}), flush=True)
