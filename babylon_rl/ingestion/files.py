"""Splitting a file into raw records, whether it is JSON, a JSON array, JSON Lines or CSV."""

import csv
import io
import json
import re
import zlib
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from typing import BinaryIO, TextIO

from babylon_rl.ingestion.csv_rows import split_csv
from babylon_rl.ingestion.formats import is_record, is_trajectory
from babylon_rl.ingestion.markets.rows import table_of_file
from babylon_rl.ingestion.raw_records import (
    MAX_DOCUMENT_CHARS,
    MAX_RECORD_BYTES,
    RawRecord,
    as_original,
    is_too_dense,
    read_record,
    split_json,
    too_large,
    too_many_values,
)
from babylon_rl.ingestion.refusals import Code, RecordError, unforeseen
from babylon_rl.ingestion.streams import open_text
from babylon_rl.ingestion.values import BLANK, invalid_json, too_deep

MAX_BAD_RUN = 10_000
"""After this many entries in a row that are no records, the file is taken to be something else."""
MAX_BLANK_RUN = 1_000_000

_CHARS_AT_ONCE = 1 << 18
_BETWEEN_VALUES = re.compile(f"[{BLANK},]*")


def split_bytes(name: str, data: bytes) -> Iterable[RawRecord]:
    """Return the records of a small file. Most are one clean record, and need only one parse."""
    whole = read_record("", data)
    if is_trajectory(whole.value):
        return [whole]
    return split_stream(name, io.BytesIO(data))


def split_stream(name: str, stream: BinaryIO) -> Iterator[RawRecord]:
    """Yield the records that can be read. If the file breaks off, the last one says why."""
    bad_run = 0
    table = table_of_file(name)
    try:
        for raw in _split_text(name.lower().removesuffix(".gz"), open_text(stream)):
            raw.table = table
            yield raw
            bad_run = 0 if table or is_record(raw.value) else bad_run + 1
            if bad_run == MAX_BAD_RUN:
                raise RecordError(
                    Code.NOT_A_TRAJECTORY,
                    f"{MAX_BAD_RUN:,} entries in a row are not trajectories, so the rest was not "
                    "read. Take them out, or move the file out of the source.",
                )
    except RecordError as error:
        yield RawRecord("file", None, error=error, table=table)
    except (EOFError, OSError, UnicodeError, zlib.error) as error:
        yield unreadable_file(error)
    except (MemoryError, RecursionError, csv.Error) as error:
        yield RawRecord("file", None, error=unforeseen(error))


def unreadable_file(error: Exception) -> RawRecord:
    """Return the record that stands for a file which could not be read to its end."""
    detail = getattr(error, "strerror", None) or error
    refusal = RecordError(Code.UNREADABLE_FILE, f"Cannot read it ({detail}). Copy the file again.")
    return RawRecord("file", None, error=refusal)


def _split_text(name: str, text: TextIO) -> Iterator[RawRecord]:
    lines = enumerate(_lines(text), 1)
    filled = ((number, line) for number, line in lines if line.strip(BLANK))
    head = list(islice(filled, 1))
    if not head:
        if name.endswith(".json"):
            raise invalid_json("the file is empty")
        return
    first = head[0][1].strip(BLANK)
    is_named_as_lines = name.endswith((".jsonl", ".ndjson"))
    if not (first.startswith(("{", "[")) or is_named_as_lines or name.endswith(".json")):
        yield from split_csv(chain(head, lines), table_of_file(name))
        return

    if first in ("{", "[") or (first.startswith("[") and not is_named_as_lines):
        is_by_line = False
    elif is_named_as_lines or _is_object(first):
        is_by_line = True
    else:  # The first line may be damaged, so the second decides.
        head += islice(filled, 1)
        is_by_line = _is_object(head[-1][1])

    if is_by_line:
        for number, line in chain(head, filled):
            yield from split_json(f"line {number}", as_original(line.strip(BLANK + ",")))
    else:
        yield from _split_document(_read_document([line for _, line in head], text))


def _read_document(head: list[str], text: TextIO) -> str:
    """Read the rest of a file in parts, since one long read would reserve room for all of it."""
    parts = list(head)
    length = sum(map(len, parts))
    while length <= MAX_DOCUMENT_CHARS:
        parts.append(text.read(_CHARS_AT_ONCE))
        if not parts[-1]:
            return "".join(parts)
        length += len(parts[-1])
    raise too_large("A JSON document", MAX_DOCUMENT_CHARS, "Write it as JSON Lines.")


def _lines(text: TextIO) -> Iterator[str]:
    blank_run = 0
    while line := text.readline(MAX_DOCUMENT_CHARS + 1):
        blank_run = blank_run + 1 if line.isspace() else 0
        if blank_run > MAX_BLANK_RUN:
            raise RecordError(
                Code.TOO_LARGE, f"It has over {MAX_BLANK_RUN:,} blank lines in a row. Remove them."
            )
        if len(line) > MAX_DOCUMENT_CHARS:
            raise too_large("A line", MAX_DOCUMENT_CHARS, "Write one record on each line.")
        yield line


def _split_document(document: str) -> Iterator[RawRecord]:
    """Walk a document value by value, so that a fault costs only the value that has it."""
    if is_too_dense(as_original(document)):
        raise too_many_values()
    document = document.strip(BLANK)
    decoder = json.JSONDecoder()
    in_array = document.startswith("[")
    start = _next_value(document, 1 if in_array else 0)
    number, is_sound = 0, True
    while start < len(document):
        if document[start] == ("]" if in_array else "["):
            in_array = not in_array
            start = _next_value(document, start + 1)
            continue
        number += 1
        position = f"item {number}" if start else ""
        try:
            end = decoder.raw_decode(document, start)[1]
        except (ValueError, RecursionError) as cause:
            error = too_deep() if isinstance(cause, RecursionError) else invalid_json(str(cause))
            end, is_sound = _next_like_value(document, start), False
            damaged = document[start : min(end, start + MAX_RECORD_BYTES)]
            yield RawRecord(position, as_original(damaged), error=error)
        else:
            yield from split_json(position, as_original(document[start:end]))
        start = _next_value(document, end)
    if in_array and is_sound:
        raise invalid_json("the array is never closed")


def _next_value(document: str, start: int) -> int:
    gap = _BETWEEN_VALUES.match(document, start)
    return gap.end() if gap else start


def _next_like_value(document: str, start: int) -> int:
    """Find the next line that opens an object at the same indentation, or else the end."""
    indent = document[max(start - 16, 0) : start].rpartition("\n")[2]
    found = document.find("\n" + (indent if indent.isspace() else "") + "{", start)
    return len(document) if found < 0 else found


def _is_object(line: str) -> bool:
    return line.startswith("{") and isinstance(read_record("", as_original(line)).value, dict)
