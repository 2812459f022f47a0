"""Token sequences as a prefix tree, so that a shared beginning is computed once.

Sorted, each sequence shares as much with the one before it as with any. Appending only what is new
therefore lays the tree out depth first, and a node's descendants are the run of nodes after it.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field


def shared_length(one: Sequence[int], other: Sequence[int]) -> int:
    forks = (at for at, pair in enumerate(zip(one, other, strict=False)) if pair[0] != pair[1])
    return next(forks, min(len(one), len(other)))


@dataclass
class Tree:
    """`tokens` and `positions` have an entry for each node."""

    start: int = 0
    """How many tokens begin every sequence and have been computed already. They get no node."""
    tokens: list[int] = field(default_factory=list)
    positions: list[int] = field(default_factory=list)
    _path: list[int] = field(default_factory=list)

    def add(self, sequence: Sequence[int]) -> list[int]:
        """Returns the node of each of its tokens from `start` on."""
        own = sequence[self.start :]
        shared = shared_length([self.tokens[node] for node in self._path], own)
        self._path[shared:] = range(len(self.tokens), len(self.tokens) + len(own) - shared)
        self.tokens += own[shared:]
        self.positions += range(self.start + shared, len(sequence))
        return list(self._path)
