"""Looking up what the markets did, for the trajectories of one window."""

from collections import defaultdict
from collections.abc import Mapping, Set
from datetime import datetime, timedelta

from sqlalchemy import select
from sqlalchemy.ext.asyncio import AsyncConnection

from babylon_rl.game.history import MarketHistory
from babylon_rl.storage.tables import market_outcomes
from babylon_rl.trajectories.scopes import scopes_of
from babylon_rl.trajectories.windows import Window


async def load_histories(
    db: AsyncConnection,
    markets: Mapping[str, Set[tuple[str, bool]]],
    window: Window,
    horizon: timedelta,
) -> dict[str, MarketHistory]:
    """Return the history for each trajectory whose source has one.

    `markets` has, by trajectory key, the markets that it shows or trades: each id or ticker in
    capitals, with whether it is a prediction market.
    """
    outcomes = market_outcomes.c
    scope_of = await scopes_of(db, list(markets))
    in_reach = outcomes.hour.between(window.previous().start, window.end + horizon)
    query = select(*outcomes["market", "is_prediction", "hour", "price"]).order_by(outcomes.id)
    by_scope = {}
    for scope in set(scope_of.values()):
        found = defaultdict[tuple[str, bool], dict[datetime, float | None]](dict)
        for row in await db.execute(query.where(outcomes.scope == scope, in_reach)):
            known = found[row.market, row.is_prediction]
            known[row.hour] = known.get(row.hour) if row.price is None else row.price
        by_scope[scope] = MarketHistory(scope, window_outcomes=dict(found))
    return {key: by_scope[scope] for key, scope in scope_of.items()}
