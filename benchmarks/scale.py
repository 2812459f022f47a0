"""Time an hour's ingest, scoring, batch selection and `status` on a short and on a long history.

The simulator plays a thousand agents, with prompts at the live game's size, into the game's
PostgreSQL. The quarter of an hour before is taken in untimed, so that the hour also settles trades
that were left waiting. The gateway has served every call.

The history is one scored hour of compact prompts, copied in bulk to the hours before. It has a
lineage of 200 versions, whose newest is collecting evidence. `scale_history.py` makes it.

Memory is the peak resident size of our process, without PostgreSQL's. It fails if a ratio, the
memory or the stored share is over its limit. The simulator holds the tenfold hour in memory, which
takes over 21 GB, so give `--no-tenfold` on a smaller machine.
"""

import argparse
import asyncio
import json
import os
import subprocess
import sys
import tempfile
import time
from collections import Counter
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent))
from scale_history import VERSIONS, History, pass_over_records

from babylon_rl import Window, ingest, load_settings, open_store
from babylon_rl.ingestion.calls import call_digest
from babylon_rl.processes import collect_garbage_seldom
from babylon_rl.rewards.scoring import score
from babylon_rl.sim.live.options import LiveOptions
from babylon_rl.sim.live.output import write_database
from babylon_rl.sim.live.play import Play, play
from babylon_rl.store import compaction
from babylon_rl.store.database import Store
from babylon_rl.store.disk import disk_use
from babylon_rl.store.postgres import Postgres
from babylon_rl.store.served_calls import ServedCall, add_calls
from tests import game_database, services

HOUR = timedelta(hours=1)
AGENTS = 1000
STORES = ["sqlite", "postgres"]
LIMITS = {
    "time_ratio": 1.5,
    "memory_ratio": 1.5,
    "tenfold_time_ratio": 11,
    "tenfold_peak_mb": 500,
    "stored_share": 0.05,
}
_STEPS = {"full": 4.1, "compact": 1.78}
"""A little over the mean steps of a trajectory, so that a world has enough of them."""
_ONE_MARKET_ROW_IN = 4
"""The history keeps only some of its positions and reserves, or they would be most of the fill."""
_GAMES_INDEXES = """
    CREATE INDEX ON trajectories ("windowId"); CREATE INDEX ON "StockPrice" (timestamp)
"""
_FOR_A_QUICK_FILL = ("autovacuum = off", "max_wal_size = '20GB'", "full_page_writes = off")


@dataclass(frozen=True)
class Hours:
    """The timed hour with its number of trajectories, and the quarter of an hour before it."""

    before: Play
    timed: Play
    size: int


def play_world(seed: int, prompts: str, hours: float, size: int, end: datetime, **more) -> Play:
    """Play some hours, and keep at most `size` trajectories of each."""
    decisions = round(hours * size * _STEPS[prompts]) + 100
    options = LiveOptions(seed, hours, end, AGENTS, decisions, prompts, **more)
    played, taken, kept = play(options), Counter(), []
    for row in played.tables["trajectories"]:
        taken[row["windowId"]] += 1
        if taken[row["windowId"]] <= size:
            kept.append(row)
    for row in played.tables["StockPrice"]:
        row["id"] += f"-{seed}"
    return Play(played.tables | {"trajectories": kept, "Question": []}, played.truths)


def play_hours(size: int, timed: Window) -> Hours:
    """Return the rows that the game had written when the timed hour began, and those since."""
    played, cut = play_world(1, "full", 1.25, size, timed.end), timed.start
    before, after = {}, {}
    for name, rows in played.tables.items():
        before[name], after[name] = [], []
        for row in rows:
            written = row.get("startTime") or row.get("createdAt") or row["timestamp"]
            is_changed = written >= cut or (
                name in ("Market", "Position") and row["updatedAt"] >= cut
            )
            if is_changed:
                after[name].append(row)
            if written < cut and is_changed:
                still_open = {"resolved": False, "resolution": None} if name == "Market" else {}
                before[name].append(row | still_open | {"updatedAt": written})
            elif written < cut:
                before[name].append(row)
    return Hours(
        Play(before, [truth for truth in played.truths if truth.time < cut]),
        Play(after, [truth for truth in played.truths if truth.time >= cut]),
        size,
    )


