"""From a file's bytes to its text: gzip, and whatever encoding it was saved in."""

import codecs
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
    """Line ends are left as they are, since a CSV cell may hold any."""
    buffered: io.BufferedReader[Any] = io.BufferedReader(_Counted(stream), 1 << 16)
    if buffered.peek(2).startswith(GZIP_MAGIC):
        buffered = io.BufferedReader(_Inflated(buffered), 1 << 16)
    encoding = json.detect_encoding(buffered.peek(4)[:4])
    errors = "babylon_rl.windows_1252" if encoding.startswith("utf-8") else "surrogatepass"
    return io.TextIOWrapper(buffered, encoding=encoding, errors=errors, newline="")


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


def _as_windows_1252(error: UnicodeError) -> tuple[str, int]:
    """Bytes that are not UTF-8 are what Excel and Notepad write on Windows in the West."""
    assert isinstance(error, UnicodeDecodeError)
    data = error.object[error.start : error.start + 3]
    if len(data) == 3 and data[0] == 0xED and data[1] >= 0xA0:  # Half an emoji, written raw.
        return "\ufffd", error.start + 3
    return data[:1].decode("cp1252", errors="replace"), error.start + 1


codecs.register_error("babylon_rl.windows_1252", _as_windows_1252)
