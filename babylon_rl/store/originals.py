"""The two compressed forms in which the store keeps a record exactly as it came.

A record is first stored as a plain zstd frame, which is quick to make. Compaction later replaces
that with the compact form. There the digits are taken out of the text and compressed apart, since
prompts differ mostly in their ids and prices. The text that is left repeats from one record to the
next, and is compressed against a dictionary that was trained on other records.
"""

import struct
from collections.abc import Sequence
from hashlib import sha256

import zstandard
from sqlalchemy import select

from babylon_rl.store.database import Connection
from babylon_rl.store.tables import dictionaries
from babylon_rl.store.upsert import upsert

_COMPACT = b"\x01"
"""The compact form's first byte. A zstd frame begins with another."""
_HEADER = struct.Struct("<c8sI")
"""That byte, the dictionary's digest, and the length of the text's frame. The digits follow it."""

_DIGITS = b"0123456789"
_DIGITS_TO_ZERO = bytes.maketrans(_DIGITS, b"0" * len(_DIGITS))
_NOT_DIGITS = bytes(byte for byte in range(256) if byte not in _DIGITS)
_TEXT_LEVEL = 12
_DICTIONARY_BYTES = 256 << 10

_loaded: dict[bytes, zstandard.ZstdCompressionDict] = {}
"""The dictionaries that this process has read, by the digest of their content."""


class Compressor:
    """Makes the plain form of originals. It is not safe to share between threads."""

    def __init__(self) -> None:
        self._zstd = zstandard.ZstdCompressor(level=1)

    def compress(self, original: bytes) -> bytes:
        """Return the plain form of an original."""
        # zstandard's result keeps all the room that the original took, so it is copied to fit.
        return bytes(memoryview(self._zstd.compress(original)))


class Compactor:
    """Makes the compact form of originals. It is not safe to share between threads."""

    def __init__(self, dictionary: bytes) -> None:
        self.dictionary = dictionary
        self.digest = sha256(dictionary).digest()[:8]
        prepared = zstandard.ZstdCompressionDict(dictionary)
        self._text = zstandard.ZstdCompressor(level=_TEXT_LEVEL, dict_data=prepared)
        self._digits = zstandard.ZstdCompressor(level=1)

    @classmethod
    def trained_on(cls, originals: Sequence[bytes]) -> "Compactor | None":
        """Train a dictionary on some originals, or return None if they are too small for one."""
        samples: list[bytes | bytearray | memoryview] = [
            original[:_DICTIONARY_BYTES].translate(_DIGITS_TO_ZERO) for original in originals
        ]
        try:
            trained = zstandard.train_dictionary(
                _DICTIONARY_BYTES, samples, k=8000, d=8, f=18, split_point=1, level=_TEXT_LEVEL
            )
        except zstandard.ZstdError:
            return None
        return cls(trained.as_bytes())

    def compact(self, original: bytes) -> bytes:
        """Return the compact form of an original."""
        text = self._text.compress(original.translate(_DIGITS_TO_ZERO))
        digits = self._digits.compress(original.translate(None, _NOT_DIGITS))
        return _HEADER.pack(_COMPACT, self.digest, len(text)) + text + digits


def decompress(payload: bytes) -> bytes:
    """Return the original that a payload in the plain form holds."""
    return zstandard.decompress(payload)


def is_compact(payload: bytes) -> bool:
    """Tell whether a payload is in the compact form, and so needs a dictionary."""
    return payload.startswith(_COMPACT)


async def read_original(db: Connection, payload: bytes) -> bytes:
    """Return the original that a payload in either form holds."""
    if not is_compact(payload):
        return decompress(payload)
    import numpy as np  # Slow to import, and most commands read no original.

    _, digest, text_length = _HEADER.unpack_from(payload)
    if digest not in _loaded:
        _loaded[digest] = zstandard.ZstdCompressionDict(await read_dictionary(db, digest.hex()))
    text_end = _HEADER.size + text_length
    text_reader = zstandard.ZstdDecompressor(dict_data=_loaded[digest])
    text = np.frombuffer(text_reader.decompress(payload[_HEADER.size : text_end]), np.uint8).copy()
    text[text == ord("0")] = np.frombuffer(decompress(payload[text_end:]), np.uint8)
    return text.tobytes()


async def add_dictionary(db: Connection, compactor: Compactor) -> None:
    """Store a compactor's dictionary, unless it is there."""
    content = Compressor().compress(compactor.dictionary)
    await upsert(db, dictionaries, [{"digest": compactor.digest.hex(), "content": content}])


async def read_dictionary(db: Connection, digest: str) -> bytes:
    """Return the dictionary whose digest this is, in hexadecimal."""
    query = select(dictionaries.c.content).where(dictionaries.c.digest == digest)
    return decompress((await db.execute(query)).scalar_one())
