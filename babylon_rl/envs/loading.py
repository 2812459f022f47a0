"""Turning stored trajectories into replay environments."""

from collections.abc import Mapping, Set
from datetime import UTC, datetime, timedelta

from babylon_rl.envs.recorded import RecordedCall, recorded_calls
from babylon_rl.envs.replay import ReplayEnv, ReplayOptions
from babylon_rl.game.history import MarketHistory
from babylon_rl.ingestion.history import HistoryReader
from babylon_rl.ingestion.schema import Trajectory
from babylon_rl.ingestion.values import storable
from babylon_rl.ingestion.windows import Window
from babylon_rl.settings import GameRules, IngestSettings, RewardSettings
from babylon_rl.store.database import Connection


def replay_options(rewards: RewardSettings) -> ReplayOptions:
    """Return the options for paying recorded prompts, as of the present time."""
    horizon = timedelta(hours=rewards.horizon_hours)
    return ReplayOptions(horizon, rewards.default_bankroll, datetime.now(UTC))


class ReplayLoader:
    """Turns trajectories into replay environments, with the market history that the store has."""

    def __init__(self, rewards: RewardSettings, rules: GameRules, ingest: IngestSettings) -> None:
        self.rules = rules
        self.min_call_chars = ingest.min_call_chars
        self.options = replay_options(rewards)
        self._reader = HistoryReader(rules, self.options.horizon)

    async def load(
        self, db: Connection, trajectories: Mapping[str, Trajectory], window: Window | None
    ) -> dict[str, list[ReplayEnv]]:
        """Return an environment for each decision of one window's trajectories, by their keys."""
        calls = {key: self.calls_of(trajectory) for key, trajectory in trajectories.items()}
        markets = {
            key: {market for call in made for market in call.markets} for key, made in calls.items()
        }
        histories = await self.histories(db, markets, window)
        return {
            key: [self.env_of(call, histories.get(key)) for call in made]
            for key, made in calls.items()
        }

    def calls_of(self, trajectory: Trajectory) -> list[RecordedCall]:
        """List the calls in which a trajectory chose an action."""
        return recorded_calls(trajectory, self.rules, self.min_call_chars)

    async def histories(
        self, db: Connection, markets: Mapping[str, Set[tuple[str, bool]]], window: Window | None
    ) -> dict[str, MarketHistory]:
        """Return the history of each trajectory's markets, by its key, where one is stored."""
        if window is None:
            return {}
        # A reply can name anything as its market, even what a query cannot hold.
        wanted = {
            key: {(storable(market), is_prediction) for market, is_prediction in named}
            for key, named in markets.items()
        }
        return await self._reader.read(db, wanted, window)

    def env_of(self, call: RecordedCall, history: MarketHistory | None = None) -> ReplayEnv:
        """Make a call's environment. With no history it reads replies, and settles no trade."""
        return ReplayEnv(call, history or MarketHistory(), self.options)
