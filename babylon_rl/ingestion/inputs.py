"""An input is one file, S3 object or database row. Its stamp changes whenever it does."""

from collections.abc import Iterable, Iterator
from typing import BinaryIO, NamedTuple

from babylon_rl.ingestion.examine import ExaminedRecord, Examiner
from babylon_rl.ingestion.files import RawRecord, split_bytes, split_stream, unreadable
from babylon_rl.ingestion.values import storable
from babylon_rl.settings import IngestSettings
from babylon_rl.store import bucket

SMALL_BYTES = 4 << 20
"""A file up to this size is read whole, by a worker. A larger or gzipped one is streamed."""

SUFFIXES = (".json", ".jsonl", ".ndjson", ".csv", ".tsv")
_NEIGHBOURS = {"state.json", "ground-truth.json", "metadata.json", "ruler_scores.json"}


class Input(NamedTuple):
    location: str
    stamp: str
    size: int = 0

    @property
    def name(self) -> str:
        return storable(self.location)

    @property
    def is_small(self) -> bool:
        return self.size <= SMALL_BYTES and not self.location.lower().endswith(".gz")

    def open(self) -> BinaryIO:
        if bucket.is_url(self.location):
            return bucket.open_object(self.location)
        return open(self.location, "rb", buffering=0)


def is_hidden(name: str) -> bool:
    """What operating systems and editors leave lying about."""
    return name.startswith((".", "~$")) or name == "__MACOSX"


def may_hold_records(file_name: str) -> bool:
    name = file_name.lower().removesuffix(".gz")
    return name.endswith(SUFFIXES) and name not in _NEIGHBOURS


def read_small(
    inputs: list[Input], settings: IngestSettings, validate: bool
) -> list[list[ExaminedRecord]]:
    """A worker's job: everything in each of some small files."""
    examine = Examiner(settings, validate=validate)
    return [list(map(examine, _read_whole(one))) for one in inputs]


def read_large(one: Input) -> Iterator[RawRecord]:
    try:
        with one.open() as stream:
            yield from split_stream(one.location, stream)
    except OSError as error:
        yield RawRecord("file", None, error=unreadable(error))


def _read_whole(one: Input) -> Iterable[RawRecord]:
    try:
        with one.open() as stream:
            return split_bytes(one.location, stream.read())
    except OSError as error:
        return [RawRecord("file", None, error=unreadable(error))]
