"""The store's tables. A change here needs a migration; a test compares the two."""

from datetime import UTC, datetime
from typing import Any

from sqlalchemy import (
    JSON,
    BigInteger,
    Boolean,
    Column,
    DateTime,
    Dialect,
    Double,
    ForeignKey,
    Index,
    Integer,
    LargeBinary,
    MetaData,
    Table,
    Text,
    TypeDecorator,
    UniqueConstraint,
    false,
    text,
)

from babylon_rl.store.call_tokens import PackedTokens

REVISION = "0013"
"""The id of the newest migration. Knowing it saves loading Alembic for every command."""


class UtcTime(TypeDecorator[datetime]):
    """A time column: with a zone in Python, and plain UTC in the database, as SQLite has none."""

    impl = DateTime
    cache_ok = True

    def process_bind_param(self, value: datetime | None, dialect: Dialect) -> datetime | None:
        return value and value.astimezone(UTC).replace(tzinfo=None)

    def process_result_value(self, value: datetime | None, dialect: Dialect) -> datetime | None:
        return value and value.replace(tzinfo=UTC)


def _serial(*, is_given: bool = False) -> Column[int]:
    kind = BigInteger().with_variant(Integer, "sqlite")
    return Column("id", kind, primary_key=True, autoincrement=not is_given)


def _created() -> Column[datetime]:
    return Column("created_at", UtcTime, nullable=False, default=lambda: datetime.now(UTC))


def _required(name: str, *details: Any, index: bool = False) -> Column[Any]:
    return Column(name, *details, nullable=False, index=index)


def _partial_index(name: str, condition: str, *columns: str) -> Index:
    return Index(name, *columns, sqlite_where=text(condition), postgresql_where=text(condition))


def _withdrawn() -> Column[bool]:
    return Column("withdrawn", Boolean, nullable=False, server_default=false())


def _key(name: str, kind: Any = Text, *, index: bool = False) -> Column[Any]:
    return Column(name, kind, primary_key=True, index=index)


metadata = MetaData()

# Each file, object or row that was read, so that it is read again only if it changes.
inputs = Table(
    "inputs",
    metadata,
    _key("name"),
    _required("stamp", Text),
    _required("records", Integer),
    sqlite_with_rowid=False,
)

# How far each of the game's tables has been read.
cursors = Table(
    "cursors",
    metadata,
    _key("name"),
    _required("position", JSON),
)

# Records that have been read, and are waiting for dedupe and validation.
staged_records = Table(
    "staged_records",
    metadata,
    _serial(is_given=True),
    _required("source", Text, index=True),
    _required("position", Text),
    Column("scenario_hint", Text),
    _required("key", Text, index=True),
    Column("earlier_key", Text),
    _required("revision", Text),
    _required("facts_json", Text),
    Column("superseded", Boolean, nullable=False, server_default=false()),
)

# Their compressed originals, which are kept apart so that a search of the queue skips them.
staged_originals = Table(
    "staged_originals", metadata, _serial(is_given=True), _required("payload", LargeBinary)
)

# A summary of each accepted trajectory, keyed by its fingerprint. `served_by` is who answered its
# calls at the gateway, which is kept here because the records of calls expire.
trajectories = Table(
    "trajectories",
    metadata,
    _key("key"),
    _required("trajectory_id", Text, index=True),
    _required("agent_id", Text),
    _required("archetype", Text),
    Column("scenario_id", Text),
    Column("market", Text),
    Column("start_time", UtcTime),
    Column("hour", UtcTime, index=True),
    Column("pnl", Double),
    Column("judge_score", Double),
    _required("llm_calls", Integer),
    _required("actions", Integer),
    _required("is_evaluation", Boolean),
    _required("simulated", Boolean),
    _required("trainable", Boolean),
    Column("served_by", Text),
    Index("ix_trajectories_agent_id_hour", "agent_id", "hour"),
    _partial_index("ix_trajectories_for_evaluation", "is_evaluation", "hour"),
)

# The originals, compressed, one for each scoring of a trajectory. Never changed.
records = Table(
    "records",
    metadata,
    _serial(),
    _required("key", Text, ForeignKey("trajectories.key"), index=True),
    _required("revision", Text),
    _required("source", Text),
    Column("scenario_hint", Text),
    _required("payload", LargeBinary),
)

