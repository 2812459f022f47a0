"""How a step's samples are divided into forward passes.

A tree too large for one pass is walked depth first: a prefix that several micro-batches share is
computed once, and kept while they use it. So `training.row_tokens`, the size of a micro-batch,
changes the memory needed and hardly the work.
"""

from bisect import bisect_left
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import groupby, pairwise

from babylon_rl.models.prefix_tree.tree import Tree, shared_length
from babylon_rl.training.samples import Sample

_SHORTEST_PREFIX = 32
"""A pass of its own reads every weight, which costs more than repeating fewer tokens than this."""


@dataclass
class MicroBatch:
    """One forward pass that ends in a loss."""

    tree: Tree = field(default_factory=Tree)
    samples: list[Sample] = field(default_factory=list)
    predictors: list[int] = field(default_factory=list)
    """For each reply token of each sample in turn, the node whose output predicts it."""

    @classmethod
    def of(cls, samples: Iterable[Sample], start: int = 0) -> "MicroBatch":
        """Lay samples out as one tree, leaving out the `start` tokens that they all begin with."""
        row = cls(Tree(start), in_order(samples))
        for sample in row.samples:
            row.predictors += row.tree.add(sample.inputs)[len(sample.prompt) - 1 - start :]
        return row


@dataclass(frozen=True)
class SharedPrefix:
    """Prompt tokens that everything in `branches` begins with."""

    tree: Tree
    branches: "list[MicroBatch | SharedPrefix]"


def in_order(samples: Iterable[Sample]) -> list[Sample]:
    """Sort samples by their tokens, which puts those that share a prefix side by side."""
    return sorted(samples, key=lambda sample: sample.inputs)


def distinct_tokens(ordered: Sequence[Sample]) -> int:
    """Return the number of nodes in the prefix tree of these sorted samples."""
    repeats = sum(shared_length(left.inputs, right.inputs) for left, right in pairwise(ordered))
    return sum(len(sample.inputs) for sample in ordered) - repeats


def computed_tokens(pieces: Iterable[MicroBatch | SharedPrefix]) -> int:
    """Return the number of tokens that go through the model for these pieces."""
    total = 0
    for piece in pieces:
        total += len(piece.tree.tokens)
        if isinstance(piece, SharedPrefix):
            total += computed_tokens(piece.branches)
    return total


def pack_whole(groups: Iterable[Sequence[Sample]], row_tokens: int) -> list[MicroBatch]:
    """Pack groups into rows without dividing any, for a loss that needs a whole group at once."""
    runs = sorted(map(in_order, groups), key=lambda run: run[0].inputs)
    return [MicroBatch.of(run) for run in _fill(runs, row_tokens)]


def pack_on_prefixes(
    samples: Iterable[Sample], row_tokens: int, start: int = 0
) -> list[MicroBatch | SharedPrefix]:
    """Pack samples into micro-batches of `row_tokens`, under the prefixes that those share."""
    parts = list(_divide(in_order(samples), row_tokens, start))
    runs = _fill([part for part in parts if isinstance(part, list)], start + row_tokens)
    return [
        *(part for part in parts if isinstance(part, SharedPrefix)),
        *(MicroBatch.of(run, start) for run in runs),
    ]


def share_out(samples: Iterable[Sample], ranks: int) -> list[list[Sample]]:
    """Split the sorted samples among the ranks, so that the busiest has the fewest tokens."""
    ordered = in_order(samples)
    if ranks == 1 or not ordered:
        return [ordered] + [[] for _ in range(ranks - 1)]
    inputs = [sample.inputs for sample in ordered]
    shared = [0, *(shared_length(left, right) for left, right in pairwise(inputs))]

    def split(limit: int) -> list[list[Sample]]:
        shares: list[list[Sample]] = []
        size = 0
        for sample, tokens, repeated in zip(ordered, inputs, shared, strict=True):
            size += len(tokens) - repeated
            if not shares or size > limit:
                shares.append([])
                size = len(tokens)
            shares[-1].append(sample)
        return shares

    limits = range(sum(map(len, inputs)) + 1)
    shares = split(bisect_left(limits, True, key=lambda limit: len(split(limit)) <= ranks))
    return shares + [[] for _ in range(ranks - len(shares))]


def _divide(
    ordered: list[Sample], row_tokens: int, start: int
) -> Iterator[list[Sample] | SharedPrefix]:
    """Divide sorted samples into runs that fit a micro-batch, and shared prefixes."""
    if not ordered:
        return
    first, last = ordered[0].inputs, ordered[-1].inputs
    if first == last or distinct_tokens(ordered) - start <= row_tokens:
        yield ordered
        return
    fork = shared_length(first, last)
    end = min(fork, *(len(sample.prompt) - 1 for sample in ordered))
    if end - start >= _SHORTEST_PREFIX:
        tree = Tree(start)
        tree.add(first[:end])
        yield SharedPrefix(tree, pack_on_prefixes(ordered, row_tokens, end))
        return
    for _, branch in groupby(ordered, lambda sample: sample.inputs[fork : fork + 1]):
        yield from _divide(list(branch), row_tokens, start)


def _fill(runs: Iterable[list[Sample]], limit: int) -> list[list[Sample]]:
    """Join neighbouring runs while their distinct tokens stay within the limit."""
    filled: list[list[Sample]] = []
    size = 0
    for run in runs:
        whole = distinct_tokens(run)
        new = whole - shared_length(filled[-1][-1].inputs, run[0].inputs) if filled else whole
        if filled and size + new <= limit:
            filled[-1] += run
            size += new
        else:
            filled.append(list(run))
            size = whole
    return filled
