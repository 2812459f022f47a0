"""Splitting a CSV or TSV dump of one of the game's tables into raw records."""

import csv
import json
import re
from collections import deque
from collections.abc import Iterator
from itertools import chain

from babylon_rl.ingestion import spreadsheets
from babylon_rl.ingestion.markets.rows import TABLES, table_with_columns
from babylon_rl.ingestion.raw_records import MAX_DOCUMENT_CHARS, RawRecord, as_original, split_json
from babylon_rl.ingestion.refusals import Code, RecordError
from babylon_rl.ingestion.values import BLANK, fold

_HEADER_WORDS = {
    "trajectoryid",
    "stepsjson",
    "stockticker",
    "predictionmarketid",
    "resultat",
    "orders",
}
_ESCAPES = {"\\": "\\", "n": "\n", "r": "\r", "t": "\t", "b": "\b", "f": "\f", "v": "\v"}
_NULL = "\\N"

NumberedLine = tuple[int, str]


def split_csv(lines: Iterator[NumberedLine], table: str | None) -> Iterator[RawRecord]:
    """Yield each row as a JSON object. `table` is the one that the file is named after, if any."""
    delimiter, columns = _find_header(lines, table)
    csv.field_size_limit(max(csv.field_size_limit(), MAX_DOCUMENT_CHARS))
    needed_cells = max(index for index, name in enumerate(columns, 1) if name.strip())
    market_columns = _market_columns(columns, table)
    row_lines: list[NumberedLine] = []
    put_back: deque[NumberedLine] = deque()

    def feed() -> Iterator[str]:
        while line := put_back.popleft() if put_back else next(lines, None):
            row_lines.append(line)
            yield line[1]

    while line := next(feed(), None):
        cells = _from_postgres_text(line, len(columns)) if delimiter == "\t" else None
        rows = csv.reader(chain([line], feed()), delimiter=delimiter, skipinitialspace=True)
        cells = cells or next(rows, [])
        (number, first_line), *later_lines = row_lines
        row_lines.clear()
        if not "".join(cells).strip(BLANK) or cells == columns:
            continue
        if len(cells) < needed_cells or "".join(cells[len(columns) :]).strip(BLANK):
            put_back.extendleft(reversed(later_lines))  # An unclosed quote has swallowed them.
            error = RecordError(
                Code.INVALID_CSV,
                f"The row has {len(cells)} cells and the header {len(columns)}. Check its quotes.",
            )
            yield RawRecord(f"line {number}", as_original(first_line), error=error)
            continue
        row = {name: cell for name, cell in zip(columns, cells, strict=False) if name.strip()}
        for raw in split_json(f"line {number}", as_original(json.dumps(row, ensure_ascii=False))):
            raw.error = raw.error or spreadsheets.ambiguous_point(row, market_columns, delimiter)
            yield raw


def _from_postgres_text(line: str, count: int) -> list[str] | None:
    """Split a row that PostgreSQL's `COPY` wrote as text, or return None if it cannot be one.

    That format has no quotes, and escapes with backslashes. So does the JSON in a plain TSV, which
    shows itself by an escape that `COPY` never writes, or by breaking once it is unescaped.
    """
    cells = line.rstrip("\r\n").split("\t")
    is_quoted = _NULL not in cells and any(cell.startswith('"') for cell in cells)
    if "\\" not in line or len(cells) != count or is_quoted:
        return None
    try:
        plain = [
            "" if cell == _NULL else re.sub(r"\\(.?)", lambda match: _ESCAPES[match[1]], cell)
            for cell in cells
        ]
        for cell, text in zip(cells, plain, strict=True):
            if text != cell and text.startswith(("[{", '{"')):
                json.loads(text)
    except (KeyError, ValueError, RecursionError):
        return None
    return plain


def _find_header(lines: Iterator[NumberedLine], table: str | None) -> tuple[str, list[str]]:
    """Return the delimiter and the columns of the first line that names a table's columns."""
    for delimiter, columns in spreadsheets.possible_headers(line for _, line in lines):
        names = [name for name in map(fold, columns) if name]
        is_market_dump = table_with_columns(tuple(names)) or (table and "id" in names)
        if len(names) > 1 and (is_market_dump or not _HEADER_WORDS.isdisjoint(names)):
            repeated = [name for name in names if names.count(name) > 1]
            if repeated:
                raise RecordError(
                    Code.AMBIGUOUS, f"Two columns are named {repeated[0]}. Remove one of them."
                )
            return delimiter, columns
    raise RecordError(
        Code.INVALID_CSV,
        "It is not JSON, and no header names trajectoryId, stepsJson or a market table's columns. "
        "Export it with a header.",
    )


def _market_columns(columns: list[str], table: str | None) -> list[str]:
    """List the columns that are read, if these are of a market table, or of results."""
    model = TABLES.get(table_with_columns(tuple(columns)) or table or "")
    read = set(map(fold, model.columns())) if model else {"result"}
    return [name for name in columns if fold(name) in read]
