"""What the watch remembers of each version that serves agents, and its count of their calls.

A watch has a fixed size, and outlasts the calls, pairs and market rows that it has counted.
"""

from collections import Counter, defaultdict
from datetime import datetime
from typing import Literal

from pydantic import BaseModel
from sqlalchemy import delete, func, select

from babylon_rl.store.cursors import move_cursor, read_cursor
from babylon_rl.store.database import Connection
from babylon_rl.store.eval_results import BettingRecord
from babylon_rl.store.tables import calls, cursors

_HISTORY_POINTS = 100

Action = Literal["wait", "widen", "roll back", "warn"]
"""A harmful version gets only a warning if no other model could take its place."""


class Watch(BaseModel):
    """All that has been seen of a version since it began to serve agents."""

    version: str
    calls_checked_until: datetime
    gain: BettingRecord = BettingRecord()
    """The test on its growth less that of the upstream's replies."""
    pnl_gain: float = 0.0
    settled: int = 0
    """The number of trades, its own and the upstream's, that are in the test."""
    history: list[tuple[int, float]] = []
    """The two above as they have grown, at a bounded number of points."""
    unsettled: dict[str, int] = {}
    """The number of trades that were left out of it, by cause."""
    stage: int | None = None
    """The deployment that was in force at the last look."""
    settled_before_stage: int = 0
    action: Action = "wait"
    finding: str = ""
    """What the last look concluded, in words."""
    looked_at: datetime | None = None

    def add_settled(self, trades: int, pnl_gain: float) -> None:
        """Count the trades of one more market, or of one event's markets."""
        self.settled += trades
        self.pnl_gain += pnl_gain
        if trades:
            points = [*self.history, (self.settled, self.pnl_gain)]
            thinned = {point[0] * _HISTORY_POINTS // self.settled: point for point in points}
            self.history = list(thinned.values()) if len(points) > 2 * _HISTORY_POINTS else points

    @property
    def summary(self) -> str:
        """Say what the settled trades have come to, and which trades were left out."""
        seen = "No trade has been settled yet."
        if self.settled:
            seen = f"Over {self.settled:,} settled trades it has gained {self.pnl_gain:+,.2f}."
        causes = ", ".join(f"{count:,} {cause}" for cause, count in sorted(self.unsettled.items()))
        return f"{seen} Left out: {causes}." if causes else seen


async def read_watch(db: Connection, version: str) -> Watch | None:
    """Return a version's watch, if it serves agents and has been looked at."""
    stored = await read_cursor(db, _name(version))
    return Watch(**stored) if stored else None


async def save_watch(db: Connection, watch: Watch) -> None:
    """Store a watch, in the transaction that takes away the pairs that it has counted."""
    await move_cursor(db, _name(watch.version), watch.model_dump(mode="json"))


async def delete_watch(db: Connection, version: str) -> None:
    """Forget a version's watch, so that it starts afresh if it ever serves again."""
    await db.execute(delete(cursors).where(cursors.c.name == _name(version)))


async def fates_since(db: Connection, since: datetime) -> defaultdict[str | None, Counter[str]]:
    """Count how calls have ended, by the version that was asked. Under None, no version was."""
    kinds = calls.c["asked", "fate"]
    query = (
        select(*kinds, func.count().label("calls"))
        .where(calls.c.created_at >= since)
        .group_by(*kinds)
    )
    fates = defaultdict[str | None, Counter[str]](Counter)
    for row in await db.execute(query.where(calls.c.fate != "dropped")):
        fates[row.asked][row.fate] = row.calls
    return fates


def _name(version: str) -> str:
    return f"watch of {version}"
