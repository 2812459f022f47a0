"""A replay loader that reads each market's rows once for a window."""

from collections import defaultdict
from collections.abc import Mapping, Set
from dataclasses import dataclass, field, replace

from babylon_rl.envs.loading import ReplayLoader
from babylon_rl.game.history import MarketHistory
from babylon_rl.ingestion.scopes import MarketScopes, worlds_of
from babylon_rl.ingestion.windows import Window
from babylon_rl.settings import GameRules, IngestSettings, RewardSettings
from babylon_rl.store.database import Connection


@dataclass
class _Loaded:
    """What has been read of one world. `markets` also holds those that it does not know."""

    history: MarketHistory | None = None
    markets: set[tuple[str, bool]] = field(default_factory=set)

    def add(self, more: MarketHistory) -> None:
        known = self.history or more
        self.history = replace(
            known, markets={**known.markets, **more.markets}, prices={**known.prices, **more.prices}
        )


class SharingLoader(ReplayLoader):
    """Lets the pages of one window share their markets' histories, until another window is asked.

    A busier window has both more pages and more rows for each market. Loading those for every page
    would make the cost grow with the square of its size.
    """

    def __init__(self, rewards: RewardSettings, rules: GameRules, ingest: IngestSettings) -> None:
        super().__init__(rewards, rules, ingest)
        self._window: Window | None = None
        self._loaded = defaultdict[MarketScopes, _Loaded](_Loaded)

    async def histories(
        self, db: Connection, markets: Mapping[str, Set[tuple[str, bool]]], window: Window | None
    ) -> dict[str, MarketHistory]:
        """Return by key a history that has each trajectory's markets, where one is stored."""
        if window != self._window:
            self._window = window
            self._loaded.clear()
        world_of = await worlds_of(db, list(markets)) if window else {}
        loaded = {key: self._loaded[world] for key, world in world_of.items()}
        missing = {
            key: markets[key] - known.markets
            for key, known in loaded.items()
            if known.history is None or not markets[key] <= known.markets
        }
        if missing:
            for key, history in (await super().histories(db, missing, window)).items():
                loaded[key].add(history)
                loaded[key].markets |= missing[key]
        return {key: known.history for key, known in loaded.items() if known.history}
