"""Reading a saved batch: as logged replies with advantages, as prompts, or as lists of actions.

A *batch* is the trajectories that one training uses. Its *parent* is the version that it starts
from.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime
from functools import lru_cache
from itertools import chain, groupby
from typing import Any, NamedTuple

from babylon_rl.envs.loading import RecordedPrompt, ReplayLoader
from babylon_rl.envs.recorded import RecordedCall, recorded_calls
from babylon_rl.envs.replay import same_markets
from babylon_rl.game.venues import venue_of
from babylon_rl.ingestion.catalogue import digest_of, load_trajectories
from babylon_rl.ingestion.neutral import prompt_of, stated_in
from babylon_rl.ingestion.schema import LLMCall
from babylon_rl.ingestion.values import Window
from babylon_rl.rewards.reward import load_archetype
from babylon_rl.settings import DEFAULT_ARCHETYPE, Settings
from babylon_rl.store.database import Store
from babylon_rl.store.registry.calls import served_tokens
from babylon_rl.store.registry.versions import ancestry
from babylon_rl.store.scores.batches import (
    BatchMember,
    SeenInTraining,
    get_batch,
    read_members,
    save_seen,
    seen_in_batches,
)
from babylon_rl.training.action_lists import (
    ActionList,
    ActionLister,
    clip_outlier,
    limit_repeats,
    split_by_market,
)
from babylon_rl.training.objectives import Objective, find_objective
from babylon_rl.training.readiness import choose_objective, cut_after
from babylon_rl.training.samples import LoggedReply, LoggedTrajectory, ServedTokens

_ENOUGH_TO_TELL = 20
"""The fewest decisions with one size of stake whose spread of advantages is not mostly luck."""
_MAX_RESCALE = 10
_REVISITED = 32
"""The most trajectories of the parent's last hour that are read again. Each shows many markets."""


async def load_training_data(store: Store, settings: Settings, batch_id: int) -> Objective:
    """Return the objective that these settings and logs call for, with the batch as its data."""
    objective = find_objective(await choose_objective(store, settings))
    return await objective.load(store, settings, batch_id)


@dataclass
class _Weighted:
    """A decision's advantage and stake, with the step and call at which to find the decision."""

    place: tuple[int, int]
    stake: float
    advantage: float
    order: int | None
    """Which of its reply's orders it is, if that has several."""


async def load_batch(
    store: Store, settings: Settings, batch_id: int
) -> list[list[LoggedTrajectory]]:
    """Return a batch's logged replies with their advantages, in groups.

    Groups of one hour and scenario share prompts, so small ones are bundled for one step.
    """
    async with store.read() as db:
        rows = sorted(await read_members(db, batch_id), key=lambda row: (row.group_id, row.key))
        loaded = await load_trajectories(db, [row.key for row in rows])
        served = await served_tokens(db, list(loaded))
    trained = _clip_outliers(rows)
    scales = _scales(list(chain.from_iterable(trained.values())), settings.training.even_stakes)

    @lru_cache(maxsize=1)
    def recorded(key: str) -> dict[tuple[int, int], RecordedCall]:
        calls = recorded_calls(loaded[key], settings.rules, settings.ingest.min_call_chars)
        return {call.place: call for call in calls}

    def episode(key: str) -> LoggedTrajectory:
        exchanges = []
        for decision in trained[key]:
            step, index = decision.place
            call = loaded[key].steps[step].llm_calls[index]
            if tokens := served.get((key, digest_of(call))):
                call = call.model_copy(update=vars(tokens))
            advantage = decision.advantage / scales[_size(decision)]
            prompt, reply = prompt_of(call, settings.rules, stated_in(call)), call.response
            if prompt.board:  # At a venue, the reply is written again from its orders.
                reply = _reply_of(recorded(key)[decision.place], decision.order)
            logged = _logged(call) if reply == call.response else ServedTokens()
            exchanges.append(LoggedReply(prompt, reply, advantage, key, logged))
        return exchanges

    bundles = defaultdict[tuple[Any, ...], list[list[LoggedTrajectory]]](lambda: [[]])
    for _, members in groupby(rows, lambda row: row.group_id):
        group = list(members)
        of_hour = bundles[group[0].hour, group[0].scenario_id]
        if of_hour[-1] and len(of_hour[-1]) + len(group) > settings.rewards.max_group_size:
            of_hour.append([])
        of_hour[-1] += (episode(row.key) for row in group)
    return [bundle for of_hour in bundles.values() for bundle in of_hour]