async def publish(played: Play, game_url: str, store: Store) -> None:
    """Write rows to the game's tables, and note their calls as the gateway would have."""
    async with game_database.connect(game_url) as game:
        for name, rows in played.tables.items():
            if rows:
                key = next(iter(rows[0]))
                replaced = f'DELETE FROM "{name}" WHERE "{key}" = any($1)'
                await game.execute(replaced, [row[key] for row in rows])
                values = ([_naive(row[column]) for column in rows[0]] for row in rows)
                await game.copy_records_to_table(name, records=values, columns=list(rows[0]))
    await note_calls(played, store)


async def note_calls(played: Play, store: Store) -> None:
    facts = {"agent": "any", "archetype": "default", "version": "base", "fate": "answered"}
    served = [
        ServedCall(
            digest=call_digest(truth.prompt.system, truth.prompt.user, truth.reply),
            tokens=None,
            created_at=truth.time,
            **facts,
        )
        for truth in played.truths
    ]
    await add_calls(store, served)


def _naive(value: object) -> object:
    return value.replace(tzinfo=None) if isinstance(value, datetime) else value


@dataclass(frozen=True)
class Bench:
    """Measures hours on one kind of store."""

    server: services.Postgres
    kind: str
    window: Window
    hour_size: int
    """The trajectories in each hour of the history."""

    async def measure(self, history_size: int, hours: Hours, *, compacts: bool = False) -> dict:
        """Build a game and a store with this much history, and time an hour on top of it."""
        started = time.perf_counter()
        game_url = await self.server.new_database()
        store_url = await self.server.new_database() if self.kind == "postgres" else None
        with tempfile.TemporaryDirectory() as home:
            chosen = {"home": home, "database_url": game_url, "store_url": store_url}
            settings = load_settings(chosen, ambient=False)
            async with open_store(settings) as store:
                store.opened_with = settings
                await self._make_history(store, game_url, history_size)
                await publish(hours.before, game_url, store)
                await ingest(store, settings)
                await score(store, settings)
                for url in filter(None, (game_url, store_url)):
                    await game_database.execute(url, "VACUUM ANALYZE")  # As autovacuum would have.
                async with store.write() as db:
                    await pass_over_records(db, compaction.CURSOR)
                bytes_before = (await disk_use(store, 1)).store_bytes
                await publish(hours.timed, game_url, store)
                await game_database.execute(game_url, "CHECKPOINT")
                os.sync()
                set_up = time.perf_counter() - started
                measured = self._time_the_hour(chosen, history_size, hours)
                if compacts:
                    report = await compaction.compact_records(store)
                    measured["raw_kb"] = report.raw_bytes / report.records / 1e3
                    measured["stored_share"] = report.bytes_after / report.raw_bytes
                measured["store_mb"] = bytes_before / 1e6
                measured["set_up_seconds"] = set_up
        for url in filter(None, (game_url, store_url)):
            dropping = f"DROP DATABASE {url.rpartition('/')[2]} WITH (FORCE)"
            await game_database.execute(self.server.url("postgres"), dropping)
        print(f"{self.kind}, {hours.size:,} on {history_size:,}: {measured}", file=sys.stderr)
        return measured

    async def _make_history(self, store: Store, game_url: str, size: int) -> None:
        count, settings = size // self.hour_size, store.opened_with
        hours = [self.window.start - HOUR * age for age in range(count, 1, -1)]
        # It is old enough for none of its trades to be waiting still.
        original = hours[0] - timedelta(hours=settings.rewards.horizon_hours + 2)
        played = play_world(
            0, "compact", 1, self.hour_size, original + HOUR, open_markets=3, market_minutes=(5, 15)
        )
        prices = play_world(0, "full", 1, 1, original + HOUR).tables["StockPrice"]
        played.tables["StockPrice"] = [
            row for row in prices if row["timestamp"] in Window(original)
        ]
        for name in ("Position", "PredictionPriceHistory"):
            played.tables[name] = played.tables[name][::_ONE_MARKET_ROW_IN]
        rows = played.tables["trajectories"]
        rows += (
            row | {"id": f"x{n}", "trajectoryId": f"x{n}", "agentId": "x", "isTrainingData": False}
            for n, row in enumerate(rows[::50])
        )
        game = Postgres(game_url, "the game's URL")
        await write_database(played, game)
        await game_database.execute(game_url, _GAMES_INDEXES)
        await note_calls(played, store)
        await ingest(store, settings)
        await score(store, settings)
        await compaction.compact_records(store)
        history = History(original, hours)
        await history.fill_game(game)
        await history.fill_store(store, settings, game)

    def _time_the_hour(self, chosen: dict, history_size: int, hours: Hours) -> dict:
        env = {"BABYLON_RL_HOME": chosen["home"], "DATABASE_URL": chosen["database_url"]}
        if chosen["store_url"]:
            env["BABYLON_RL_STORE_URL"] = chosen["store_url"]
        command = [sys.executable, Path(__file__).with_name("scale_hour.py"), self.window.id]
        done = subprocess.run(command, env=os.environ | env, capture_output=True, check=False)
        if done.returncode:
            raise SystemExit(done.stderr.decode())
        hour = json.loads(done.stdout)
        status = hour["status"]
        played = len(hours.before.tables["trajectories"]) + hours.size
        found_and_due = {
            "accepted": (hour["ingest"]["accepted"], hours.size),
            "trajectories": (status["trajectories"], history_size + played),
            "unscored": (status["score_backlog"]["unscored"], 0),
            "has groups": (hour["score"] > 0, True),
            "parent": (hour["batch"]["parent"], f"v1.0.{VERSIONS - 2}"),
        }
        if wrong := {name: pair for name, pair in found_and_due.items() if pair[0] != pair[1]}:
            raise SystemExit(f"The hour did not do its work. Found, and expected: {wrong}")
        return {
            "seconds": sum(hour["seconds"].values()),
            "seconds_by_step": hour["seconds"],
            "peak_mb": max(hour["peak_mb"].values()),
            "peak_mb_after_step": hour["peak_mb"],
            "batch": hour["batch"]["trajectories"],
        }


