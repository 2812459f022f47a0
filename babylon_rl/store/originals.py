"""The compressed form in which the store keeps a record exactly as it came."""

import zstandard


class Compressor:
    """Compresses originals. It is not safe to share between threads."""

    def __init__(self) -> None:
        self._zstd = zstandard.ZstdCompressor(level=1)

    def compress(self, original: bytes) -> bytes:
        """Return the payload that is stored for an original."""
        return self._zstd.compress(original)


def decompress(payload: bytes) -> bytes:
    """Return the original that a payload holds."""
    return zstandard.decompress(payload)
