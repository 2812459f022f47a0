"""The store: SQLite in the home folder, or PostgreSQL. Opening it brings its schema up to date.

A *cursor* is a small JSON value that is stored under a name, such as how far some job has got.
"""

import asyncio
import stat
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager, suppress
from contextvars import ContextVar
from datetime import datetime
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, TypeVar

from pydantic import SecretStr
from sqlalchemy import (
    ARRAY,
    JSON,
    URL,
    Column,
    ColumnElement,
    Executable,
    MetaData,
    Row,
    Select,
    Table,
    Text,
    any_,
    column,
    delete,
    event,
    func,
    insert,
    inspect,
    literal,
    or_,
    select,
    table,
    text,
    true,
)
from sqlalchemy import Connection as SyncConnection
from sqlalchemy.dialects import postgresql, sqlite
from sqlalchemy.exc import DBAPIError
from sqlalchemy.ext.asyncio import AsyncConnection, AsyncEngine, create_async_engine
from sqlalchemy.schema import CreateSchema

from babylon_rl.errors import SettingsError, StoreError, UnavailableError
from babylon_rl.settings import Settings
from babylon_rl.store.tables import REVISION, cursors, leases, metadata
from babylon_rl.store.triggers import trigger_definitions

T = TypeVar("T")
S = TypeVar("S", bound="Store")

VERSION_TABLE = "babylon_rl_revision"
SCHEMA = "babylon_rl"
"""On PostgreSQL our tables keep to a schema, so they can share a database with the game's."""
_PRAGMAS = ("page_size=16384", "journal_mode=WAL", "foreign_keys=ON", "cache_size=-32000")
_WRITE_LOCK = 0xBAB7_1011
FROZEN_SECONDS = 20.0
"""A writer that leaves PostgreSQL waiting this long in a transaction is taken to be frozen."""
_END_FROZEN_WRITER = text(f"""
    SELECT pg_terminate_backend(pid) FROM pg_locks JOIN pg_stat_activity USING (pid)
    WHERE locktype = 'advisory' AND classid = 0 AND objid = {_WRITE_LOCK} AND granted
        AND datname = current_database() AND wait_event_type = 'Client'
        AND state_change < clock_timestamp() - make_interval(secs => :seconds)
""")
DATA_TABLES = [table for table in metadata.sorted_tables if table is not leases]
"""Every table but `leases`, whose rows belong to running processes. Parents come first."""

Connection = AsyncConnection
"""An open transaction. Code outside the store only hands it from one query to the next."""
Query = Select[*tuple[Any, ...]]
AnyRow = Row[*tuple[Any, ...]]
Guard = Callable[[AsyncConnection], Awaitable[None]]
_guards: ContextVar[tuple[Guard, ...]] = ContextVar("guards", default=())


