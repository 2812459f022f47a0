"""Samples packed as prefix trees, so that a shared beginning is computed once.

Sorted, each sample shares as much with the one before it as with any. Appending only what is new
therefore lays the tree out depth first, and a node's descendants are the run of nodes after it.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

import torch

from babylon_rl.training.samples import Sample


@dataclass
class Row:
    """One forward pass. `tokens` and `positions` have an entry for each node of the tree."""

    samples: list[Sample] = field(default_factory=list)
    tokens: list[int] = field(default_factory=list)
    positions: list[int] = field(default_factory=list)
    predictors: list[int] = field(default_factory=list)
    """For each reply token of each sample in turn, the node whose output predicts it."""
    _path: list[int] = field(default_factory=list)

    def new_tokens(self, sample: Sample) -> int:
        last = self.samples[-1].inputs if self.samples else ()
        inputs = sample.inputs
        forks = (
            at for at, pair in enumerate(zip(last, inputs, strict=False)) if pair[0] != pair[1]
        )
        return len(inputs) - next(forks, min(len(last), len(inputs)))

    def add(self, sample: Sample) -> None:
        inputs, new = sample.inputs, self.new_tokens(sample)
        shared = len(inputs) - new
        self._path[shared:] = range(len(self.tokens), len(self.tokens) + new)
        self.tokens += inputs[shared:]
        self.positions += range(shared, len(inputs))
        self.predictors += self._path[len(sample.prompt) - 1 :]
        self.samples.append(sample)

    def visibility(self, device: torch.device) -> torch.Tensor:
        """A square mask that lets each node see itself and its ancestors."""
        size = len(self.tokens)
        subtree_end = [size] * size
        path: list[int] = []
        for node, depth in enumerate(self.positions):
            while len(path) > depth:
                subtree_end[path.pop()] = node
            path.append(node)
        node_T = torch.arange(size, device=device)
        end_T = torch.tensor(subtree_end, device=device)
        return (node_T[None, :] <= node_T[:, None]) & (node_T[:, None] < end_T[None, :])


def pack(samples: Iterable[Sample], row_tokens: int) -> Iterator[Row]:
    """Fill rows of at most `row_tokens` nodes. A longer sample gets a row to itself."""
    row = Row()
    for sample in sorted(samples, key=lambda sample: sample.inputs):
        if row.samples and len(row.tokens) + row.new_tokens(sample) > row_tokens:
            yield row
            row = Row()
        row.add(sample)
    if row.samples:
        yield row
