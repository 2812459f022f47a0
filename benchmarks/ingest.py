"""Time the whole `babylon-rl ingest` command beside a plain standard-library pass, in one run.

The command runs all four stages, from reading to grouping by window, and each run is checked to
have left every trajectory in a window.

The plain pass only parses each file, hashes a sorted dump and copies the file, on one core. The
files are written first, so both sides read from the page cache. Memory is the peak of the sum of
the command's and its workers' proportional set sizes.
"""

import argparse
import asyncio
import hashlib
import json
import os
import random
import shutil
import sqlite3
import subprocess
import sys
import tempfile
import time
from contextlib import closing, suppress
from pathlib import Path

import psutil

sys.path.insert(0, str(Path(__file__).parent.parent))
from tests import game_database, records, services

STEPS = 3
_GROUPED_AND_STORED = "SELECT sum(trajectories), (SELECT count(*) FROM trajectories) FROM windows"


class Prose:
    """Text that compresses about as well as real prompts do."""

    def __init__(self) -> None:
        rng = random.Random(0)
        letters = "eeeettaaooiinnsshhrrdlcumwfgypbvk"
        words = ["".join(rng.choices(letters, k=rng.randint(2, 9))) for _ in range(3000)]
        weights = [1 / rank for rank in range(1, len(words) + 1)]
        lines = (" ".join(rng.choices(words, weights, k=12)) for _ in range(30_000))
        self.text = "\n".join(lines)

    def __call__(self, rng: random.Random, length: int) -> str:
        start = rng.randrange(len(self.text) - length)
        return self.text[start : start + length]


def trajectory(number: int, prose: Prose) -> dict:
    """As the game's: a persona of 900 characters, and prompts whose first half stays the same."""
    rng = random.Random(number)
    persona, standing = prose(rng, 900), prose(rng, 2300)
    steps = records.steps(number, STEPS)
    for step in steps:
        step["llmCalls"][0] |= {"systemPrompt": persona, "userPrompt": standing + prose(rng, 2400)}
    return records.row(number, steps)


def write_files(folder: Path, numbers: range, prose: Prose) -> None:
    for number in numbers:
        path = folder / f"batch_{number // 5000}" / "trajectories" / f"t{number}.json"
        records.put(path, records.recorded(trajectory(number, prose)))
    os.sync()


def plain_pass(source: Path, out: Path) -> float:
    out.mkdir()
    started, seen = time.perf_counter(), set()
    for path in source.rglob("*.json"):
        with path.open() as file:
            seen.add(hashlib.sha256(json.dumps(json.load(file), sort_keys=True).encode()).digest())
        shutil.copyfile(path, out / path.name)
    seconds = time.perf_counter() - started
    shutil.rmtree(out)
    os.sync()
    return seconds


def ingest(source: object, home: Path, accepted: int, watch: bool = False) -> tuple[float, float]:
    """Run the command, and return its time in seconds and, with `watch`, its peak memory in MB.

    Watching takes CPU time from the command.
    """
    command = [sys.executable, "-m", "babylon_rl", "ingest", str(source), "--home", home, "--json"]
    started, peak = time.perf_counter(), 0
    process = psutil.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL)
    while True:
        try:
            output, _ = process.communicate(timeout=0.5 if watch else None)
            break
        except subprocess.TimeoutExpired:
            with suppress(psutil.Error):
                tree = [process, *process.children(recursive=True)]
                peak = max(peak, sum(member.memory_full_info().pss for member in tree))
    seconds = time.perf_counter() - started
    if json.loads(output).get("accepted") != accepted:
        raise SystemExit(f"Expected {accepted} to be accepted: {output[:300]}")
    with closing(sqlite3.connect(home / "store.db")) as db:
        grouped, stored = db.execute(_GROUPED_AND_STORED).fetchone()
    if grouped != stored:
        raise SystemExit(f"Only {grouped} of {stored} trajectories are in a window.")
    return seconds, peak / 1e6


def postgres_rate(rows: int, scratch: Path, prose: Prose) -> float:
    with services.postgres() as server:
        url = asyncio.run(server.new_database())
        asyncio.run(game_database.create(url))
        asyncio.run(game_database.insert(url, [trajectory(n, prose) for n in range(rows)]))
        return rows / ingest(url, scratch / "from-postgres", rows)[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--files", type=int, default=20_000)
    parser.add_argument("--large", type=int, default=100_000, help="0 leaves that run out")
    parser.add_argument("--rows", type=int, default=10_000, help="0 leaves PostgreSQL out")
    parser.add_argument("--json", action="store_true")
    args = parser.parse_args()

    prose = Prose()
    with tempfile.TemporaryDirectory() as folder:
        scratch, source = Path(folder), Path(folder, "logs")
        write_files(source, range(args.files), prose)
        rounds = [
            (plain_pass(source, scratch / "copy"), ingest(source, scratch / f"{n}", args.files)[0])
            for n in range(3)
        ]
        plain, ours = map(min, zip(*rounds, strict=True))
        results = {
            "file_kb": next(source.rglob("*.json")).stat().st_size / 1e3,
            "plain_files_per_second": args.files / plain,
            "files_per_second": args.files / ours,
            "speedup": plain / ours,
        }
        if args.large:
            write_files(source, range(args.files, args.large), prose)
            first, memory = ingest(source, scratch / "large", args.large, watch=True)
            again, _ = ingest(source, scratch / "large", 0)
            results |= {
                "large_files_per_second": args.large / first,
                "large_time_per_file_ratio": (first / args.large) / (ours / args.files),
                "large_peak_mb": memory,
                "unchanged_speedup": first / again,
            }
        if args.rows:
            results["postgres_rows_per_second"] = postgres_rate(args.rows, scratch, prose)
    lines = (f"{name:28}{value:10,.2f}" for name, value in results.items())
    print(json.dumps(results, indent=2) if args.json else "\n".join(lines))


if __name__ == "__main__":
    main()
