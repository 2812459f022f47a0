"""Token sequences as a prefix tree, so that a shared beginning is computed once.

Sorted, each sequence shares as much with the one before it as with any. Appending only what is new
therefore lays the tree out depth first, and a node's descendants are the run of nodes after it.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field


def shared_length(first: Sequence[int], second: Sequence[int]) -> int:
    """Return the length of the prefix that two sequences share."""
    for position, (left, right) in enumerate(zip(first, second, strict=False)):
        if left != right:
            return position
    return min(len(first), len(second))


@dataclass
class Tree:
    """A prefix tree in depth-first order. `tokens` and `positions` have an entry for each node."""

    start: int = 0
    """How many tokens begin every sequence and have been computed already. They get no node."""
    tokens: list[int] = field(default_factory=list)
    positions: list[int] = field(default_factory=list)
    _path: list[int] = field(default_factory=list)

    def add(self, sequence: Sequence[int]) -> list[int]:
        """Add a sequence, and return the node of each of its tokens from `start` on."""
        suffix = sequence[self.start :]
        shared = shared_length([self.tokens[node] for node in self._path], suffix)
        self._path[shared:] = range(len(self.tokens), len(self.tokens) + len(suffix) - shared)
        self.tokens += suffix[shared:]
        self.positions += range(self.start + shared, len(sequence))
        return list(self._path)

    def descendants_end(self) -> list[int]:
        """Return, for each key, the index after its last descendant.

        Keys are numbered through the tokens before the tree, and then through its nodes. A node
        sees exactly the keys that are not after it, and whose descendants end after it.
        """
        total = self.start + len(self.tokens)
        ends = [total] * total
        path = list(range(self.start))
        for index, depth in enumerate(self.positions, self.start):
            while len(path) > depth:
                ends[path.pop()] = index
            path.append(index)
        return ends
