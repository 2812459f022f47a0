"""Telling which of the game's tables a dumped row is from, by its columns or its file's name."""

import os
import re
from functools import lru_cache
from typing import Any

from babylon_rl.ingestion.markets.rows import TABLES
from babylon_rl.ingestion.values import fold

_UNUSED_MARKS = [
    ("Question", {"questionnumber"}),
    ("Question", {"resolvedoutcome"}),
    ("Question", {"text", "outcome"}),
    ("AgentTrade", {"agentuserid", "markettype"}),
    ("NPCTrade", {"npcactorid", "markettype"}),
]
UNUSED_TABLES = {name for name, _ in _UNUSED_MARKS} | {
    "BalanceTransaction",
    "PoolPosition",
    "Post",
    "TradingFee",
    "User",
}
"""Their rows are counted and never stored. `Question` holds each open market's hidden answer."""

_MARKS = [*_UNUSED_MARKS, *((name, table.marks) for name, table in TABLES.items())]
_BY_STEM = {fold(name): name for name in (*UNUSED_TABLES, *TABLES)}


def table_of_row(value: Any) -> str | None:
    """Return the table that a value is a row of, judging by its columns."""
    return table_with_columns(tuple(value)) if isinstance(value, dict) else None


@lru_cache(maxsize=256)
def table_with_columns(columns: tuple[str, ...]) -> str | None:
    """Return the table that has these columns."""
    names = set(map(fold, columns))
    return next((table for table, marks in _MARKS if marks <= names), None)


def table_of_file(path: str) -> str | None:
    """Return the table that a file is named after, with or without a date or a schema.

    >>> table_of_file("dump/public.stock_prices-2025-01-15.csv.gz")
    'StockPrice'
    """
    stem, _ = os.path.splitext(os.path.basename(path).lower().removesuffix(".gz"))
    return _BY_STEM.get(re.sub(r"\d", "", fold(stem)).removeprefix("public").removesuffix("s"))