class Store:
    """Hands out transactions. Writers take turns, so what one has read stays true until it ends."""

    def __init__(self, home: Path, url: SecretStr | None, lease_seconds: float) -> None:
        self.home = home
        self.lease_seconds = lease_seconds
        self._url = url
        self.schema: str | None = None
        self._server = None
        if url:
            from babylon_rl.store.postgres import Postgres  # asyncpg is slow to import.

            self._server = Postgres(url.get_secret_value(), "BABYLON_RL_STORE_URL", pooled=True)
            self.schema = self._server.schema = self._server.schema or SCHEMA
        self._engine = self._server.engine if self._server else _sqlite(self.home / "store.db")

    def reconnect(self) -> "Store":
        """Return a store on the same database with its own connections, for another thread."""
        return Store(self.home, self._url, self.lease_seconds)

    @asynccontextmanager
    async def _connection(self) -> AsyncIterator[AsyncConnection]:
        with self._server.explained(StoreError) if self._server else self._explained():
            async with self._engine.begin() as connection:
                yield connection

    @asynccontextmanager
    async def read(self) -> AsyncIterator[AsyncConnection]:
        """Open a transaction for reading, whose queries all see the store as the first one did."""
        async with self._connection() as connection:
            isolated = (
                "SET TRANSACTION ISOLATION LEVEL REPEATABLE READ" if self._server else "BEGIN"
            )
            await connection.exec_driver_sql(isolated)
            yield connection

    @asynccontextmanager
    async def outside_a_transaction(self) -> AsyncIterator[AsyncConnection]:
        """Open a connection for statements that no transaction may hold, such as VACUUM."""
        if not self._server:
            async with self._connection() as connection:  # On SQLite it begins none.
                yield connection
            return
        with self._server.explained(StoreError):
            async with self._engine.connect() as connection:
                yield await connection.execution_options(isolation_level="AUTOCOMMIT")

    @asynccontextmanager
    async def write(self) -> AsyncIterator[AsyncConnection]:
        """Open a transaction for writing, once every other writer has finished."""
        async with self._connection() as connection:
            if self._server:
                impatience = asyncio.create_task(self._end_frozen_writers())
                try:
                    await connection.execute(select(func.pg_advisory_xact_lock(_WRITE_LOCK)))
                finally:
                    impatience.cancel()
            else:
                await connection.exec_driver_sql("BEGIN IMMEDIATE")
            for guard in _guards.get():
                await guard(connection)
            yield connection

    async def fetch(self, kind: Callable[..., T], query: Query) -> list[T]:
        """Run one query in a transaction of its own, and make a `kind` of each row."""
        async with self.read() as db:
            return await fetch(db, kind, query)

    async def change(self, *statements: Executable) -> None:
        """Run some statements in a transaction of their own."""
        async with self.write() as db:
            for statement in statements:
                await db.execute(statement)

    async def close(self) -> None:
        """Close the connections."""
        await self._engine.dispose()

    async def _end_frozen_writers(self) -> None:
        """Keep disconnecting any holder of the write lock that falls silent, undoing its write."""
        while True:
            await asyncio.sleep(FROZEN_SECONDS / 4)
            with suppress(StoreError, UnavailableError):  # The waiting write will say why.
                async with self.read() as connection:
                    await connection.execute(_END_FROZEN_WRITER, {"seconds": FROZEN_SECONDS})

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except DBAPIError as error:
            problem = f"Cannot use {self.home / 'store.db'}: {error.orig}."
            if "locked" in str(error.orig):
                raise UnavailableError(f"{problem} Wait for the other command to end.") from error
            raise StoreError(
                f"{problem} Check the disk's space and rights, restore a backup, "
                "or choose another --home."
            ) from error


@asynccontextmanager
async def open_store(settings: Settings) -> AsyncIterator[Store]:
    """Open the store that the settings name, and bring its schema up to date."""
    async with connected(Store(settings.home, settings.store_url, settings.lease_seconds)) as store:
        yield store


@asynccontextmanager
async def store_in_use(settings: Settings) -> AsyncIterator[Store]:
    """Open the store, or raise if it is missing or empty, as it is when its name is mistyped."""
    if not (has_store(settings) and settings.home.is_dir()):
        raise SettingsError(f"There is no store in {settings.home}. Check --home.")
    store = Store(settings.home, settings.store_url, settings.lease_seconds)
    place = f"the schema {store.schema} of BABYLON_RL_STORE_URL" if store.schema else store.home
    unused = SettingsError(f"There is no store in {place}, or it is empty. Check its name.")
    async with connected(store, if_absent=unused):
        async with store.read() as db:
            if not await first_filled_table(db):
                raise unused
        yield store


async def first_filled_table(db: Connection, tables: Sequence[Table] = DATA_TABLES) -> str | None:
    """Return the name of a table that has a row, or None if the store is empty."""
    for data in tables:
        if await has_any(db, select(data)):
            return data.name
    return None


@asynccontextmanager
async def read_only_store(settings: Settings) -> AsyncIterator[Store]:
    """Open the store for a command that only looks, so that any write is an error.

    A home with no store is shown as empty, and is not created. An older store is still migrated.
    """
    with TemporaryDirectory() as scratch:
        home = settings.home if has_store(settings) else Path(scratch)
        store = Store(home, settings.store_url, settings.lease_seconds)
        async with connected(store, only_looks=True):
            with guarded_by(_refuse_write):
                yield store


def has_store(settings: Settings) -> bool:
    """Tell whether the settings name a server, or a home in which a store has been made."""
    try:
        return bool(settings.store_url or (settings.home / "store.db").stat())
    except FileNotFoundError:
        return False
    except OSError as error:
        raise _unusable(settings.home, error) from error


async def _refuse_write(_: Connection) -> None:
    raise StoreError("This command only reads, but it tried to write. Please report that.")


