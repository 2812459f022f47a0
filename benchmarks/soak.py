"""Play many hours, each with new rows in the game and a run of the flow. Does a run's cost grow?

Each run is a process of its own. It trains in that process, and is timed after its imports, so
that no fixed cost hides a growth. A batch is capped at one hour's trajectories.
"""

import argparse
import asyncio
import json
import resource
import time
from statistics import median

from rig import game_database, outcome, rig, run_the_flow

from babylon_rl.market.recorder import Recording, generate

WORLDS, AGENTS = 20, 12


def drive() -> None:
    import babylon_rl.flows.train
    import babylon_rl.online.rollouts  # noqa: F401
    from babylon_rl.jobs import launch, worker

    launch.run_ranks = lambda folder, *_: worker.work(folder)
    started, used = time.perf_counter(), time.process_time()
    result = run_the_flow()
    figures = {
        "seconds": time.perf_counter() - started,
        "cpu_seconds": time.process_time() - used,
        "peak_mb": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024,
    }
    print(json.dumps({"version": result.version, "outcome": result.outcome} | figures))


def main(hours: int) -> dict:
    with rig() as bench:
        generate(bench.folder / "logs", Recording(hours, AGENTS, WORLDS, outcomes=False))
        folders, runs = sorted((bench.folder / "logs").iterdir()), []
        worlds = [game_database.recorded_rows(folder) for folder in folders]
        capped = {"readiness.max_trajectories": WORLDS * AGENTS, "training.max_passes": 1}
        for hour in range(hours):
            rows = [row for one in worlds for row in one[hour * AGENTS : (hour + 1) * AGENTS]]
            if hour == 0:
                site = bench.new_site(rows, capped)
            else:
                asyncio.run(game_database.insert(site["database_url"], rows))
            runs.append(outcome(bench.start(__file__, site)))
            assert runs[-1], (site["home"] / "flow.log").read_text()[-4000:]
            print(json.dumps({"hour": hour + 1} | runs[-1]), flush=True)
    # The first hour has no live model to play against, and sets the store up.
    early, late = runs[1 : 1 + hours // 4], runs[-(hours // 4) :]
    return {
        f"{name}_late_over_early": median(one[name] for one in late)
        / median(one[name] for one in early)
        for name in ("seconds", "cpu_seconds", "peak_mb")
    } | {"models_trained": len({one["version"] for one in runs} - {None})}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--hours", type=int, default=48)
    parser.add_argument("--drive", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    drive() if args.drive else print(json.dumps(main(args.hours)))
