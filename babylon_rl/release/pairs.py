"""Settling a serving version's trades beside the upstream's replies, just as the gate would.

A pair is read when it is filed under its markets, and again when each of those has ended. So the
work follows the traffic, and not the time for which the version has served.
"""

from collections import Counter
from collections.abc import AsyncIterator, Mapping, Sequence, Set
from dataclasses import dataclass, replace
from datetime import datetime
from functools import partial
from itertools import chain, groupby
from typing import NamedTuple

from babylon_rl.envs.loading import ReplayLoader
from babylon_rl.envs.replay import PERPETUALS, ReplayEnv, perpetuals_of
from babylon_rl.evaluation.betting import Exposure
from babylon_rl.evaluation.clusters import Clusters
from babylon_rl.evaluation.eval_run import EvalRun
from babylon_rl.evaluation.replay import ReplayEpisode
from babylon_rl.evaluation.runner import EvalSet, baseline
from babylon_rl.evaluation.selection import as_recorded
from babylon_rl.game.actions import Trade
from babylon_rl.game.chat import Prompt, Reply
from babylon_rl.ingestion.values import storable
from babylon_rl.ingestion.windows import Window
from babylon_rl.progress import in_thread
from babylon_rl.settings import DEFAULT_ARCHETYPE, Settings
from babylon_rl.store.database import Store, pages
from babylon_rl.store.pairs import (
    NO_ORDER,
    Filing,
    LoggedAgent,
    StoredPair,
    file_pairs,
    logged_callers,
    newest_served_key,
    pairs_by_market,
    read_pairs,
    unfiled_pairs,
)

_PLAYERS = ("version", "upstream")
_PAIRS_AT_ONCE = 200


class SettledEvent(NamedTuple):
    """What a version gained over the upstream in one market, or in the markets of one event."""

    markets: Sequence[str]
    gain: Exposure
    pnl_gain: float
    settled: int
    unsettled: Counter[str]


@dataclass(kw_only=True)
class _PairEpisode(ReplayEpisode):
    """A pair, as one decision. A player who traded in a market that was not loaded waits."""

    trades: Mapping[str, tuple[str, Reply]]
    """By player, the market that its reply is filed under, and the reply."""

    def baseline(self, name: str) -> Reply:
        return self.trades[name][1] if name in self.trades else self.env.call.asking_for(None)


