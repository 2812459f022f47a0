"""Raw records: the JSON values that an input holds, and the limits on their size."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from babylon_rl.ingestion.formats import is_collection, members
from babylon_rl.ingestion.refusals import Code, RecordError
from babylon_rl.ingestion.values import parse_json

MAX_RECORD_BYTES = 32 << 20
MAX_DOCUMENT_CHARS = 256 << 20
"""The most text that is held at once: one JSON document, or one line."""
MAX_VALUES = 1_000_000
"""The most values in a record. Parsed, `{},` takes a hundred times the room of its text."""
CONTAINER_WEIGHT = 4
"""How many values an object or an array counts as."""
BYTES_PER_EXTRA_VALUE = 4
"""A collection may have one more value than a record for each this many bytes of its length."""

_OPENINGS = (b"{", b"[", b"u007b", b"u007B", b"u005b", b"u005B")
"""The escaped ones count because a field such as `stepsJson` holds JSON inside a string."""


@dataclass(slots=True)
class RawRecord:
    """One record of an input, or the part of the input that should have been one."""

    position: str
    original: bytes | None
    value: Any = None
    scenario: str | None = None
    """The scenario that the collection around it is filed under."""
    error: RecordError | None = None
    table: str | None = None
    """The game's table that it is from, where its file's name or its database says so."""


def read_record(position: str, original: bytes, scenario: str | None = None) -> RawRecord:
    """Parse one JSON value within the limits on a record, or say why it cannot be parsed."""
    if len(original) > MAX_RECORD_BYTES:
        error = too_large("A record", MAX_RECORD_BYTES, "Split the episode.")
        return RawRecord(position, None, error=error)
    if _has_more_values(original, MAX_VALUES):
        return RawRecord(position, original, error=too_many_values())
    try:
        return RawRecord(position, original, parse_json(original), scenario)
    except RecordError as error:
        return RawRecord(position, original, error=error)


def split_json(position: str, original: bytes, scenario: str | None = None) -> Iterator[RawRecord]:
    """Yield the records of one JSON value, which is a record or a collection of them."""
    whole = read_record(position, original, scenario)
    if (whole.error is None and not is_collection(whole.value)) or is_too_dense(original):
        yield whole
        return
    # The standard parser keeps half an emoji as it was, and can pass a member that is too deep.
    try:
        collection = json.loads(original)
    except (ValueError, RecursionError):
        collection = None
    if not is_collection(collection):
        yield whole
        return
    whole.value = None  # Or the collection would be held twice.
    for number, (member, filed_under) in enumerate(members(collection), 1):
        member_position = f"{position} record {number}".strip()
        yield read_record(member_position, json.dumps(member).encode(), filed_under)


def is_too_dense(collection: bytes) -> bool:
    """Tell whether some JSON holds so many values for its length that it must not be parsed."""
    return _has_more_values(collection, MAX_VALUES + len(collection) // BYTES_PER_EXTRA_VALUE)


def as_original(text: str) -> bytes:
    """Encode text as UTF-8. Bytes that could not be decoded go back to being what they were."""
    return text.encode(errors="surrogateescape")


def too_large(what: str, limit: int, remedy: str) -> RecordError:
    """Return the refusal of something that is longer than a limit in bytes."""
    return RecordError(Code.TOO_LARGE, f"{what} may be at most {limit >> 20} MiB. {remedy}")


def too_many_values() -> RecordError:
    """Return the refusal of JSON that would take too much memory to parse."""
    return RecordError(
        Code.TOO_LARGE,
        f"It holds over {MAX_VALUES:,} JSON values, counting each object or array as "
        f"{CONTAINER_WEIGHT}. Write one record on each line, and split any very long episode.",
    )


def _has_more_values(data: bytes, limit: int) -> bool:
    """Judge by the commas and brackets, inside strings too, since that needs no parsing."""
    if len(data) * CONTAINER_WEIGHT <= limit:
        return False
    return data.count(b",") + CONTAINER_WEIGHT * sum(map(data.count, _OPENINGS)) > limit
