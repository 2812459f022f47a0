"""Splitting a file into records: JSON, JSON arrays, JSON Lines and CSV."""

import csv
import io
import json
import re
import zlib
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any, BinaryIO, TextIO

from babylon_rl.ingestion.formats import is_collection, is_record, is_trajectory, members
from babylon_rl.ingestion.markets.recognise import table_of_file, table_with_columns
from babylon_rl.ingestion.markets.rows import TABLES
from babylon_rl.ingestion.refusals import Code, RecordError
from babylon_rl.ingestion.streams import open_text
from babylon_rl.ingestion.values import fold, invalid_json, parse_json, too_deep

MAX_RECORD_BYTES = 32 << 20
MAX_DOCUMENT_CHARS = 256 << 20
"""The most that is held at once: one JSON document, or one line."""
MAX_BAD_RUN = 10_000
"""After this many pieces in a row that are no records, the file is something else."""
MAX_BLANK_RUN = 1_000_000

_BLANK = " \t\r\n\ufeff\0\x1a\x1e\xa0"
_BETWEEN_VALUES = re.compile(f"[{_BLANK},]*")
_THOUSANDS_OR_DECIMALS = re.compile(r"[1-9]\d{0,2}\.\d{3}")
_HEADER_WORDS = {"trajectoryid", "stepsjson", "stockticker", "predictionmarketid"}


@dataclass(slots=True)
class RawRecord:
    """One record of a file, or the part of the file that should have been one."""

    position: str
    payload: bytes | None
    value: Any = None
    scenario: str | None = None
    error: RecordError | None = None
    table: str | None = None
    """The game's table that it is from, where its file's name or its database says so."""


def split_bytes(name: str, data: bytes) -> Iterable[RawRecord]:
    """Most files are one clean record, and need no more than one parse."""
    try:
        if is_trajectory(value := parse_json(data)) and len(data) <= MAX_RECORD_BYTES:
            return [RawRecord("", data, value)]
    except RecordError:
        pass
    return split_stream(name, io.BytesIO(data))


def split_stream(name: str, stream: BinaryIO) -> Iterator[RawRecord]:
    """Yield what can be read. If the file breaks off, the last piece says why."""
    bad_run = 0
    table = table_of_file(name)
    try:
        for piece in _split_text(name.lower().removesuffix(".gz"), open_text(stream)):
            piece.table = table
            yield piece
            bad_run = 0 if table or is_record(piece.value) else bad_run + 1
            if bad_run == MAX_BAD_RUN:
                raise RecordError(
                    Code.NOT_A_TRAJECTORY,
                    f"{MAX_BAD_RUN:,} entries in a row are not trajectories, so the rest was not "
                    "read. Take them out, or move the file out of the source.",
                )
    except RecordError as error:
        yield RawRecord("file", None, error=error, table=table)
    except (EOFError, OSError, UnicodeError, zlib.error) as error:
        yield RawRecord("file", None, error=unreadable(error))


def split_json(position: str, payload: bytes, scenario: str | None = None) -> Iterator[RawRecord]:
    """One JSON value, which is a record or a collection of them."""
    whole = _piece(position, payload, scenario)
    if whole.error is None and not is_collection(whole.value):
        yield whole
        return
    # The standard parser keeps half an emoji as it was, and can pass a member that is too deep.
    try:
        value = json.loads(payload)
        found = [(json.dumps(one), under) for one, under in members(value)]
    except (ValueError, RecursionError):
        value, found = None, []
    if not is_collection(value):
        yield whole
        return
    for number, (member, filed_under) in enumerate(found, 1):
        yield _piece(f"{position} record {number}".strip(), member.encode(), filed_under)


def _piece(position: str, payload: bytes, scenario: str | None) -> RawRecord:
    if len(payload) > MAX_RECORD_BYTES:
        error = _too_large("A record", MAX_RECORD_BYTES, "Split the episode.")
        return RawRecord(position, None, error=error)
    try:
        return RawRecord(position, payload, parse_json(payload), scenario)
    except RecordError as error:
        return RawRecord(position, payload, error=error)


def unreadable(error: Exception) -> RecordError:
    detail = getattr(error, "strerror", None) or error
    return RecordError(Code.UNREADABLE_FILE, f"Cannot read it ({detail}). Copy the file again.")


def _split_text(name: str, text: TextIO) -> Iterator[RawRecord]:
    lines = enumerate(_lines(text), 1)
    filled = ((number, line) for number, line in lines if line.strip(_BLANK))
    head = list(islice(filled, 1))
    if not head:
        if name.endswith(".json"):
            raise invalid_json("the file is empty")
        return
    first = head[0][1].strip(_BLANK)
    if not first.startswith(("{", "[")) and not name.endswith((".json", ".jsonl", ".ndjson")):
        yield from _split_csv(chain(head, lines), table_of_file(name))
        return
    named_lines = name.endswith((".jsonl", ".ndjson"))
    if first in ("{", "[") or (first.startswith("[") and not named_lines):
        by_line = False
    elif not (by_line := named_lines or _is_object(first)):
        head += islice(filled, 1)
        by_line = _is_object(head[-1][1])
    if by_line:
        for number, line in chain(head, filled):
            yield from split_json(f"line {number}", _encoded(line.strip(_BLANK + ",")))
    else:
        document = "".join(line for _, line in head) + text.read(MAX_DOCUMENT_CHARS)
        if len(document) > MAX_DOCUMENT_CHARS:
            raise _too_large("A JSON document", MAX_DOCUMENT_CHARS, "Write it as JSON Lines.")
        yield from _split_document(document.strip(_BLANK))


