"""Choosing the recorded decisions to replay: unseen in training, and spread over the markets.

The choice looks at the markets that a prompt offers, and never at a reply or a result.
"""

import heapq
from collections import Counter
from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass, field, replace
from functools import partial

from babylon_rl.envs.loading import ReplayLoader
from babylon_rl.envs.replay import same_markets
from babylon_rl.evaluation.causes import UNREADABLE_PROMPT
from babylon_rl.evaluation.perpetuals import PriceMoves
from babylon_rl.evaluation.replay import ReplayEpisode
from babylon_rl.evaluation.runner import EvalSet, StepResult
from babylon_rl.evaluation.stored_replies import prompt_digest
from babylon_rl.game.actions import Side, Trade
from babylon_rl.game.chat import Reply
from babylon_rl.game.decision import MissingFact
from babylon_rl.game.replies import write_reply
from babylon_rl.ingestion.catalogue import load_trajectories
from babylon_rl.ingestion.windows import Window
from babylon_rl.settings import BenchmarkSettings
from babylon_rl.settings.plugins import Plugin
from babylon_rl.store.database import Connection, Store, pages
from babylon_rl.store.replies import StoredReply
from babylon_rl.store.unseen import UnseenHour, seen_in_training, unseen_hours

_FEWEST_FOR_AN_HOUR = 40
"""About 17 markets resolve in an hour, and each needs a few decisions to be traded at all."""
_CHOICE = 3
"""Up to this many decisions are looked at for each one that is taken."""
_LOADED_AT_ONCE = 50


@dataclass(frozen=True)
class EarlierRuns:
    """What earlier runs of a trial have done, which a later one need not do again."""

    answered: Mapping[str, StoredReply] = field(default_factory=dict)
    """The candidate's replies, by the digests of their prompts. Replaying these costs nothing."""
    counted: Set[str] = frozenset()


@dataclass(frozen=True)
class _Offer:
    """A decision, and the clusters in which a reply to it could be settled."""

    episode: ReplayEpisode
    clusters: frozenset[str]