async def run(server: services.Postgres, args: argparse.Namespace) -> dict:
    for setting in _FOR_A_QUICK_FILL:
        await game_database.execute(server.url("postgres"), f"ALTER SYSTEM SET {setting}")
    await game_database.execute(server.url("postgres"), "SELECT pg_reload_conf()")
    window = Window.containing(datetime.now(UTC)).previous(3)
    usual = play_hours(args.hour, window)
    tenfold = play_hours(10 * args.hour, window) if args.tenfold else None
    results = {}
    for kind in args.stores:
        bench = Bench(server, kind, window, args.hour)
        small = await bench.measure(args.small, usual, compacts=True)
        result = results[kind] = {"stored_share": small.pop("stored_share"), "small": small}
        if args.large:
            large = result["large"] = await bench.measure(args.large, usual)
            result["time_ratio"] = large["seconds"] / small["seconds"]
            result["memory_ratio"] = large["peak_mb"] / small["peak_mb"]
        if tenfold:
            busy = result["tenfold"] = await bench.measure(args.small, tenfold)
            result["tenfold_time_ratio"] = busy["seconds"] / small["seconds"]
            result["tenfold_peak_mb"] = busy["peak_mb"]
    worst = {
        name: max(result[name] for result in results.values()) for name in LIMITS if name in result
    }
    return worst | results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--hour", type=int, default=2000, help="the trajectories of an hour")
    parser.add_argument("--small", type=int, default=20_000, help="the short history")
    parser.add_argument("--large", type=int, default=2_000_000, help="0 leaves that run out")
    parser.add_argument("--tenfold", action=argparse.BooleanOptionalAction, default=True)
    parser.add_argument("--stores", nargs="+", choices=STORES, default=STORES)
    parser.add_argument("--json", action="store_true")
    args = parser.parse_args()

    collect_garbage_seldom()
    with services.postgres() as server:
        results = asyncio.run(run(server, args))
    worst = {name: results[name] for name in LIMITS if name in results}
    lines = (f"{name:20}{value:10,.3f}, at most {LIMITS[name]}" for name, value in worst.items())
    print(json.dumps(results, indent=2) if args.json else "\n".join(lines))
    if over := [name for name, value in worst.items() if value > LIMITS[name]]:
        sys.exit(f"Over the limit: {', '.join(over)}.")


if __name__ == "__main__":
    main()
