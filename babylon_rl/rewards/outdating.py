"""Finding the scores that a new or corrected market row bears on.

A score in hindsight depends only on the markets that its trajectory traded. Any other score depends
on every market that its prompts show, since a result for one may give its window hindsight.
"""

from datetime import timedelta

from babylon_rl.ingestion.markets.changes import hours_reached, outdated_hours
from babylon_rl.store import score_queue
from babylon_rl.store.database import Store
from babylon_rl.store.market_data import take_changes


async def apply_market_changes(store: Store, horizon: timedelta) -> None:
    """Empty the queue of market changes, and mark the scores that they affect for rescoring."""
    async with store.write() as db:
        changes = await take_changes(db)
        await score_queue.outdate_hours(db, await outdated_hours(db, changes, horizon))
        named = {change.market for change in changes if change.market and change.is_prediction}
        traded = await score_queue.traded_markets(db, named)
        for change in changes:
            if not change.is_prediction or change.market in traded:
                between = hours_reached(change, horizon)
                await score_queue.recheck_trades(db, change.market, change.is_prediction, between)
