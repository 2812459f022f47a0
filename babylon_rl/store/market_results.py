"""What sources say the markets' results were, and the conflicts between them."""

from collections.abc import Iterable, Mapping, Sequence, Set
from datetime import datetime
from typing import NamedTuple, TypeVar

from sqlalchemy import delete, insert, select, update

from babylon_rl.game.history import Resolution
from babylon_rl.store.database import Connection, among, pages
from babylon_rl.store.market_rows import ResultRow, StoredOutcome, Subject
from babylon_rl.store.tables import market_conflicts, market_outcomes, markets, metadata

R = TypeVar("R", bound=ResultRow)


class Claim(NamedTuple):
    """What one source says in a conflict."""

    source: str
    result: str


async def add_result_rows(db: Connection, kind: type[R], rows: Sequence[R]) -> None:
    """Store new rows of one kind."""
    if rows:
        values = [row.model_dump(exclude={"id"}) for row in rows]
        await db.execute(insert(metadata.tables[kind.table]), values)


async def delete_result_rows(db: Connection, kind: type[R], ids: Sequence[int]) -> None:
    """Delete rows of one kind."""
    table = metadata.tables[kind.table]
    for page in pages(ids):
        await db.execute(delete(table).where(table.c.id.in_(page)))


async def withdraw_results(db: Connection, sources: Sequence[str]) -> None:
    """Mark all that these sources said as withdrawn."""
    for table in (markets, market_outcomes):
        said = update(table).where(among(db, table.c.source, sources))
        await db.execute(said.values(withdrawn=True))


async def reinstate_results(db: Connection, kind: type[R], ids: Sequence[int]) -> None:
    """Mark rows of one kind as standing again."""
    table = metadata.tables[kind.table]
    for page in pages(ids):
        await db.execute(update(table).where(table.c.id.in_(page)).values(withdrawn=False))


async def results_about(db: Connection, kind: type[R], subjects: Set[Subject]) -> list[R]:
    """Return the rows of one kind that are about these subjects, without their originals."""
    table = metadata.tables[kind.table]
    columns = [column for column in table.c if column.name != "payload"]
    by_hour = sorted(subjects, key=lambda subject: subject.hour.timestamp() if subject.hour else 0)
    found: dict[int, R] = {}
    for page in pages(by_hour):
        query = select(*columns).where(
            table.c.market.in_({subject.market for subject in page}),
            table.c.scope.in_({subject.scope for subject in page}),
        )
        if table is market_outcomes:
            query = query.where(table.c.hour.in_({subject.hour for subject in page}))
        found |= {row["id"]: kind(**row) for row in (await db.execute(query)).mappings()}
    return [row for row in found.values() if row.subject in subjects]


async def outcomes_between(
    db: Connection, scopes: Sequence[str], first: datetime, last: datetime
) -> list[StoredOutcome]:
    """Return the outcomes in these scopes from the first hour to the last, with their originals."""
    query = select(market_outcomes).where(
        market_outcomes.c.scope.in_(scopes), market_outcomes.c.hour.between(first, last)
    )
    return [StoredOutcome(**row) for row in (await db.execute(query)).mappings()]


async def resolved_among(db: Connection, ids: Iterable[str]) -> set[str]:
    """Return those of the prediction markets that some source says are no longer open."""
    query = select(markets.c.market).where(markets.c.resolution != Resolution.OPEN.value)
    resolved: set[str] = set()
    for page in pages(list(ids)):
        resolved.update(await db.scalars(query.where(markets.c.market.in_(page))))
    return resolved


async def last_resolved(db: Connection, scopes: Sequence[str], count: int) -> set[str]:
    """Return the prediction markets whose results of YES or NO arrived last."""
    has_result = markets.c.resolution.in_([Resolution.YES.value, Resolution.NO.value])
    query = select(markets.c.market).where(markets.c.scope.in_(scopes), has_result)
    return set(await db.scalars(query.order_by(markets.c.id.desc()).limit(count)))


async def get_conflicts(db: Connection) -> dict[Subject, list[Claim]]:
    """Return each subject on which the stored rows disagree, with what they say."""
    return {
        Subject(row.scope, row.market, row.is_prediction, row.hour): [
            Claim(*claim) for claim in row.claims
        ]
        for row in await db.execute(select(market_conflicts))
    }


async def add_conflicts(db: Connection, conflicts: Mapping[Subject, Sequence[Claim]]) -> None:
    """Store new conflicts."""
    rows = [subject._asdict() | {"claims": claims} for subject, claims in conflicts.items()]
    if rows:
        await db.execute(insert(market_conflicts), rows)


async def delete_conflicts(db: Connection) -> None:
    """Delete every conflict."""
    await db.execute(delete(market_conflicts))