# What each hour adds up to, as a window of that length. The row with no start gathers the
# trajectories that have no time. Like those of `hour_totals`, a row goes once it is out of date.
windows = Table(
    "windows",
    metadata,
    _serial(),
    Column("start", UtcTime, index=True),
    _required("agents", Integer),
    _required("trajectories", Integer),
    _required("actions", BigInteger),
    Column("min_pnl", Double),
    Column("mean_pnl", Double),
    Column("max_pnl", Double),
    Column("stats", JSON(none_as_null=True)),
)

# How many trajectories of each kind an hour has. The columns up to `batches` give the kind: `rules`
# is null for those with no score, and `batches` lists the trained batches that hold them.
hour_totals = Table(
    "hour_totals",
    metadata,
    _serial(),
    Column("hour", UtcTime, index=True),
    Column("window_id", Text),
    _required("archetype", Text),
    _required("trainable", Boolean),
    Column("rules", Text),
    Column("basis", Text),
    Column("dropped", Text),
    _required("has_reward", Boolean),
    _required("has_advantage", Boolean),
    Column("batches", Text),
    _required("trajectories", Integer),
    _required("llm_calls", Integer),
    _required("for_evaluation", Integer),
    _required("real_logs", Integer),
    _required("judge_scores", Integer),
    _required("unjudged", Integer),
    _required("single_ticks", Integer),
    _required("settled", Integer),
    _required("waiting", Integer),
    _required("unsettled", Integer),
    Column("judge_min", Double),
    Column("judge_sum", Double),
    Column("judge_max", Double),
)

# The zstd dictionaries that compacted records name, by a digest of their content.
dictionaries = Table("dictionaries", metadata, _key("digest"), _required("content", LargeBinary))

# What was set aside. `rules` is set when other settings could admit it.
rejects = Table(
    "rejects",
    metadata,
    _key("source"),
    _key("position"),
    Column("trajectory_id", Text),
    Column("key", Text, index=True),
    Column("revision", Text),
    _required("code", Text, index=True),
    _required("reason", Text),
    Column("setting", Text),
    Column("rules", Text, index=True),
    Column("scenario_hint", Text),
    Column("payload", LargeBinary),
)

# The folders and databases that were read, and whether each holds logs or market rows.
folders = Table("folders", metadata, _key("name"), _key("holds"))

# Other folders than its records' in which a trajectory has turned up, as after a rename.
sightings = Table(
    "sightings",
    metadata,
    _serial(),
    _required("key", Text, ForeignKey("trajectories.key")),
    _required("folder", Text),
    UniqueConstraint("key", "folder", name="uq_sightings"),
)

# In the market tables, `scope` is the folder or database that a row came from, and ids and tickers
# are in capitals. A row is `withdrawn` once its source no longer has it.
market_outcomes = Table(
    "market_outcomes",
    metadata,
    _serial(),
    _required("digest", Text, index=True),
    _required("source", Text, index=True),
    _required("scope", Text),
    Column("hour", UtcTime, index=True),
    _required("market", Text),
    _required("is_prediction", Boolean),
    Column("price", Double),
    _required("payload", LargeBinary),
    _withdrawn(),
    Index("ix_market_outcomes_scope_hour", "scope", "hour"),
)

markets = Table(
    "markets",
    metadata,
    _serial(),
    _required("digest", Text),
    _required("source", Text, index=True),
    _required("scope", Text),
    _required("market", Text, index=True),
    _required("resolution", Text),
    Column("ends_at", UtcTime),
    Column("updated_at", UtcTime),
    Column("yes_reserve", Double),
    Column("no_reserve", Double),
    _withdrawn(),
)

# `pnl` is what the game paid, and is null until it has.
positions = Table(
    "positions",
    metadata,
    _key("scope"),
    _key("market"),
    _key("id"),
    _required("user", Text),
    _required("yes", Boolean),
    _required("shares", Double),
    _required("average_price", Double),
    Column("updated_at", UtcTime),
    Column("pnl", Double),
    _partial_index("ix_positions_unpaid", "pnl IS NULL", "scope", "market"),
)

# Positions in perpetuals, without their users. A short's size is negative.
perp_positions = Table(
    "perp_positions",
    metadata,
    _key("scope"),
    _key("ticker"),
    _key("id"),
    _required("size", Double),
    _required("entry_price", Double),
    _required("opened_at", UtcTime),
    Column("closed_at", UtcTime),
    Column("pnl", Double),
    Index("ix_perp_positions_scope_closed_at", "scope", "closed_at"),
)