async def replay_evidence(
    store: Store,
    loader: ReplayLoader,
    settings: BenchmarkSettings,
    versions: Sequence[str] = (),
    archetype: str | None = None,
    earlier: EarlierRuns | None = None,
) -> EvalSet:
    """Choose from the evaluation rows, and from the hours after the last that `versions` saw.

    It takes every decision that the candidate has answered, and up to `replay_decisions` more,
    from the oldest hour on.
    """
    oracle = Plugin("benchmark.oracle", settings.oracle) if settings.oracle else None
    async with store.read() as db:
        seen = await seen_in_training(db, versions)
        hours = await unseen_hours(db, seen.last_hour, archetype)
        trained_on = {name for cluster in seen.clusters for name in same_markets(cluster)}
        chooser = _Chooser(db, loader, trained_on, earlier or EarlierRuns())
        budget, complete_until = settings.replay_decisions, None
        for number, hour in enumerate(hours):
            if not budget and complete_until is None:
                complete_until = hour.hour
            share = max(budget // (len(hours) - number), _FEWEST_FOR_AN_HOUR)
            budget -= await chooser.choose_from(hour, share, budget)
    episodes = sorted(chooser.chosen, key=lambda episode: episode.time)
    return EvalSet(
        kind="replay",
        cases=[partial(replace, episode, oracle=oracle) for episode in episodes],
        baselines=["nothing", "random", "scripted", *(["oracle"] if oracle else [])],
        times=[episode.time for episode in episodes],
        complete_until=complete_until,
        available=len(chooser.coverage),
        skipped=chooser.skipped,
    )


class _Chooser:
    def __init__(
        self, db: Connection, loader: ReplayLoader, trained_on: Set[str], earlier: EarlierRuns
    ) -> None:
        self._db, self._loader = db, loader
        self._trained_on, self._earlier = trained_on, earlier
        self._answered_keys = {reply.key for reply in earlier.answered.values()}
        self._price_moves = PriceMoves()
        self.chosen: list[ReplayEpisode] = []
        self.coverage = Counter[str]()
        """For each cluster, the number of chosen decisions that offer it."""
        self.skipped = Counter[str]()

    async def choose_from(self, hour: UnseenHour, share: int, budget: int) -> int:
        """Fill an hour's share of the decisions, and return how many of them are new."""
        answered_keys = [key for key in hour.archetypes if key in self._answered_keys]
        other_keys = [key for key in hour.archetypes if key not in self._answered_keys]
        groups: dict[str, str] = {}
        already_chosen = len(self.chosen)
        offers = []
        for keys in pages(answered_keys):
            offers += self._offers(await self._load(hour, keys, groups))
        for keys in pages(other_keys, _LOADED_AT_ONCE):
            wanted = min(share - (len(self.chosen) - already_chosen), budget)
            if len(offers) >= _CHOICE * wanted:
                break
            found = self._offers(await self._load(hour, keys, groups))
            if not found:
                break
            offers += found
        wanted = min(share - (len(self.chosen) - already_chosen), budget)
        return self._take_best(offers, wanted)

    async def _load(
        self, hour: UnseenHour, keys: Sequence[str], groups: dict[str, str]
    ) -> list[ReplayEpisode]:
        """Load some of an hour's decisions. The first with perpetuals fill in its `groups`."""
        trajectories = await load_trajectories(self._db, keys)
        envs = await self._loader.load(self._db, trajectories, Window.containing(hour.hour))
        episodes = [
            ReplayEpisode(key, env, hour.archetypes[key], hour.hour, self._trained_on, groups)
            for key in keys
            for env in envs[key]
        ]
        if episodes and not groups:
            prices = episodes[0].env.history.prices
            self._price_moves.add(prices, until=hour.hour)
            leaders = self._price_moves.groups(list(prices))
            # A ticker with no known moves goes in the group with no name, as the first one does.
            first = min(leaders, default="")
            groups |= {ticker: "" if name == first else name for ticker, name in leaders.items()}
        return episodes

    def _offers(self, episodes: Sequence[ReplayEpisode]) -> list[_Offer]:
        """Take the answered decisions, and return the others that could add to the evidence."""
        offers = []
        probes: dict[tuple[str, str, bool], StepResult] = {}
        for episode in episodes:
            if not episode.env.has_quotes:
                self.skipped[UNREADABLE_PROMPT] += 1
                continue
            steps = _probe_markets(episode, probes)
            clusters = frozenset(step.cluster for step in steps if step.cluster)
            answered = self._earlier.answered
            if answered and prompt_digest(episode.prompt()) in answered:
                self._take(_Offer(episode, clusters))
            elif new_clusters := clusters - self._earlier.counted:
                offers.append(_Offer(episode, frozenset(new_clusters)))
            elif not steps and episode.env.history.source:  # Only the user's parser knows them.
                offers.append(_Offer(episode, clusters))
            elif not clusters:
                causes = (step.unsettled for step in steps if step.unsettled)
                self.skipped[next(causes, MissingFact.OUTCOME.value)] += 1
        return offers

    def _take_best(self, offers: Sequence[_Offer], wanted: int) -> int:
        """Take, one by one, the decision whose markets have been offered the least so far."""
        queue = [(-self._worth(offer), index) for index, offer in enumerate(offers)]
        heapq.heapify(queue)
        taken = 0
        while queue and taken < wanted:
            _, index = heapq.heappop(queue)
            entry = (-self._worth(offers[index]), index)
            if queue and entry > queue[0] and len(queue) >= wanted - taken:
                heapq.heappush(queue, entry)  # Its worth has fallen since it was queued.
            else:
                self._take(offers[index])
                taken += 1
        return taken

    def _worth(self, offer: _Offer) -> float:
        return sum(1 / (1 + self.coverage[cluster]) for cluster in sorted(offer.clusters))

    def _take(self, offer: _Offer) -> None:
        # Or each hour's market rows would all stay in memory, for the few decisions taken from it.
        self.chosen.append(replace(offer.episode, env=offer.episode.env.cut_down()))
        self.coverage.update(offer.clusters)


def _probe_markets(
    episode: ReplayEpisode, probes: dict[tuple[str, str, bool], StepResult]
) -> list[StepResult]:
    """Pay a small trade in each market on offer, to learn its cluster or why it has none."""
    call, steps = episode.env.call, []
    for market, is_prediction in sorted(call.markets):
        name = (episode.env.history.source, market, is_prediction)
        step = probes.get(name)
        if step is None:
            quote = call.board.quote(market, is_prediction)
            side = Side.OPEN_LONG
            if is_prediction:  # Buying the cheaper side cannot push the price past its limit.
                side = Side.BUY_NO if quote and quote.price > 0.5 else Side.BUY_YES
            trade = Trade(market, side, max(call.rules.min_stake, 1))
            step = replace(episode).step(Reply(write_reply(trade, "")))
            if step.decision.trade:  # A refusal says something of this prompt alone.
                probes[name] = step
        steps.append(step)
    return steps
