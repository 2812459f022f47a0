"""A saved batch, turned into what its objective learns from."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from datetime import datetime
from itertools import groupby

from babylon_rl.envs.bundles import RecordedPrompt, ReplayBundle, bundle
from babylon_rl.envs.loading import ReplayLoader
from babylon_rl.envs.replay import same_markets
from babylon_rl.ingestion.catalogue import load_trajectories
from babylon_rl.ingestion.windows import Window
from babylon_rl.pipeline.batch import load_batch
from babylon_rl.pipeline.holdout import cut_after
from babylon_rl.rewards.archetypes import load_archetype
from babylon_rl.settings import DEFAULT_ARCHETYPE, Settings
from babylon_rl.store.batches import BatchMember, get_batch, read_members
from babylon_rl.store.database import Store
from babylon_rl.store.unseen import SeenInTraining, save_seen, seen_in_batches
from babylon_rl.store.versions import ancestry
from babylon_rl.training.action_lists import ActionList, ActionLister
from babylon_rl.training.dataset import TrainingData
from babylon_rl.training.objectives import ObjectiveName, choose_objective
from babylon_rl.training.samples import LoggedReply
from babylon_rl.training.validation import limit_repeats, split_by_market

_REVISITED = 32
"""The most trajectories of the parent's that are read again. Each shows many markets."""


async def load_training_data(store: Store, settings: Settings, batch_id: int) -> TrainingData:
    """Read a batch, choose its objective, and return the data in the form that it needs."""
    async with store.read() as db:
        members = await read_members(db, batch_id)
    decisions = [decision for member in members for decision in member.decisions]
    objective = choose_objective(settings.training.objective, decisions)
    if objective is ObjectiveName.TAPERED:
        return TrainingData(groups=await load_batch(store, settings, batch_id))
    prompts = await _logged_prompts(store, settings, members)
    if objective is ObjectiveName.IMITATION:
        return _demonstrations(prompts)
    seen, earlier = await _inheritance(store, batch_id)
    revisited = await _logged_prompts(store, settings, earlier)
    readable = [prompt for prompt in (*revisited, *prompts) if _shows_its_markets(prompt)]
    lister = _lister(readable, settings)
    lists = [
        lister.list_actions(prompt)._replace(number=number)
        for number, prompt in enumerate(readable)
    ]
    last_hour = max(filter(None, (seen.last_hour, *(it.hour for it in members))), default=None)
    lists = _known_by(last_hour and await cut_after(store, settings, last_hour), lists, readable)
    lists = _with_prices_joined(lists, readable)
    shown = {market for listed in lists for market in listed.markets}
    names = {name for cluster in seen.clusters for name in same_markets(cluster)}
    known = {market for market in shown if same_markets(market) & names}
    old = {member.key for member in earlier}
    lists = [listed for listed in lists if listed.origin not in old or listed.markets - known]
    # A judge, or a user's own reward, may have seen how a trajectory's trades ended.
    shown |= {it.market for row in members if row.opinions for it in row.decisions if it.market}
    shown |= {result.market for listed in lists for result in listed.results}
    await save_seen(store, batch_id, SeenInTraining(clusters=shown, last_hour=last_hour))
    causes = (
        prompt.env.call.board.unpriced for prompt in prompts if not _shows_its_markets(prompt)
    )
    data = TrainingData(objective=objective, skipped=Counter(map(str, causes)))
    share = settings.training.validation_share if settings.training.engine == "native" else 0
    trained, held_out = split_by_market(lists, share)
    trained = limit_repeats(trained, settings.training.seed)
    paid = [listed for listed in trained if listed.is_paid]
    if unpaid := len(trained) - len(paid):
        data.skipped["no_outcome"] = unpaid
    if objective is ObjectiveName.SAMPLED:
        data.replays = _replays(paid, readable, lister)
        data.validation_replays = _replays(held_out, readable, lister)
    else:
        data.action_lists, data.validation = paid, held_out
        data.known_markets = sorted(known)
    return data


