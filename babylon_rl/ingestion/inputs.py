"""An input is one file, S3 object or database row. Its stamp changes whenever it does."""

from collections.abc import Iterable, Iterator
from itertools import islice
from typing import BinaryIO, NamedTuple

from babylon_rl.ingestion.examine import ExaminedRecord, Examiner, ReadOptions
from babylon_rl.ingestion.files import split_bytes, split_stream, unreadable_file
from babylon_rl.ingestion.raw_records import RawRecord
from babylon_rl.ingestion.values import storable
from babylon_rl.store import bucket

SMALL_BYTES = 4 << 20
"""A file up to this size is read whole, by a worker. A larger or gzipped one is streamed."""
MAX_HELD_RECORDS = 50_000
"""The most records that a worker holds at once. The files beyond that are streamed too."""

SUFFIXES = (".json", ".jsonl", ".ndjson", ".csv", ".tsv")
_NEIGHBOURS = {"state.json", "ground-truth.json", "metadata.json", "ruler_scores.json"}


class Input(NamedTuple):
    """A file, an S3 object or a database row, with a stamp of its present state."""

    location: str
    stamp: str
    size: int = 0

    @property
    def name(self) -> str:
        """Its location, as the store can hold it."""
        return storable(self.location)

    @property
    def is_small(self) -> bool:
        """Whether it is read whole."""
        return self.size <= SMALL_BYTES and not self.location.lower().endswith(".gz")

    def open(self) -> BinaryIO:
        """Open it for reading, if it is a file or an object."""
        if bucket.is_url(self.location):
            return bucket.open_object(self.location)
        return open(self.location, "rb", buffering=0)


def is_hidden(name: str) -> bool:
    """Tell whether a name is one that operating systems and editors leave lying about."""
    return name.startswith((".", "~$")) or name == "__MACOSX"


def may_hold_records(file_name: str) -> bool:
    """Tell by its name whether a file in a folder is to be read."""
    name = file_name.lower().removesuffix(".gz")
    return name.endswith(SUFFIXES) and name not in _NEIGHBOURS


def read_small(files: list[Input], options: ReadOptions) -> list[list[ExaminedRecord]]:
    """Return the records of each of some small files. This is a worker's job.

    It stops before the file that would take it past `MAX_HELD_RECORDS`.
    """
    examiner = Examiner(options)
    examined = []
    room = MAX_HELD_RECORDS
    for file in files:
        records = list(map(examiner.examine, islice(_read_whole(file), room + 1)))
        room -= len(records)
        if room < 0:
            break
        examined.append(records)
    return examined


def read_large(file: Input) -> Iterator[RawRecord]:
    """Yield a file's records without holding the whole file."""
    try:
        with file.open() as stream:
            yield from split_stream(file.location, stream)
    except OSError as error:
        yield unreadable_file(error)


def _read_whole(file: Input) -> Iterable[RawRecord]:
    try:
        with file.open() as stream:
            return split_bytes(file.location, stream.read())
    except OSError as error:
        return [unreadable_file(error)]