base_prices = Table(
    "base_prices", metadata, _key("scope"), _key("organization"), _required("price", Double)
)

# A prediction market's reserves after each trade.
prediction_prices = Table(
    "prediction_prices",
    metadata,
    _key("scope"),
    _key("market"),
    _key("time", UtcTime),
    _required("yes_reserve", Double),
    _required("no_reserve", Double),
)

stock_prices = Table(
    "stock_prices",
    metadata,
    _key("scope"),
    _key("time", UtcTime),
    _key("organization"),
    _required("price", Double),
)

# Whose stock price each perpetual follows. Of a ticker's rows, the lowest `rank` applies.
tickers = Table(
    "tickers",
    metadata,
    _key("scope"),
    _key("ticker"),
    _key("rank", Integer),
    _required("organization", Text),
)

# Results on which rows disagree. `claims` lists each row's source and what it says.
market_conflicts = Table(
    "market_conflicts",
    metadata,
    _serial(),
    _required("scope", Text),
    _required("market", Text),
    _required("is_prediction", Boolean),
    Column("hour", UtcTime),
    _required("claims", JSON),
)

# What has changed in the market tables since scoring last looked.
market_changes = Table(
    "market_changes",
    metadata,
    _serial(),
    Column("market", Text),
    _required("is_prediction", Boolean),
    Column("first", UtcTime),
    Column("last", UtcTime),
)

# The markets that each hour's prompts show, where it is not yet scored in hindsight.
scored_markets = Table(
    "scored_markets",
    metadata,
    _key("hour", UtcTime),
    _key("market", index=True),
    _key("is_prediction", Boolean),
)

# Each trajectory's place in its group: an advantage, or why it has none.
scores = Table(
    "scores",
    metadata,
    Column("key", Text, ForeignKey("trajectories.key"), primary_key=True),
    _required("rules", Text),
    _required("group_id", Text, index=True),
    Column("window_id", Text),
    Column("reward", Double),
    Column("advantage", Double),
    Column("dropped", Text),
    _required("basis", Text),
    _required("decisions", JSON),
    _required("opinions", JSON),
    Column("unjudged", Text),
    _required("single_tick", Boolean),
    _required("settled", Integer),
    _required("waiting", Integer),
    _required("unsettled", Integer),
    Column("recheck_at", UtcTime, index=True),
    Index("ix_scores_window_id_group_id", "window_id", "group_id"),
    _partial_index("ix_scores_unjudged", "unjudged IS NOT NULL", "window_id"),
)

# The markets that each trajectory traded, where it is scored in hindsight.
scored_trades = Table(
    "scored_trades",
    metadata,
    _key("key"),
    _key("market"),
    _key("is_prediction", Boolean),
    _required("hour", UtcTime, index=True),
    Index("ix_scored_trades_market_hour", "market", "hour"),
)

# The judge's answers, by a digest of the request.
judgments = Table(
    "judgments",
    metadata,
    _key("digest"),
    _required("marks", JSON),
)

# The data chosen for one training, and the version that it starts from. `seen` is the markets and
# the last hour that it holds, which are noted once it has been trained on.
batches = Table(
    "batches",
    metadata,
    _serial(),
    Column("parent", Text),
    _created(),
    Column("seen", JSON(none_as_null=True)),
)

batch_members = Table(
    "batch_members",
    metadata,
    Column("batch_id", BigInteger, ForeignKey("batches.id"), primary_key=True),
    Column("key", Text, ForeignKey("trajectories.key"), primary_key=True, index=True),
    _required("group_id", Text),
    _required("reward", Double),
    _required("advantage", Double),
    _required("decisions", JSON),
)

# The agents that ingest and the gateway keep out, each by a digest of its id.
forgotten_agents = Table("forgotten_agents", metadata, _key("pseudonym"), _created())

# What is left of a forgotten agent's part of a batch, which is its size.
forgotten_members = Table(
    "forgotten_members",
    metadata,
    Column("batch_id", BigInteger, ForeignKey("batches.id"), primary_key=True),
    _key("pseudonym"),
    _required("trajectories", Integer),
)