class Pairs:
    """A version's pairs in the store."""

    def __init__(self, store: Store, settings: Settings, version: str) -> None:
        self._store, self._version = store, version
        self._loader = ReplayLoader(settings.rewards, settings.rules, settings.ingest)
        self._risk_aversion = settings.training.risk_aversion
        self._key = ""
        """The trajectory whose market rows the pairs are settled by."""
        self._callers: Mapping[str, LoggedAgent] = {}

    async def settle(self) -> AsyncIterator[SettledEvent]:
        """Yield each event whose turn has come. The caller counts it, and closes its markets."""
        await self._file()
        async with self._store.read() as db:
            filed = await pairs_by_market(db, self._version)
            if not filed:
                return
            self._key, self._callers = await newest_served_key(db), await logged_callers(db)
        for markets in await self._ended(filed):
            episodes = await self._episodes({market: filed[market] for market in markets})
            yield await in_thread(self._play, markets, episodes)

    async def _file(self) -> None:
        async with self._store.read() as db:
            new = await unfiled_pairs(db, self._version)
        for page in pages(new, _PAIRS_AT_ONCE):
            filings = {pair.id: self._filing(pair) for pair in await self._read(page)}
            async with self._store.write() as db:
                await file_pairs(db, filings)

    def _filing(self, pair: StoredPair) -> Filing:
        env = self._loader.env_of(as_recorded(pair, self._loader.rules, {}))
        ours, theirs = (env.pay(reply) for reply in _replies(pair))
        waited = pair.reply != NO_ORDER and bool(ours.intent and ours.intent.action.ends_tick)
        markets = (_market_of(it.trade, env, pair.created_at) for it in (ours, theirs))
        return Filing(next(markets), next(markets), waited)

    async def _ended(self, filed: Mapping[str, Sequence[int]]) -> list[Sequence[str]]:
        """Return the markets that can be counted, by event, from their first and last pairs.

        One that has had no trade for `rewards.horizon_hours` is waited for no longer.
        """
        ends = {market: sorted({ids[0], ids[-1]}) for market, ids in filed.items()}
        options, clusters = self._loader.options, Clusters()
        filed_as, last_traded = {}, {}
        for episode in await self._episodes(ends):
            for name, reply in episode.trades.values():
                last_traded[name] = episode.time
                if market := episode.step(reply).market:
                    clusters.add(market)
                    filed_as[market.name] = name
        events = [{filed_as[name] for name in names} for names in clusters.take(options.now)]
        overdue = [
            [market]
            for market, time in last_traded.items()
            if time + options.horizon < options.now and not any(market in one for one in events)
        ]
        return [*overdue, *map(sorted, events)]

    async def _episodes(self, filed: Mapping[str, Sequence[int]]) -> list[_PairEpisode]:
        """Load the pairs that are listed under some markets, oldest first."""
        episodes: list[_PairEpisode] = []
        for page in pages(sorted(set(chain(*filed.values()))), _PAIRS_AT_ONCE):
            pairs = await self._read(page)
            for window, group in groupby(pairs, lambda pair: Window.containing(pair.created_at)):
                episodes += await self._load_window(window, list(group), filed.keys())
        return sorted(episodes, key=lambda episode: episode.time)

    async def _load_window(
        self, window: Window, pairs: Sequence[StoredPair], markets: Set[str]
    ) -> list[_PairEpisode]:
        loader = self._loader
        calls = [as_recorded(pair, loader.rules, self._callers) for pair in pairs]
        names = {name for pair in pairs for name, _ in _trades(pair, markets).values()}
        needed = {(name, True) for name in names}
        if any(name.startswith(PERPETUALS) for name in names):
            needed |= {market for call in calls for market in call.markets if not market[1]}
        async with self._store.read() as db:
            history = (await loader.histories(db, {self._key: needed}, window)).get(self._key)
        episodes = []
        for pair, call in zip(pairs, calls, strict=True):
            # A busy market has thousands of pairs, and their boards hold all that is paid by.
            lean = replace(call, prompt=Prompt("", "", call.prompt.board))
            env, trades = loader.env_of(lean, history).cut_down(), _trades(pair, markets)
            episodes.append(_PairEpisode("", env, DEFAULT_ARCHETYPE, window.start, trades=trades))
        return episodes

    def _play(self, markets: Sequence[str], episodes: Sequence[_PairEpisode]) -> SettledEvent:
        cases = [partial(replace, episode) for episode in episodes]
        evidence = EvalSet("replay", cases, [], [episode.time for episode in episodes])
        players = {name: baseline(name) for name in _PLAYERS}
        run = EvalRun(evidence, players, risk_aversion=self._risk_aversion)
        while not run.is_over:
            run.play_round()
        steps = [step for card in run.cards.values() for step in card.steps]
        cluster = tuple(sorted({step.cluster for step in steps if step.cluster}))
        return SettledEvent(
            markets=markets,
            gain=run.gain_in(cluster, *_PLAYERS),
            pnl_gain=run.pnl_in(cluster, "version") - run.pnl_in(cluster, "upstream"),
            settled=sum(step.cluster is not None for step in steps),
            unsettled=Counter(step.unsettled for step in steps if step.unsettled),
        )

    async def _read(self, ids: Sequence[int]) -> list[StoredPair]:
        async with self._store.read() as db:
            return await read_pairs(db, ids)


def _market_of(trade: Trade | None, env: ReplayEnv, time: datetime) -> str | None:
    """Name the market that a trade is filed under. An hour's perpetuals are one market."""
    if trade is None:
        return None
    if trade.side.is_prediction:
        return storable(trade.market.upper())
    return perpetuals_of(env.due(trade.market) or time)


def _trades(pair: StoredPair, markets: Set[str]) -> dict[str, tuple[str, Reply]]:
    sides = zip(_PLAYERS, (pair.market, pair.upstream_market), _replies(pair), strict=True)
    return {name: (market, reply) for name, market, reply in sides if market and market in markets}


def _replies(pair: StoredPair) -> tuple[Reply, Reply]:
    """Where the upstream was not asked, the version is held against not trading."""
    return Reply(pair.reply), Reply(pair.upstream_reply or "")