def _unusable(home: Path, error: OSError) -> StoreError:
    return StoreError(f"Cannot use {home} as the home: {error.strerror}. Choose another --home.")


@asynccontextmanager
async def connected(
    store: S, *, only_looks: bool = False, if_absent: Exception | None = None
) -> AsyncIterator[S]:
    """Make the home, migrate the store, and close it after. Raise any `if_absent` if it is new."""
    try:
        store.home.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise _unusable(store.home, error) from error
    if not only_looks:
        _keep_private(store)
    try:
        async with store.read() as connection:
            revision = await connection.run_sync(_revision, store.schema)
        if revision is None and if_absent:
            raise if_absent
        if revision != REVISION:
            async with store.write() as connection:
                await connection.run_sync(_bring_up_to_date, store)
        yield store
    finally:
        await store.close()


def _keep_private(store: Store) -> None:
    """Keep the store's file and the folders that hold prompts from other users.

    SQLite gives its journal the permissions of the database, so that is private too. A file that
    only its group can read is left so, since that was deliberate.
    """
    folders = [store.home / "checkpoints", store.home / "reports"]
    with suppress(OSError):  # It is there already, or whoever writes to it will say what is wrong.
        if not store.schema:
            (store.home / "store.db").touch(mode=0o600, exist_ok=False)
    for path in (*store.home.glob("store.db*"), *folders):
        with suppress(OSError):
            if path in folders:
                path.mkdir(mode=0o700, exist_ok=True)
            if (mode := path.stat().st_mode) & stat.S_IROTH:
                path.chmod(mode & stat.S_IRWXU)


def share_adapter(folder: Path) -> None:
    """Let any user read an adapter, since vLLM may run as another. safetensors saves privately."""
    with suppress(OSError):  # Only its owner can, and has.
        for path in (folder.parent, folder, *folder.iterdir()):
            readable = 0o755 if path.is_dir() else 0o644
            path.chmod(stat.S_IMODE(path.stat().st_mode) | readable)


@contextmanager
def guarded_by(guard: Guard) -> Iterator[None]:
    """Begin each write from this context with `guard`, which raises to forbid it."""
    token = _guards.set((*_guards.get(), guard))
    try:
        yield
    finally:
        _guards.reset(token)


def _sqlite(path: Path) -> AsyncEngine:
    engine = create_async_engine(
        URL.create("sqlite+aiosqlite", database=str(path)),
        connect_args={"timeout": 60, "isolation_level": None},
        hide_parameters=True,
    )

    @event.listens_for(engine.sync_engine, "connect")
    def configure(connection: Any, _: Any) -> None:
        cursor = connection.cursor()
        for pragma in _PRAGMAS:
            cursor.execute(f"PRAGMA {pragma}")
        cursor.close()

    return engine


def _revision(connection: SyncConnection, schema: str | None) -> str | None:
    if not inspect(connection).has_table(VERSION_TABLE, schema=schema):
        return None
    return connection.scalar(select(table(VERSION_TABLE, column("version_num"), schema=schema)))


def _bring_up_to_date(connection: SyncConnection, store: Store) -> None:
    """Migrate a store, or make a new one's tables as they are today, which is far quicker."""
    if schema := store.schema:
        if not inspect(connection).has_schema(schema):
            connection.execute(CreateSchema(schema))
        path = connection.dialect.identifier_preparer.quote_identifier(schema)
        connection.execute(select(func.set_config("search_path", path, True)))
    if _revision(connection, schema):
        migrate(connection, store)
    else:
        metadata.create_all(connection, checkfirst=False)
        revisions = Table(VERSION_TABLE, MetaData(), Column("version_num", Text, primary_key=True))
        revisions.create(connection)
        connection.execute(insert(revisions).values(version_num=REVISION))
    for statement in trigger_definitions(is_postgres=bool(schema)):
        connection.exec_driver_sql(statement)


def migrate(connection: SyncConnection, store: Store) -> None:
    """Run the migrations that a database has not had yet."""
    from alembic import command, config, util

    given = {"connection": connection, "schema": store.schema, "home": store.home}
    alembic = config.Config(attributes=given)
    alembic.set_main_option("script_location", "babylon_rl.store:migrations")
    try:
        command.upgrade(alembic, "head")
    except util.CommandError as error:
        raise StoreError(
            f"The store was written by a newer babylon-rl ({error}). Upgrade the package."
        ) from error


