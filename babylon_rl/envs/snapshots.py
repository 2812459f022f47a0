"""The game's benchmark files, as episodes of the simulator.

In a real one, every tick's `state` shows the final prices. So a tick's state is never shown:
perpetuals follow `priceHistory`, and a prediction market keeps its opening price.
"""

import math
from bisect import bisect_left
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from pydantic_core import from_json

from babylon_rl.errors import SourceError
from babylon_rl.game.actions import Side, positive
from babylon_rl.game.board import Quote
from babylon_rl.game.markets import Reserves
from babylon_rl.settings import BenchmarkSettings, GameRules
from babylon_rl.sim.episodes import Episode, episode_world
from babylon_rl.sim.live.books import Account, Market, Position
from babylon_rl.sim.live.exchange import Exchange
from babylon_rl.sim.live.perps import Perp
from babylon_rl.sim.live.scene import Scene, scene_without_news

_POSTS_SHOWN = 10
_BANKROLL = 10_000
_DEPTH = 1e12
"""A file has no pools or curves, so trades are paid at their quotes, as in a pool this deep."""


@dataclass(frozen=True)
class Snapshot:
    """One of the game's benchmark files, at the ticks that are played."""

    path: Path
    bets: dict[Quote, bool]
    """Each prediction market at its opening price, and whether YES won."""
    walks: dict[str, list[float]]
    """Each perpetual's price at every tick from the first that has one, and then at the end."""
    feeds: list[list[str]]
    optimal_actions: list[tuple[int, str, Side | None]]
    """Each one's tick, market and side. With no side, any trade that opens will do."""


class SnapshotEpisode(Episode):
    """An episode whose markets and news are a snapshot's."""

    def __init__(self, snapshot: Snapshot, rules: GameRules) -> None:
        self.snapshot = snapshot
        rules = rules.model_copy(update={"payout": "pool", "perp_fill": "quote"})
        exchange = Exchange(episode_world("", rules, len(snapshot.feeds), bankroll=_BANKROLL))
        start, crowd = exchange.start, Account("crowd", "crowd", 0)
        for quote, outcome in snapshot.bets.items():
            name, price = quote.market, quote.price
            reserves = Reserves(_DEPTH, _DEPTH).at_chance(price)
            market = Market(
                name, name, quote.title, price, price, outcome, reserves, start, exchange.end, rules
            )
            for yes in (True, False):
                market.positions[crowd.id, yes] = Position(crowd, yes, start, start, _DEPTH, 1)
            exchange.open[name] = market
        super().__init__(exchange)

    def draw(self) -> Scene:
        """Return every market that has a price by now, and the newest posts."""
        exchange = self.exchange
        for ticker, walk in self.snapshot.walks.items():
            if len(walk) == self.ticks - self.number + 1:
                exchange.perps[ticker] = Perp(
                    ticker, ticker, walk, range(0), exchange.now, self.rules
                )
        scene = scene_without_news(exchange, self.account, list(exchange.open.values()))
        in_turn = scene.board.quotes[self.number % len(scene.board.quotes)]
        return replace(scene, subject=in_turn, headlines=self.snapshot.feeds[self.number])


def load_snapshots(settings: BenchmarkSettings) -> list[Snapshot]:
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
            snapshots.append(_read(path, snapshot, settings.snapshot_ticks))
        except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
            raise SourceError(
                f"Cannot use the snapshot {path}: {error!r}. It must be one of the game's "
                "benchmark files, with initialState, ticks and groundTruth."
            ) from error
    return snapshots


def _read(path: Path, snapshot: dict[str, Any], most_ticks: int) -> Snapshot:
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
    feeds = [
        [text for tick, text in posts if tick <= number][-_POSTS_SHOWN:] or ["No news."]
        for number in numbers
    ]
    walks = {}
    for ticker, history in histories.items():
        so_far = ([price for tick, price in history if tick <= n] for n in (*numbers, math.inf))
        walks[ticker] = [prices[-1] for prices in so_far if prices]
    if not (bets or any(len(walk) > len(numbers) for walk in walks.values())):
        raise ValueError("no market in it has a price and an outcome")
    best = []
    for action in truth.get("optimalActions", []):
        if (market := str(action["target"]).upper()) in outcomes.keys() | walks.keys():
            side = {True: Side.BUY_YES, False: Side.BUY_NO, None: None}[outcomes.get(market)]
            best.append((min(bisect_left(numbers, action["tick"]), len(numbers) - 1), market, side))
    return Snapshot(path, bets, walks, feeds, best)


def _opening_bets(snapshot: dict[str, Any], outcomes: dict[str, bool]) -> dict[Quote, bool]:
    """Return each prediction market at its opening price, with its outcome.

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
            quotes[Quote(market, listed["question"], price if is_sound else 0.5, True)] = outcomes[
                market
            ]
    return quotes


def _price(value: Any) -> float:
    if (price := positive(value)) is None:
        raise ValueError(f"{value!r} is not a price")
    return price