versions = Table(
    "versions",
    metadata,
    _key("version"),
    Column("batch_id", BigInteger, ForeignKey("batches.id"), nullable=False, unique=True),
    Column("parent", Text, ForeignKey("versions.version")),
    _required("archetype", Text),
    _required("base_model", Text),
    _required("folder", Text),
    _required("settings", JSON),
    _required("metrics", JSON),
    Column("benchmark", JSON(none_as_null=True)),
    Column("verdict", Text),
    Column("reason", Text),
    _created(),
    Column("state", Text, nullable=False, server_default=""),
    Column("state_reason", Text, nullable=False, server_default=""),
    Column("incumbent", Text),
    Column("scope", Text, nullable=False, server_default="decisions"),
    Index("ix_versions_created_at", "created_at"),
    Index("ix_versions_state", "state"),
)

# Each entry of a version into a state. Only ever added to.
transitions = Table(
    "transitions",
    metadata,
    _serial(),
    _required("version", Text, ForeignKey("versions.version")),
    _required("state", Text),
    _required("reason", Text),
    _created(),
)

# Only ever added to. An archetype's newest row is live, and it may name no version.
deployments = Table(
    "deployments",
    metadata,
    _serial(),
    _required("archetype", Text),
    _required("action", Text),
    Column("version", Text, ForeignKey("versions.version")),
    Column("canary", Text, ForeignKey("versions.version")),
    _required("percent", Integer),
    _required("agents", JSON),
    Column("fallback_id", BigInteger, ForeignKey("deployments.id")),
    Column("reason", Text),
    _created(),
)

# `level` is the share of the day's error budget that a trial spent.
evaluations = Table(
    "evaluations",
    metadata,
    _serial(),
    _required("kind", Text),
    _required("models", JSON),
    _required("level", Double),
    Column("outcome", Text),
    Column("result", JSON(none_as_null=True)),
    _created(),
)

# A model's reply to a prompt, by the prompt's digest. `key` is the trajectory that holds the
# prompt. A shadow's reply has `call` in its place, the digest of the call that it shadowed.
replies = Table(
    "replies",
    metadata,
    _key("model"),
    _key("prompt"),
    _required("text", Text),
    _required("truncated", Boolean),
    Column("key", Text),
    Column("call", Text),
    _required("created_at", UtcTime, index=True),
)

# The version that the gateway also asks about each archetype's calls.
shadows = Table(
    "shadows",
    metadata,
    _key("archetype"),
    _required("version", Text, ForeignKey("versions.version")),
)

# What the gateway served. `key` is the trajectory that a call turned up in. `asked` is the
# version that was asked, whoever answered in the end, and `fate` is then that version's.
calls = Table(
    "calls",
    metadata,
    _serial(),
    _required("digest", Text, index=True),
    _required("agent", Text),
    _required("archetype", Text),
    _required("version", Text),
    _required("fate", Text),
    Column("tokens", PackedTokens(none_as_null=True)),
    Column("key", Text, index=True),
    _required("created_at", UtcTime, index=True),
    Column("asked", Text),
    Column("upstream_reply", Text),
    Column("forecasts", JSON(none_as_null=True)),
)

# Each trade that a version answered, beside the upstream's reply to the same prompt. The watch
# files a pair under its two replies' markets, clears each once it is counted, and deletes the row
# unless the version waited.
pairs = Table(
    "pairs",
    metadata,
    _serial(),
    _required("agent", Text),
    _required("version", Text),
    _required("system", LargeBinary),
    _required("prompt", LargeBinary),
    _required("reply", Text),
    Column("upstream_reply", Text),
    Column("stated", JSON),
    Column("filed", Boolean, nullable=False, server_default=false()),
    Column("waited", Boolean, nullable=False, server_default=false()),
    Column("market", Text),
    Column("upstream_market", Text),
    _required("created_at", UtcTime, index=True),
    Index("ix_pairs_market", "version", "market"),
    Index("ix_pairs_upstream_market", "version", "upstream_market"),
)

leases = Table(
    "leases",
    metadata,
    _key("name"),
    _required("holder", Text),
    _required("expires_at", UtcTime),
)

runs = Table(
    "runs",
    metadata,
    _key("id"),
    _required("settings", JSON),
    Column("outcome", Text),
    Column("reason", Text),
    _created(),
    Column("ended_at", UtcTime),
)

# What a run concluded about each version or archetype. `report` is the name of its report's file.
# The command `gate` and the hourly check for work are no runs, so their rows have no `run_id`.
run_results = Table(
    "run_results",
    metadata,
    _serial(),
    Column("run_id", Text, index=True),
    _required("archetype", Text),
    Column("version", Text, index=True),
    _required("outcome", Text),
    _required("reason", Text),
    Column("report", Text),
    _created(),
)
