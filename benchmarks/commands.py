"""Time the commands and library calls that users wait for, beside another checkout.

    python benchmarks/commands.py OTHER_CHECKOUT [--large] [--rounds N]

Each checkout takes the same logs into a home of its own, and the two take turns at each step. A
step is a new process, as it is for a user, and its CPU time includes that of its children. The
best of the rounds is shown. `doctor` needs the default model's tokenizer.
"""

import argparse
import os
import resource
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

HERE = Path(__file__).parent.parent.resolve()
SIZES = {
    "small": ("--hours=3", "--agents=16", "--decisions=2000", "--prompts=full"),
    "large": ("--hours=24", "--agents=1000", "--decisions=48000"),
}
"""Simulated logs: some 500 trajectories, and a day of short prompts, two an agent an hour."""
IDLE = "--last-window=2000-01-01T00:00"
"""No window is so old, so a run has nothing to train on."""
READ_ALL = """
import asyncio, babylon_rl

async def main():
    async with babylon_rl.open_store(babylon_rl.load_settings()) as store:
        async for _ in babylon_rl.{}(store):
            pass

asyncio.run(main())
"""


def command(*words):
    return ["-m", "babylon_rl", *words]


STEPS = {
    "--version": command("--version"),
    "--help": command("--help"),
    "ingest": command("ingest", "../logs"),
    "ingest, nothing new": command("ingest", "../logs"),
    "score": command("score"),
    "score, nothing new": command("score"),
    "status": command("status"),
    "models": command("models"),
    "watch": command("watch"),
    "doctor": command("doctor", "../logs"),
    "run, nothing to do, first": command("run", "../logs", IDLE),
    "run, nothing to do": command("run", "../logs", IDLE),
    "load_settings()": ["-c", "import babylon_rl; babylon_rl.load_settings()"],
    "read_trajectories()": ["-c", READ_ALL.format("read_trajectories")],
    "read_scores()": ["-c", READ_ALL.format("read_scores")],
}


def timed(checkout, arguments, folder):
    """Run Python on a checkout's code, and return the seconds of wall time and of CPU time."""
    theirs = ("BABYLON_RL_", "PREFECT_", "DATABASE_URL")  # They could name a real home or server.
    env = {name: value for name, value in os.environ.items() if not name.startswith(theirs)}
    env["PYTHONPATH"] = str(checkout)
    started, used = time.perf_counter(), cpu_of_children()
    done = subprocess.run([sys.executable, *arguments], cwd=folder, env=env, capture_output=True)
    if done.returncode:
        sys.exit(f"{arguments} failed in {checkout}:\n{(done.stdout + done.stderr).decode()}")
    return time.perf_counter() - started, cpu_of_children() - used


def cpu_of_children():
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def compare(other, size, rounds):
    times = defaultdict(list)
    with tempfile.TemporaryDirectory() as scratch:
        timed(HERE, command("generate", "logs", "--shape=live", *SIZES[size]), scratch)
        for _ in range(rounds):
            folders = [(tempfile.mkdtemp(dir=scratch), checkout) for checkout in (HERE, other)]
            for step, arguments in STEPS.items():
                for side, (folder, checkout) in enumerate(folders):
                    times[step, side].append(timed(checkout, arguments, folder))
    print(f"| A {size} home | Wall, s | Other's | Ratio | CPU, s | Other's | Ratio |")
    print("|---|--:|--:|--:|--:|--:|--:|")
    for step in STEPS:
        ours, theirs = (map(min, zip(*times[step, side], strict=True)) for side in (0, 1))
        cells = [f"{a:.2f} | {b:.2f} | {a / b:.2f}" for a, b in zip(ours, theirs, strict=True)]
        print(f"| `{step}` | {' | '.join(cells)} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("other", type=Path, help="the checkout to compare this one with")
    parser.add_argument("--large", action="store_true", help="also time a day of 1,000 agents")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    other = options.other.resolve()
    for checkout in (HERE, other):  # As an installed package is.
        timed(checkout, ["-m", "compileall", "-q", "babylon_rl", "flows", "tasks"], checkout)
    for size in SIZES if options.large else ["small"]:
        compare(other, size, options.rounds)


if __name__ == "__main__":
    main()
