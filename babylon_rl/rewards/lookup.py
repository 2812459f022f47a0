"""Looking up stored scores. Nothing here scores or writes."""

from collections import Counter
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any

from babylon_rl.errors import SettingsError
from babylon_rl.game.causes import loss_warning
from babylon_rl.game.decision import TradeState
from babylon_rl.ingestion.markets.results import conflict_warning, describe_conflicts
from babylon_rl.ingestion.values import storable
from babylon_rl.rewards.archetypes import load_archetype
from babylon_rl.rewards.report import SINGLE_TICK_WARNING
from babylon_rl.settings import Settings
from babylon_rl.store import score_listings
from babylon_rl.store.database import Store
from babylon_rl.store.score_listings import ListedGroup

_RECENT_TRAJECTORIES = 2000


async def list_groups(
    store: Store, window_id: str | None = None, limit: int | None = None
) -> AsyncGenerator[ListedGroup, None]:
    """Yield the groups that have advantages, oldest first, without holding them all in memory."""
    listed = 0
    async with store.read() as db, aclosing(score_listings.stream_groups(db, window_id)) as groups:
        async for group in groups:
            if listed == limit:
                return
            listed += 1
            yield group


async def explain(store: Store, settings: Settings, trajectory_id: str) -> list[dict[str, Any]]:
    """Return every part of the reward of each trajectory with this id, ready to print as JSON."""
    async with store.read() as db:
        found = await score_listings.scores_named(db, storable(trajectory_id))
    if not found:
        raise SettingsError(
            f"No trajectory {trajectory_id!r} is scored. `babylon-rl trajectories` lists the ids; "
            "one in an open window, or kept for evaluation, has no score."
        )
    explained = []
    for score in found:
        weights = load_archetype(score.archetype, settings.rewards.archetypes_file).weights
        explained.append(score.model_dump(mode="json") | {"weights": weights.model_dump()})
    return explained


async def reward_totals(store: Store) -> dict[str, Any]:
    """Return what `status` shows of the scores, with warnings about what is being lost."""
    async with store.read() as db:
        totals = await score_listings.total_scores(db)
        recent = await score_listings.recent_decisions(db, _RECENT_TRAJECTORIES)
        conflicts = await describe_conflicts(db)
    recent_trades = [made for made in recent if made.state not in (None, TradeState.NO_TRADE)]
    unsettled = Counter(
        str(made.unknown) for made in recent if made.unknown and made.state is TradeState.UNSETTLED
    )
    refused = Counter(str(made.refusal) for made in recent if made.refusal)
    warnings = [
        SINGLE_TICK_WARNING if 2 * totals.single_ticks > totals.rewarded else None,
        _unscorable_warning(totals.unscorable),
        loss_warning(unsettled, len(recent_trades), "recent trades are unsettled"),
        loss_warning(refused, len(recent), "recent replies would not be carried out"),
        conflict_warning(conflicts),
    ]
    trades = totals.model_dump(include={"settled", "waiting", "unsettled"})
    count = sum(trades.values())
    shares = {state: in_state / (count or 1) for state, in_state in trades.items()}
    return {
        "scored": totals.rewarded,
        "unjudged": totals.unjudged,
        "trades": {"count": count, **shares},
        "unsettled_by_cause": unsettled,
        "refused_by_cause": refused,
        "warnings": list(filter(None, warnings)),
    }


def _unscorable_warning(count: int) -> str | None:
    if not count:
        return None
    return (
        f"{count:,} trajectories have no score, since they hold a number that is out of range or "
        "could not be replayed. The run that scored them named them in its log."
    )