def pages(items: Sequence[T], size: int = 1000) -> Iterator[Sequence[T]]:
    """Split a long list into pages."""
    return (items[start : start + size] for start in range(0, len(items), size))


def among(
    db: Connection, column: ColumnElement[Any], values: Iterable[str | int]
) -> ColumnElement[bool]:
    """Return the condition that a column holds one of any number of values.

    They go as one parameter, since a statement takes at most 32,767, and each slows it.
    """
    if db.dialect.name == "postgresql":
        return column == any_(literal(list(values), ARRAY(column.type)))
    listed = func.json_each(literal(list(values), JSON)).table_valued("value")
    return column.in_(select(listed.c.value))


async def has_any(db: Connection, query: Query) -> bool:
    """Tell whether a query selects any row."""
    return bool(await db.scalar(select(query.exists())))


async def fetch(db: Connection, kind: Callable[..., T], query: Query) -> list[T]:
    """Make a `kind` of each row that a query selects, with its columns as keyword arguments."""
    result = await db.execute(query)
    names = tuple(result.keys())  # SQLAlchemy's mappings make a view of these for every row.
    return [kind(**dict(zip(names, row, strict=True))) for row in result.all()]


async def fetch_one(db: Connection, kind: Callable[..., T], query: Query) -> T | None:
    """Make a `kind` of the first row that a query selects, if there is one."""
    return next(iter(await fetch(db, kind, query.limit(1))), None)


async def stream(db: Connection, query: Query, at_once: int = 1000) -> AsyncIterator[AnyRow]:
    """Yield a query's rows, holding only so many of them at a time."""
    async for page in (await db.stream(query.execution_options(yield_per=at_once))).partitions():
        for row in page:
            yield row


async def insert_rows(db: Connection, table: Table, rows: Iterable[dict[str, Any]]) -> None:
    """Insert any number of rows. Given none, SQLAlchemy would insert one of defaults."""
    if listed := list(rows):
        await db.execute(insert(table), listed)


async def upsert(
    db: Connection, table: Table, rows: Iterable[dict[str, Any]], key: Sequence[str] = ()
) -> Sequence[Any]:
    """Insert or update rows by `key`, or the primary key, and return the new or changed ones.

    Of two rows with one key the later is kept, unless its `updated_at` is older.
    """
    key = key or table.primary_key.columns.keys()
    latest: dict[tuple[Any, ...], dict[str, Any]] = {}
    for row in rows:
        identity = tuple(row[name] for name in key)
        if not _is_older(row, latest.get(identity, row)):
            latest[identity] = row
    if not latest:
        return []
    dialect: Any = postgresql if db.dialect.name == "postgresql" else sqlite
    statement = dialect.insert(table)
    new = {name: statement.excluded[name] for name in row if name not in key}
    if new:
        differs = or_(*(table.c[name].is_distinct_from(value) for name, value in new.items()))
        if "updated_at" in new:
            differs &= func.coalesce(new["updated_at"] >= table.c.updated_at, true())
        statement = statement.on_conflict_do_update(index_elements=key, set_=new, where=differs)
    else:
        statement = statement.on_conflict_do_nothing(index_elements=key)
    return (await db.execute(statement.returning(table), list(latest.values()))).all()


def _is_older(row: dict[str, Any], other: dict[str, Any]) -> bool:
    time, other_time = row.get("updated_at"), other.get("updated_at")
    return bool(time and other_time and time < other_time)


async def read_cursor(db: Connection, name: str) -> dict[str, Any]:
    """Return the JSON value that is stored under a name, or {} if there is none."""
    return await db.scalar(select(cursors.c.position).where(cursors.c.name == name)) or {}


async def read_time(db: Connection, name: str) -> datetime | None:
    """Return the time that a cursor holds under `before`, or None if it was never stored."""
    cursor = await read_cursor(db, name)
    return datetime.fromisoformat(cursor["before"]) if cursor else None


async def move_cursor(db: Connection, name: str, position: dict[str, Any]) -> None:
    """Store a JSON value under a name, in place of any before."""
    await db.execute(delete(cursors).where(cursors.c.name == name))
    await db.execute(insert(cursors).values(name=name, position=position))