def _reply_of(call: RecordedCall, order: int | None) -> str:
    """Return the logged reply, or a reply with only this order, which has its own advantage."""
    if order is None or call.intent is None:
        return call.reply.text
    return venue_of(call.board).write_orders(call.intent.orders[order : order + 1], "")


def _weighted(row: BatchMember) -> Iterator[_Weighted]:
    for place, alike in groupby(row.decisions, lambda decision: decision.place):
        orders = list(alike)
        for number, it in enumerate(orders):
            if it.advantage is not None:
                yield _Weighted(place, it.stake, it.advantage, number if len(orders) > 1 else None)


def _clip_outliers(rows: Sequence[BatchMember]) -> dict[str, list[_Weighted]]:
    """Return each trajectory's decisions that have an advantage, with wild groups scaled down.

    One scale divides the whole batch, so a single reward of a billion would silence the rest. The
    usual spread of a group is taken to be the upper quartile's.
    """
    trained = {row.key: list(_weighted(row)) for row in rows}
    by_group = defaultdict[str, list[_Weighted]](list)
    for row in rows:
        by_group[row.group_id] += trained[row.key]
    groups = [decisions for decisions in by_group.values() if decisions]
    spreads = [_spread([decision.advantage for decision in decisions]) for decisions in groups]
    usual = sorted(spreads)[3 * (len(spreads) - 1) // 4] if spreads else 1
    for decisions, spread in zip(groups, spreads, strict=True):
        for decision in decisions:
            decision.advantage *= clip_outlier(spread, usual) / spread
    return trained


def _logged(call: LLMCall) -> ServedTokens:
    def well_formed(values: Any, is_valid: Callable[[Any], bool]) -> tuple[Any, ...]:
        return tuple(values) if isinstance(values, list) and all(map(is_valid, values)) else ()

    return ServedTokens(
        well_formed(call.prompt_token_ids, lambda value: type(value) is int),
        well_formed(call.token_ids, lambda value: type(value) is int),
        well_formed(
            call.logprobs, lambda value: type(value) in (int, float) and -1000 < value <= 0
        ),
    )


def _scales(decisions: Sequence[_Weighted], even_stakes: bool) -> dict[int | None, float]:
    """Return what to divide advantages by, for each size of stake: by default the batch's spread.

    A group's own spread would turn luck into confidence. The loss learns mostly from winners, which
    are larger at larger stakes even with no edge, so `even_stakes` gives each size its own.
    """
    by_size = defaultdict[int | None, list[float]](list)
    for decision in decisions:
        by_size[_size(decision)].append(decision.advantage)
    scales = dict.fromkeys(by_size, _spread([decision.advantage for decision in decisions]))
    common = [
        size
        for size, advantages in by_size.items()
        if size is not None and len(advantages) >= _ENOUGH_TO_TELL
    ]
    if even_stakes and len(common) > 1:
        for size in common:
            scales[size] = max(_spread(by_size[size]), scales[size] / _MAX_RESCALE)
    return scales


def _size(decision: _Weighted) -> int | None:
    """Return the stake's size class, its rounded log to base 2, or None if it has no stake."""
    return round(math.log2(decision.stake)) if 0 < decision.stake < math.inf else None


def _spread(advantages: Sequence[float]) -> float:
    return math.hypot(*advantages) / math.sqrt(len(advantages) or 1) or 1.0


async def load_prompts(store: Store, settings: Settings, batch_id: int) -> list[RecordedPrompt]:
    """Return a batch's prompts, each with the environment that replays any reply to it."""
    async with store.read() as db:
        members = await read_members(db, batch_id)
    return await _logged_prompts(store, settings, members)


class ListedBatch(NamedTuple):
    """A batch as the actions that were possible at each prompt, and the results that are known."""

    trained: list[ActionList]
    held_out: list[ActionList]
    known_markets: set[str]
    """Those of its markets that the parent was trained on."""
    skipped: dict[str, int]
    prompts: list[RecordedPrompt]
    """The recorded prompts, indexed by `ActionList.number`."""
    lister: ActionLister


async def load_action_lists(store: Store, settings: Settings, batch_id: int) -> ListedBatch:
    """List each prompt's possible actions, and store the markets seen, for the gate to skip."""
    training, rewards = settings.training, settings.rewards
    async with store.read() as db:
        members = await read_members(db, batch_id)
    prompts = await _logged_prompts(store, settings, members)
    seen, earlier = await _inheritance(store, batch_id)
    revisited = await _logged_prompts(store, settings, earlier)
    readable = [prompt for prompt in (*revisited, *prompts) if _shows_its_markets(prompt)]
    archetype = None
    if training.archetype != DEFAULT_ARCHETYPE:
        archetype = load_archetype(training.archetype, rewards.archetypes_file)
    lister = ActionLister(readable, training, rewards, archetype)
    lists = [
        lister.list_actions(prompt)._replace(number=number)
        for number, prompt in enumerate(readable)
    ]
    last_hour = max(filter(None, (seen.last_hour, *(it.hour for it in members))), default=None)
    if last_hour and (cut := await cut_after(store, settings, last_hour)):
        lists, last_hour = _known_by(cut, last_hour, lists, readable, earlier)
    lists = _with_prices_joined(lists, readable)
    shown = {market for listed in lists for market in listed.markets}
    names = {name for cluster in seen.clusters for name in same_markets(cluster)}
    known = {market for market in shown if same_markets(market) & names}
    old = {member.key for member in earlier}
    lists = [listed for listed in lists if listed.origin not in old or listed.markets - known]
    # A judge, or a user's own reward, may have seen how a trajectory's trades ended.
    judged = (row for row in members if row.opinions and row.opinions.bonus)
    shown |= {it.market for row in judged for it in row.decisions if it.market}
    shown |= {result.market for listed in lists for result in listed.results}
    await save_seen(store, batch_id, SeenInTraining(clusters=shown, last_hour=last_hour))

    unread = (it.env.call.board for it in prompts if not _shows_its_markets(it))
    skipped = Counter(str(board.unpriced) for board in unread)
    share = training.validation_share if training.engine == "native" else 0
    trained, held_out = split_by_market(lists, share)
    paid = [listed for listed in limit_repeats(trained, training.seed) if listed.is_paid]
    if unpaid := len(trained) - len(paid):
        skipped["no_outcome"] = unpaid
    return ListedBatch(paid, held_out, known, skipped, readable, lister)


async def _inheritance(store: Store, batch_id: int) -> tuple[SeenInTraining, list[BatchMember]]:
    """Return what the batch's parent has seen, and the trajectories of its batch to read again.

    Those are a sample of its last hour, whose perpetuals and open markets had no result then, and
    one for each market that was traded and whose result came after the parent's cut.
    """
    parent = (await get_batch(store, batch_id)).parent
    async with store.read() as db:
        batch_ids = await ancestry(db, parent)
        seen = await seen_in_batches(db, batch_ids)
        members = await read_members(db, batch_ids[0]) if parent else []
    last = [member for member in members if member.hour == seen.last_hour]
    traders = {made.market: member for member in members for made in member.decisions}
    again = {it.key for market, it in traders.items() if market and market not in seen.clusters}
    again |= {member.key for member in last[:: math.ceil(len(last) / _REVISITED) or 1]}
    return seen, [member for member in members if member.key in again]


def _known_by(
    cut: datetime,
    last_hour: datetime,
    lists: list[ActionList],
    prompts: Sequence[RecordedPrompt],
    revisited: Sequence[BatchMember],
) -> tuple[list[ActionList], datetime]:
    """Hide the results that came after the cut, and return the lists and training's last hour.

    If that would leave no result, or put one off a second time, the last hour moves up to the
    newest result instead. The gate's replay then begins after it.
    """
    put_off = {made.market for member in revisited for made in member.decisions}
    late: dict[str, datetime] = {}
    can_wait = True
    for listed, prompt in zip(lists, prompts, strict=True):
        for result in listed.results:
            known_at = prompt.env.known_at(result.quote.market, result.quote.is_prediction)
            if known_at and known_at > late.get(result.cluster, cut):
                late[result.cluster] = known_at
                can_wait &= result.market not in put_off
    early = [listed.without(late) for listed in lists]
    if not late or (can_wait and any(listed.markets for listed in early)):
        return early, last_hour
    return lists, Window.containing(max(late.values())).start


def _with_prices_joined(
    lists: list[ActionList], prompts: Sequence[RecordedPrompt]
) -> list[ActionList]:
    """Mark price bets that were open at the same time as one cluster, as they move together."""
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


def _shows_its_markets(prompt: RecordedPrompt) -> bool:
    return prompt.env.has_quotes and bool(prompt.env.call.board.quotes)