def _lines(text: TextIO) -> Iterator[str]:
    blank_run = 0
    while line := text.readline(MAX_DOCUMENT_CHARS + 1):
        if (blank_run := blank_run + 1 if line.isspace() else 0) > MAX_BLANK_RUN:
            raise RecordError(
                Code.TOO_LARGE, f"It has over {MAX_BLANK_RUN:,} blank lines in a row. Remove them."
            )
        if len(line) > MAX_DOCUMENT_CHARS:
            raise _too_large("A line", MAX_DOCUMENT_CHARS, "Write one record on each line.")
        yield line


def _split_document(document: str) -> Iterator[RawRecord]:
    """Walk value by value. After a fault, go on from the next line that opens a like value."""
    decoder = json.JSONDecoder()
    in_array = document.startswith("[")
    at, number, sound = int(in_array), 0, True
    while (at := _skip(document, at)) < len(document):
        if document[at] == ("]" if in_array else "["):
            at, in_array = at + 1, not in_array
            continue
        number += 1
        position = f"item {number}" if at else ""
        try:
            _, end = decoder.raw_decode(document, at)
        except (ValueError, RecursionError) as cause:
            error = too_deep() if isinstance(cause, RecursionError) else invalid_json(str(cause))
            indent = document[max(at - 16, 0) : at].rpartition("\n")[2]
            end = document.find("\n" + (indent if indent.isspace() else "") + "{", at)
            end, sound = len(document) if end < 0 else end, False
            yield RawRecord(
                position, _encoded(document[at : min(end, at + MAX_RECORD_BYTES)]), error=error
            )
        else:
            yield from split_json(position, _encoded(document[at:end]))
        at = end
    if in_array and sound:
        raise invalid_json("the array is never closed")


def _split_csv(lines: Iterator[tuple[int, str]], table: str | None) -> Iterator[RawRecord]:
    delimiter, columns = _find_header(lines, table)
    csv.field_size_limit(max(csv.field_size_limit(), MAX_DOCUMENT_CHARS))
    needed = max(index for index, name in enumerate(columns, 1) if name.strip())
    doubtful = _market_columns(columns, table) if delimiter == ";" else []
    taken: list[tuple[int, str]] = []
    again: deque[tuple[int, str]] = deque()

    def feed() -> Iterator[str]:
        while line := again.popleft() if again else next(lines, None):
            taken.append(line)
            yield line[1]

    while (
        cells := next(csv.reader(feed(), delimiter=delimiter, skipinitialspace=True), None)
    ) is not None:
        (number, first_line), *more = taken
        taken.clear()
        if not "".join(cells).strip(_BLANK) or cells == columns:
            continue
        if len(cells) < needed or "".join(cells[len(columns) :]).strip(_BLANK):
            again.extendleft(reversed(more))  # An unclosed quote has swallowed the rows after it.
            error = RecordError(
                Code.INVALID_CSV,
                f"The row has {len(cells)} cells and the header {len(columns)}. Check its quotes.",
            )
            yield RawRecord(f"line {number}", _encoded(first_line), error=error)
        else:
            row = {name: cell for name, cell in zip(columns, cells, strict=False) if name.strip()}
            for piece in split_json(f"line {number}", json.dumps(row).encode()):
                piece.error = piece.error or _ambiguous_point(row, doubtful)
                yield piece


def _market_columns(columns: list[str], table: str | None) -> list[str]:
    """List the columns that are read, if these are of one of the game's market tables."""
    model = TABLES.get(table_with_columns(tuple(columns)) or table or "")
    read = set(map(fold, model.columns())) if model else set()
    return [name for name in columns if fold(name) in read]


def _ambiguous_point(row: dict[str, str], columns: list[str]) -> RecordError | None:
    """Refuse 12.000 between semicolons, since spreadsheets that write those mean 12,000 by it."""
    for name in columns:
        if _THOUSANDS_OR_DECIMALS.fullmatch(cell := row[name].strip()):
            return RecordError(
                Code.AMBIGUOUS,
                f"{name}: between semicolons, the point in {cell!r} may mark decimals or "
                "thousands. Export plain numbers, with commas between the cells.",
            )
    return None


def _find_header(lines: Iterator[tuple[int, str]], table: str | None) -> tuple[str, list[str]]:
    """Look past a title or a `sep=` line, for one that names the table's columns."""
    for _, line in islice(lines, 20):
        for delimiter in ",;\t|":
            columns = next(csv.reader([line[:10_000]], delimiter=delimiter, skipinitialspace=True))
            names = [name for name in map(fold, columns) if name]
            is_a_dump = table_with_columns(tuple(names)) or (table and "id" in names)
            if len(names) > 1 and (is_a_dump or not _HEADER_WORDS.isdisjoint(names)):
                if twice := [name for name in names if names.count(name) > 1]:
                    raise RecordError(
                        Code.AMBIGUOUS, f"Two columns are named {twice[0]}. Remove one of them."
                    )
                return delimiter, columns
    raise RecordError(
        Code.INVALID_CSV,
        "It is not JSON, and no header names trajectoryId, stepsJson or a market table's columns. "
        "Export it with a header.",
    )


def _skip(document: str, at: int) -> int:
    gap = _BETWEEN_VALUES.match(document, at)
    return gap.end() if gap else at


def _is_object(line: str) -> bool:
    try:
        return line.startswith("{") and isinstance(parse_json(_encoded(line)), dict)
    except RecordError:
        return False


def _encoded(text: str) -> bytes:
    """Half an emoji, from a UTF-16 file, goes back to being a JSON escape."""
    return text.encode(errors="backslashreplace")


def _too_large(what: str, limit: int, remedy: str) -> RecordError:
    return RecordError(Code.TOO_LARGE, f"{what} may be at most {limit >> 20} MiB. {remedy}")