async def _inheritance(store: Store, batch_id: int) -> tuple[SeenInTraining, list[BatchMember]]:
    """Return what the batch's parent has seen, and a sample of its last hour to look at again.

    That hour's perpetuals, and the markets that ended just after it, had no result then.
    """
    parent = (await get_batch(store, batch_id)).parent
    async with store.read() as db:
        batch_ids = await ancestry(db, parent)
        seen = await seen_in_batches(db, batch_ids)
        members = await read_members(db, batch_ids[0]) if parent else []
    last = [member for member in members if member.hour == seen.last_hour]
    return seen, last[:: math.ceil(len(last) / _REVISITED) or 1]


def _known_by(
    cut: datetime | None, lists: list[ActionList], prompts: Sequence[RecordedPrompt]
) -> list[ActionList]:
    """Hide each market with a result that came after the cut, unless that would leave none."""
    late = set()
    for listed, prompt in zip(lists, prompts, strict=True):
        for result in listed.results:
            known_at = prompt.env.known_at(result.quote.market, result.quote.is_prediction)
            if cut and known_at and known_at > cut:
                late.add(result.cluster)
    early = [listed.without(late) for listed in lists]
    return early if any(listed.markets for listed in early) else lists


def _with_prices_joined(
    lists: list[ActionList], prompts: Sequence[RecordedPrompt]
) -> list[ActionList]:
    """Make one cluster of the prices that were held at once, since their moves are mostly one."""
    spans = (
        (result.quote.due, prompts[listed.number].env.call.time, result.market)
        for listed in lists
        for result in listed.results
        if result.quote.due
    )
    joined: dict[str, str] = {}
    end, first = None, ""
    for due, start, market in sorted(spans):
        if market not in joined and not (end and start and start < end):
            end, first = due, market
        joined.setdefault(market, first)
    return [
        listed._replace(
            results=[it._replace(held_with=joined.get(it.market)) for it in listed.results]
        )
        for listed in lists
    ]


def _replays(
    lists: Sequence[ActionList], prompts: Sequence[RecordedPrompt], lister: ActionLister
) -> list[ReplayBundle]:
    """Bundle the prompts of these lists, each to be paid only on the markets that its list is."""
    replays = []
    for listed in lists:
        prompt = prompts[listed.number]
        bonus = lister.bounded_bonus(prompt, prompt.bonus)
        paid = frozenset(result.market for result in listed.results)
        replays.append(replace(prompt, bonus=bonus, paid_markets=paid))
    return bundle(replays)


async def _logged_prompts(
    store: Store, settings: Settings, members: Sequence[BatchMember]
) -> list[RecordedPrompt]:
    loader, prompts = ReplayLoader(settings.rewards, settings.rules, settings.ingest), []
    async with store.read() as db:
        for hour, rows in groupby(members, lambda member: member.hour):
            bonuses = {row.key: row.opinions.bonus if row.opinions else 0.0 for row in rows}
            loaded = await load_trajectories(db, list(bonuses))
            window = Window.containing(hour, settings.windows.hours) if hour else None
            envs = await loader.load(db, loaded, window)
            for key, bonus in bonuses.items():
                archetype = loaded[key].archetype
                prompts += [RecordedPrompt(env, key, bonus, archetype) for env in envs[key]]
    return prompts


def _demonstrations(prompts: Sequence[RecordedPrompt]) -> TrainingData:
    """Give each reply that the game carried out an advantage of 1, which makes it imitated."""
    refusals = Counter[str]()
    groups = []
    for origin, logged in groupby(prompts, lambda prompt: prompt.origin):
        exchanges = []
        for decision in (prompt.env.logged for prompt in logged):
            if decision.refusal:
                refusals[decision.refusal.value] += 1
            else:
                exchanges.append(LoggedReply(decision.prompt, decision.reply.text, 1.0, origin))
        groups.append([exchanges])
    return TrainingData(objective=ObjectiveName.IMITATION, groups=groups, skipped=refusals)


def _shows_its_markets(prompt: RecordedPrompt) -> bool:
    return prompt.env.has_quotes and bool(prompt.env.call.board.quotes)


def _lister(prompts: Sequence[RecordedPrompt], settings: Settings) -> ActionLister:
    training, rewards = settings.training, settings.rewards
    archetype = None
    if training.archetype != DEFAULT_ARCHETYPE:
        archetype = load_archetype(training.archetype, rewards.archetypes_file)
    return ActionLister(prompts, training, rewards, archetype)
