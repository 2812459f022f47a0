"""A saved batch, turned into what its objective learns from."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby

from babylon_rl.envs.bundles import RecordedPrompt, ReplayBundle, bundle
from babylon_rl.envs.loading import ReplayLoader
from babylon_rl.envs.replay import same_markets
from babylon_rl.ingestion.catalogue import load_trajectories
from babylon_rl.ingestion.windows import Window
from babylon_rl.pipeline.batch import load_batch
from babylon_rl.rewards.archetypes import load_archetype
from babylon_rl.settings import DEFAULT_ARCHETYPE, Settings
from babylon_rl.store.batches import BatchMember, get_batch, read_members, replace_decisions
from babylon_rl.store.database import Store
from babylon_rl.store.unseen import seen_in_training
from babylon_rl.training.action_lists import ActionList, ActionLister
from babylon_rl.training.dataset import TrainingData
from babylon_rl.training.objectives import ObjectiveName, choose_objective
from babylon_rl.training.samples import LoggedReply
from babylon_rl.training.validation import limit_repeats, split_by_market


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
    readable = [prompt for prompt in prompts if _shows_its_markets(prompt)]
    lister = _lister(readable, settings)
    lists = [
        lister.list_actions(prompt)._replace(number=number)
        for number, prompt in enumerate(readable)
    ]
    await _record_markets(store, batch_id, members, lists)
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
        data.known_markets = await _known_to_parent(store, batch_id, lists)
    return data


async def _known_to_parent(store: Store, batch_id: int, lists: Sequence[ActionList]) -> list[str]:
    """Return the markets of these lists whose results the batch's parent has been shown."""
    parent = (await get_batch(store, batch_id)).parent
    async with store.read() as db:
        seen = await seen_in_training(db, [parent] if parent else [])
    names = {name for cluster in seen.clusters for name in same_markets(cluster)}
    markets = {market for listed in lists for market in listed.markets}
    return sorted(market for market in markets if same_markets(market) & names)


def _replays(
    lists: Sequence[ActionList], prompts: Sequence[RecordedPrompt], lister: ActionLister
) -> list[ReplayBundle]:
    """Bundle the prompts of these lists, each to be paid only on the markets that its list is."""
    replays = []
    for listed in lists:
        prompt = prompts[listed.number]
        bonus = lister.bounded_bonus(prompt, prompt.bonus)
        replays.append(replace(prompt, bonus=bonus, paid_markets=frozenset(listed.markets)))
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


async def _record_markets(
    store: Store, batch_id: int, members: Sequence[BatchMember], lists: Sequence[ActionList]
) -> None:
    """Note every market whose result training sees, so that the gate never judges by one."""
    seen: dict[str, set[str]] = {}
    for listed in lists:
        seen.setdefault(listed.origin, set()).update(listed.markets)
    changes = {}
    for member in members:
        if markets := seen.get(member.key):
            first, *rest = member.decisions
            noted = first.model_copy(update={"listed_markets": sorted(markets)})
            changes[member.key] = [noted, *rest]
    await replace_decisions(store, batch_id, changes)
