"""The game's benchmark files, as worlds that `SimulatorEnv` plays by the game's own rules.

In a real one, every tick's `state` shows the final prices. So a tick's state is never shown:
perpetuals follow `priceHistory`, and a prediction market keeps its opening price.
"""

import math
from bisect import bisect_left
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic_core import from_json

from babylon_rl.errors import SourceError
from babylon_rl.game.actions import Side, positive
from babylon_rl.settings import BenchmarkSettings, GameRules
from babylon_rl.sim.world import News, Tick, World, WorldQuote, WorldRules

_POSTS_SHOWN = 10


@dataclass(frozen=True)
class Snapshot:
    """One of the game's benchmark files, as a world."""

    path: Path
    world: World
    optimal_actions: list[tuple[int, str, Side | None]]
    """Each one's tick, market and side. With no side, any trade that opens will do."""


def load_snapshots(settings: BenchmarkSettings, rules: GameRules) -> list[Snapshot]:
    """Read the file that `benchmark.snapshots` names, or every JSON file under that folder."""
    where = settings.snapshots
    paths = []
    if where:
        paths = sorted(where.rglob("*.json")) if where.is_dir() else [where]
    if not paths:
        raise SourceError("There is no snapshot. Set benchmark.snapshots to a file or a folder.")
    snapshots = []
    for path in paths:
        try:
            snapshot = from_json(path.read_text(encoding="utf-8-sig"))
            snapshots.append(_read(path, snapshot, settings.snapshot_ticks, rules))
        except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
            raise SourceError(
                f"Cannot use the snapshot {path}: {error!r}. It must be one of the game's "
                "benchmark files, with initialState, ticks and groundTruth."
            ) from error
    return snapshots


def _read(path: Path, snapshot: dict[str, Any], most_ticks: int, rules: GameRules) -> Snapshot:
    truth, ticks = snapshot["groundTruth"], snapshot["ticks"]
    outcomes = {str(key).upper(): bool(yes) for key, yes in truth.get("marketOutcomes", {}).items()}
    histories = {
        ticker.upper(): sorted((point["tick"], _price(point["price"])) for point in points)
        for ticker, points in truth.get("priceHistory", {}).items()
        if points
    }
    bets = _opening_bets(snapshot, outcomes)
    stride = math.ceil(len(ticks) / most_ticks)
    numbers = [tick["number"] for tick in ticks][::stride]
    posts = [
        (tick["number"], f"{event['data'].get('authorName')}: {event['data']['content']}")
        for tick in ticks
        for event in tick.get("events", [])
        if event["type"] == "post:created"
    ]
    played: list[Tick] = []
    for number in numbers:
        quotes = dict(bets)
        for ticker, history in histories.items():
            if past := [price for tick, price in history if tick <= number]:
                quotes[ticker] = WorldQuote(ticker, ticker, past[-1], is_prediction=False)
        feed = [text for tick, text in posts if tick <= number][-_POSTS_SHOWN:]
        in_turn = list(quotes)[len(played) % len(quotes)] if quotes else _nothing_to_trade()
        played.append(Tick(quotes, News(in_turn, "\n".join(feed) or "No news.", 0), {}))
    final = {ticker: history[-1][1] for ticker, history in histories.items()}
    final |= {market: float(yes) for market, yes in outcomes.items()}
    best = []
    for action in truth.get("optimalActions", []):
        if (market := str(action["target"]).upper()) in final:
            side = {True: Side.BUY_YES, False: Side.BUY_NO, None: None}[outcomes.get(market)]
            best.append((min(bisect_left(numbers, action["tick"]), len(numbers) - 1), market, side))
    world = World(WorldRules(len(played), bankroll=10_000, game=rules), None, tuple(played), final)
    return Snapshot(path, world, best)


def _opening_bets(snapshot: dict[str, Any], outcomes: dict[str, bool]) -> dict[str, WorldQuote]:
    """Return each prediction market at its opening price.

    An opening price that equals the last may itself have been overwritten, so it becomes 50%.
    """
    last_state = snapshot["ticks"][-1].get("state", {})
    last = {
        listed["id"]: listed.get("yesPrice") for listed in last_state.get("predictionMarkets", [])
    }
    quotes = {}
    for listed in snapshot["initialState"].get("predictionMarkets", []):
        if (market := str(listed["id"]).upper()) in outcomes:
            price = listed["yesPrice"]
            is_sound = 0 < price < 1 and price != last.get(listed["id"])
            quotes[market] = WorldQuote(
                market, listed["question"], price if is_sound else 0.5, True
            )
    return quotes


def _price(value: Any) -> float:
    if (price := positive(value)) is None:
        raise ValueError(f"{value!r} is not a price")
    return price


def _nothing_to_trade() -> str:
    raise ValueError("no market in it has a price and an outcome")
