"""How far one of the game's tables has been read.

No timestamp can serve as a cursor: a row may commit long after its `createdAt`, and the game
rewrites rows in place. So the cursor is PostgreSQL's own. It is the oldest transaction that was
still running when the last read began, and each row's `xmin` says which transaction wrote it.

No index serves that, so finding every row written since the cursor takes a scan of the whole table.
A large table is therefore swept only once a day. In between, the game's own indexes lead to the
recent rows.

A cursor holds only while the role sees the same of the table. A column that is newly granted, or a
row that a policy reveals, has no new `xmin`.
"""

from collections.abc import Callable
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import Any

from sqlalchemy import BigInteger, ColumnElement, Text, cast, literal_column, text

from babylon_rl.store.postgres import Postgres

XMIN = cast(literal_column("t.xmin"), Text)
"""Of a table whose alias is `t`."""

LARGE_TABLE_BYTES = 64 << 20
SWEEP_EVERY = timedelta(days=1)
_RECENT = timedelta(hours=6)
"""How long before the last read a row may be dated, and still be found without a sweep."""
_XID_RANGE = 2**32
_DESCRIBE = text("""
    SELECT n.nspname AS schema,
           c.relkind::text IN ('r', 'p') AND has_table_privilege(c.oid, 'SELECT') AS has_xmin,
           c.oid::text || ' ' || pg_postmaster_start_time()::text AS identity,
           txid_snapshot_xmin(txid_current_snapshot()) AS horizon,
           pg_relation_size(c.oid) AS bytes,
           row_security_active(c.oid) AND NOT coalesce((
               SELECT bool_or(polpermissive AND shows_all) AND bool_and(polpermissive OR shows_all)
               FROM pg_policy, LATERAL (SELECT pg_get_expr(polqual, polrelid) = 'true') q(shows_all)
               WHERE polrelid = c.oid AND polcmd IN ('r', '*') AND EXISTS (
                   SELECT FROM unnest(polroles) r WHERE r = 0 OR pg_has_role(r, 'USAGE'))
           ), false) AS hides_rows,
           array(SELECT attname::text FROM pg_attribute
                 WHERE attrelid = c.oid AND attnum > 0 AND NOT attisdropped
                   AND has_column_privilege(c.oid, attnum, 'SELECT')) AS columns
    FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace
    WHERE c.oid = to_regclass(concat(quote_ident(:schema) || '.', quote_ident(:name)))
""")


@dataclass(frozen=True)
class GameTable:
    """A table or view, as it was just before a read."""

    name: str
    label: str
    schema: str
    has_xmin: bool
    identity: str
    horizon: int
    bytes: int
    columns: list[str]
    """Those that the role may read."""
    hides_rows: bool
    """Whether row-level security may keep some of its rows from the role."""

    @property
    def hiding_warning(self) -> str | None:
        """What to tell the user, if it hides rows."""
        remedy = f'CREATE POLICY reading ON "{self.name}" FOR SELECT TO <role> USING (true)'
        warning = f"Row-level security hides some or all of {self.label} from this role"
        return f"{warning}. Run {remedy}, or give the role BYPASSRLS." if self.hides_rows else None

    @property
    def position(self) -> dict[str, Any]:
        """Where the cursor stands once the read has ended."""
        return {"identity": self.identity, "horizon": self.horizon}

    def continues(self, last: dict[str, Any]) -> bool:
        """Tell whether reading can go on from a stored cursor, which a restart or restore voids."""
        return (
            self.has_xmin
            and not self.hides_rows
            and last.get("identity") == self.identity
            and 0 <= self.horizon - last["horizon"] < _XID_RANGE // 4
        )


async def describe(server: Postgres, name: str) -> GameTable | None:
    """Describe one of the game's tables, or return None if there is no such table."""
    async with server.transaction() as db:
        found = (await db.execute(_DESCRIBE, {"schema": server.schema, "name": name})).first()
    if found is None:
        return None
    return GameTable(name, f"{server.name}/{found.schema}.{name}", **found._asdict())


@dataclass(frozen=True)
class ReadPlan:
    """Which of a table's rows to read, and the cursor to store once they have been."""

    conditions: list[ColumnElement[bool]]
    cursor: dict[str, Any]


def plan_read(
    found: GameTable,
    cursor: dict[str, Any],
    dated_since: Callable[[datetime], ColumnElement[bool] | None],
) -> ReadPlan:
    """Plan a read of the rows written since a stored cursor: a sweep, or only the recent ones.

    `dated_since` gives a condition on recent rows that an index serves, if the table has one.
    """
    now = datetime.now(UTC)
    position = found.position | {"at": now.isoformat()}
    seen = {"columns": sorted(found.columns), "hides_rows": found.hides_rows}
    swept = cursor["swept"] if cursor.get("seen") == seen else {}
    if swept and found.bytes > LARGE_TABLE_BYTES and now - _time_of(swept) < SWEEP_EVERY:
        recent = dated_since(_time_of(cursor["read"]) - _RECENT)
        if recent is not None:
            return ReadPlan(
                [recent, *_new_since(found, cursor["read"])], cursor | {"read": position}
            )
    return ReadPlan(_new_since(found, swept), {"read": position, "swept": position, "seen": seen})


def _time_of(position: dict[str, Any]) -> datetime:
    return datetime.fromisoformat(position["at"])


def _new_since(found: GameTable, position: dict[str, Any]) -> list[ColumnElement[bool]]:
    """Select the rows written since a position, if it holds. Transaction ids wrap like a clock."""
    if not found.continues(position):
        return []
    ahead = (cast(XMIN, BigInteger) + (_XID_RANGE - position["horizon"] % _XID_RANGE)) % _XID_RANGE
    return [ahead < _XID_RANGE // 2]
