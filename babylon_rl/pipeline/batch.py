"""A saved batch as the trainer gets it: text, and advantages on one scale."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, groupby
from typing import Any

from babylon_rl.envs.recorded import RecordedCall, recorded_calls
from babylon_rl.game.chat import Prompt
from babylon_rl.game.venues import venue_of
from babylon_rl.ingestion.calls import digest_of
from babylon_rl.ingestion.catalogue import load_trajectories
from babylon_rl.ingestion.schema import LLMCall
from babylon_rl.settings import Settings
from babylon_rl.store.batches import BatchMember, read_members
from babylon_rl.store.call_links import served_tokens
from babylon_rl.store.database import Store
from babylon_rl.training.samples import LoggedReply, LoggedTrajectory, ServedTokens

_ENOUGH_TO_TELL = 20
"""Decisions of one size of stake, below which their spread is mostly luck."""
_MOST_EVENING = 10
_MOST_SPREAD = 10
"""No group's advantages count for more than this many times those of the upper quartile's."""


@dataclass
class _Weighted:
    """A decision that has an advantage."""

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
    trained = _with_outliers_tamed(rows)
    scales = _scales(list(chain.from_iterable(trained.values())), settings.training.even_stakes)

    def episode(key: str) -> LoggedTrajectory:
        exchanges = []
        recorded = recorded_calls(loaded[key], settings.rules, settings.ingest.min_call_chars)
        at_venues = {call.place: call for call in recorded if call.prompt.board}
        for decision in trained[key]:
            step, index = decision.place
            call = loaded[key].steps[step].llm_calls[index]
            if tokens := served.get((key, digest_of(call))):
                call = call.model_copy(update=vars(tokens))
            advantage = decision.advantage / scales[_size(decision)]
            prompt, reply = Prompt(call.system_prompt, call.user_prompt), call.response
            if at_venue := at_venues.get(decision.place):
                prompt, reply = at_venue.prompt, _reply_of(at_venue, decision.order)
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
    """Return the reply that asks for what was scored. Each order has an advantage of its own."""
    if order is None or call.intent is None:
        return call.reply.text
    return venue_of(call.board).write_orders(call.intent.orders[order : order + 1], "")


def _weighted(row: BatchMember) -> Iterator[_Weighted]:
    for place, alike in groupby(row.decisions, lambda decision: decision.place):
        orders = list(alike)
        for number, it in enumerate(orders):
            if it.advantage is not None:
                yield _Weighted(place, it.stake, it.advantage, number if len(orders) > 1 else None)


def _with_outliers_tamed(rows: Sequence[BatchMember]) -> dict[str, list[_Weighted]]:
    """Return each trajectory's decisions that have an advantage, with wild groups scaled down.

    One scale divides the whole batch, so a single reward of a billion would silence the rest.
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
            decision.advantage *= min(1, _MOST_SPREAD * usual / spread)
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
    """The divisor for each size of stake. A group's own spread would turn luck into confidence.

    The loss learns mostly from winners, and a larger stake has larger winners even with no edge.
    So with `even_stakes` each size is brought to one spread, and only its record sets it apart.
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
            scales[size] = max(_spread(by_size[size]), scales[size] / _MOST_EVENING)
    return scales


def _size(decision: _Weighted) -> int | None:
    """Stakes within a factor of two are one size."""
    return round(math.log2(decision.stake)) if 0 < decision.stake < math.inf else None


def _spread(advantages: Sequence[float]) -> float:
    return math.hypot(*advantages) / math.sqrt(len(advantages) or 1) or 1.0
