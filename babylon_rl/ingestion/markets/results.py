"""Storing what sources say a market's result was: rows of `Market` and of `market_outcomes`.

A source that changes its row for a market has corrected it, and the old row goes. A row that its
source no longer has is withdrawn, and counts only where no other says more. Rows that stand at once
and disagree are a conflict: the one read last applies, and the conflict is reported.
"""

import os
from collections import defaultdict
from collections.abc import Sequence, Set
from datetime import datetime
from typing import Any, NamedTuple

from sqlalchemy import Table, delete, insert, select, update
from sqlalchemy.ext.asyncio import AsyncConnection

from babylon_rl.game.history import Resolution
from babylon_rl.ingestion.markets.changes import Change, queue_changes
from babylon_rl.ingestion.values import EPOCH
from babylon_rl.store.database import pages
from babylon_rl.store.tables import market_conflicts, market_outcomes, markets

Row = dict[str, Any]


class Subject(NamedTuple):
    """What a result is about. Only a row of `market_outcomes` has an hour."""

    scope: str
    market: str
    is_prediction: bool
    hour: datetime | None

    @classmethod
    def of(cls, row: Row) -> "Subject":
        return cls(row["scope"], row["market"], row.get("is_prediction", True), row.get("hour"))

    @property
    def change(self) -> Change:
        return Change(self.market, self.is_prediction, self.hour, self.hour)


def result_of(row: Row) -> str | None:
    """Return the result that a row gives, in words, or None while the market is open."""
    if "resolution" in row:
        return None if row["resolution"] == Resolution.OPEN else str(row["resolution"]).upper()
    if row["price"] is None:
        return None
    return ("YES" if row["price"] else "NO") if row["is_prediction"] else str(row["price"])


def authority(row: Row) -> tuple[Any, ...]:
    """Order the rows about one subject, so that the one that applies is the greatest."""
    return (result_of(row) is not None, _updated_at(row), not row["withdrawn"], row["id"])


async def withdraw(db: AsyncConnection, sources: Sequence[str]) -> None:
    """Withdraw all that these sources said. Whatever they say again stands again."""
    for table in (markets, market_outcomes):
        for page in pages(sources):
            await db.execute(update(table).where(table.c.source.in_(page)).values(withdrawn=True))


async def add_results(db: AsyncConnection, table: Table, rows: list[Row]) -> int:
    """Store rows of `markets` or `market_outcomes`, and return how many were news."""
    incoming = {(row["source"], row["digest"]): row for row in rows}
    restated = {(row["source"], Subject.of(row)) for row in rows}
    stored = await _rows_about(db, table, {subject for _, subject in restated})
    repeated, replaced = [], []
    for row in stored:
        same = incoming.get((row["source"], row["digest"]))
        if same and result_of(same) == result_of(row):
            del incoming[row["source"], row["digest"]]
            repeated.append(row["id"])
        elif row["withdrawn"] and (row["source"], Subject.of(row)) in restated:
            replaced.append(row)
    for page in pages(repeated):
        await db.execute(update(table).where(table.c.id.in_(page)).values(withdrawn=False))
    for page in pages([row["id"] for row in replaced]):
        await db.execute(delete(table).where(table.c.id.in_(page)))
    added = list(incoming.values())
    if added:
        await db.execute(insert(table), added)

    # Every trade rewrites an open market's row, and that changes no score.
    known = set(map(Subject.of, stored))
    changed = {
        Subject.of(row)
        for row in added + replaced
        if result_of(row) or Subject.of(row) not in known
    }
    await queue_changes(db, (subject.change for subject in changed))
    await _add_conflicts(db, table, changed - (await _conflicts(db)).keys())
    seen = {(row["scope"], row["digest"]) for row in stored}
    return len({(row["scope"], row["digest"]) for row in added} - seen)


async def conflicting_sources(db: AsyncConnection) -> set[str]:
    return {source for claims in (await _conflicts(db)).values() for source, _ in claims}


async def review_conflicts(db: AsyncConnection) -> None:
    """Drop the conflicts that have been mended, by a corrected row or a deleted file."""
    if not (before := await _conflicts(db)):
        return
    sources = await conflicting_sources(db)
    deleted = [name for name in sources if os.path.isabs(name) and not os.path.exists(name)]
    await withdraw(db, deleted)
    await db.execute(delete(market_conflicts))
    await _add_conflicts(db, markets, {subject for subject in before if not subject.hour})
    await _add_conflicts(db, market_outcomes, {subject for subject in before if subject.hour})
    after = await _conflicts(db)
    mended = (subject for subject in before if before[subject] != after.get(subject))
    await queue_changes(db, (subject.change for subject in mended))


async def describe_conflicts(db: AsyncConnection) -> list[str]:
    described = []
    for subject, claims in (await _conflicts(db)).items():
        when = f" in {subject.hour:%Y-%m-%dT%H}:00" if subject.hour else ""
        said = ", and ".join(f"{result} in {source}" for source, result in claims)
        described.append(f"Market {subject.market}{when} is {said}.")
    return sorted(described)


def conflict_warning(conflicts: Sequence[str]) -> str | None:
    if not conflicts:
        return None
    return (
        f"Rows disagree on {len(conflicts):,} of the markets' results, and the one read last "
        f"applies. Correct the wrong row, and ingest again. {' '.join(conflicts[:3])}"
    )


async def _conflicts(db: AsyncConnection) -> dict[Subject, list[list[str]]]:
    rows = (await db.execute(select(market_conflicts))).mappings()
    return {Subject.of(dict(row)): row["claims"] for row in rows}


async def _add_conflicts(db: AsyncConnection, table: Table, subjects: Set[Subject]) -> None:
    standing = defaultdict[Subject, list[Row]](list)
    for row in sorted(await _rows_about(db, table, subjects), key=authority):
        if result_of(row) and not row["withdrawn"]:
            standing[Subject.of(row)].append(row)
    conflicts = []
    for subject, rows in standing.items():
        latest = [row for row in rows if _updated_at(row) == _updated_at(rows[-1])]
        if len(set(map(result_of, latest))) > 1:
            claims = [[row["source"], result_of(row)] for row in latest]
            conflicts.append(subject._asdict() | {"claims": claims})
    if conflicts:
        await db.execute(insert(market_conflicts), conflicts)


async def _rows_about(db: AsyncConnection, table: Table, subjects: Set[Subject]) -> list[Row]:
    columns = [column for column in table.c if column.name != "payload"]
    found: dict[int, Row] = {}
    for page in pages(sorted(subjects, key=lambda subject: subject.hour or EPOCH)):
        query = select(*columns).where(
            table.c.market.in_({subject.market for subject in page}),
            table.c.scope.in_({subject.scope for subject in page}),
        )
        if table is market_outcomes:
            query = query.where(table.c.hour.in_({subject.hour for subject in page}))
        found |= {row["id"]: dict(row) for row in (await db.execute(query)).mappings()}
    return [row for row in found.values() if Subject.of(row) in subjects]


def _updated_at(row: Row) -> datetime:
    return row.get("updated_at") or EPOCH
