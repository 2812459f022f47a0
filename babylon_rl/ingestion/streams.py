"""Opening a file as text, and limiting how far a gzipped one may expand."""

import gzip
import io
import json
from typing import Any, BinaryIO, TextIO, cast

from babylon_rl.ingestion.refusals import Code, RecordError

MAX_EXPANSION = 500
EXPANSION_ALLOWANCE = 16 << 20
"""Gzip may give this many bytes, plus MAX_EXPANSION for each that it takes. Logs give 5 to 50."""
GZIP_MAGIC = b"\x1f\x8b"


def open_text(stream: BinaryIO) -> TextIO:
    """Open a file, gzipped or not, in the encodings that `json.loads` takes: UTF-8, -16 or -32.

    Line ends are left as they are, since a CSV cell may hold any. Bytes that cannot be decoded are
    escaped, so that they cost only the record that has them.
    """
    buffered: io.BufferedReader[Any] = io.BufferedReader(_Counted(stream), 1 << 16)
    if buffered.peek(2).startswith(GZIP_MAGIC):
        buffered = io.BufferedReader(_Inflated(buffered), 1 << 16)
    return io.TextIOWrapper(
        buffered, json.detect_encoding(buffered.peek(4)[:4]), "surrogateescape", newline=""
    )


class _Counted(io.RawIOBase):
    def __init__(self, stream: BinaryIO | gzip.GzipFile) -> None:
        self.stream = stream
        self.count = 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        # read1 hands over what a cut-off gzip file does hold, before it fails.
        data = getattr(self.stream, "read1", self.stream.read)(len(buffer))
        buffer[: len(data)] = data
        self.count += len(data)
        return len(data)


class _Inflated(_Counted):
    def __init__(self, compressed: "io.BufferedReader[Any]") -> None:
        self.compressed = _Counted(cast(BinaryIO, compressed))
        super().__init__(gzip.GzipFile(fileobj=cast(BinaryIO, self.compressed)))

    def readinto(self, buffer: Any) -> int:
        if self.count > EXPANSION_ALLOWANCE + MAX_EXPANSION * self.compressed.count:
            raise RecordError(
                Code.TOO_LARGE,
                f"It expands more than {MAX_EXPANSION} times. If it is sound, unzip it first.",
            )
        return super().readinto(buffer)
