"""How a step's samples are divided into forward passes.

A tree too large for one pass is walked depth first: a stem that several rows share is computed
once, and kept while they hang from it. So the size of a row changes memory, and hardly the work.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import groupby, pairwise

from babylon_rl.models.prefix_tree.tree import Tree, shared_length
from babylon_rl.training.samples import Sample

_SHORTEST_STEM = 32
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
    return sorted(samples, key=lambda sample: sample.inputs)


def distinct_tokens(ordered: Sequence[Sample]) -> int:
    repeats = sum(shared_length(one.inputs, other.inputs) for one, other in pairwise(ordered))
    return sum(len(sample.inputs) for sample in ordered) - repeats


def computed_tokens(pieces: Iterable[MicroBatch | SharedPrefix]) -> int:
    return sum(
        len(one.tree.tokens)
        + (computed_tokens(one.branches) if isinstance(one, SharedPrefix) else 0)
        for one in pieces
    )


def pack(samples: Iterable[Sample], row_tokens: int) -> list[MicroBatch]:
    """Rows of at most `row_tokens` nodes that stand alone. A longer sample gets one to itself."""
    return [MicroBatch.of(run) for run in _fill([[one] for one in in_order(samples)], row_tokens)]


def pack_whole(groups: Iterable[Sequence[Sample]], row_tokens: int) -> list[MicroBatch]:
    """Pack groups into rows without dividing any, for a loss that needs a whole group at once."""
    runs = sorted(map(in_order, groups), key=lambda run: run[0].inputs)
    return [MicroBatch.of(run) for run in _fill(runs, row_tokens)]


def pack_on_prefixes(
    samples: Iterable[Sample], row_tokens: int, start: int = 0
) -> list[MicroBatch | SharedPrefix]:
    parts = list(_divide(in_order(samples), row_tokens, start))
    runs = _fill([part for part in parts if isinstance(part, list)], start + row_tokens)
    return [
        *(part for part in parts if isinstance(part, SharedPrefix)),
        *(MicroBatch.of(r, start) for r in runs),
    ]


def share_out(samples: Iterable[Sample], ranks: int) -> list[list[Sample]]:
    """Neighbours stay together, and the rank with the most distinct tokens has as few as can be."""
    singles = [[one] for one in in_order(samples)]
    low, high = 0, sum(len(one.inputs) for (one,) in singles)
    while ranks > 1 and low < high:
        middle = (low + high) // 2
        low, high = (low, middle) if len(_fill(singles, middle)) <= ranks else (middle + 1, high)
    shares = _fill(singles, high)
    return shares + [[] for _ in range(ranks - len(shares))]


def _divide(
    ordered: list[Sample], row_tokens: int, start: int
) -> Iterator[list[Sample] | SharedPrefix]:
    """Into runs that fit a row, and stems."""
    if not ordered:
        return
    first, last = ordered[0].inputs, ordered[-1].inputs
    if first == last or distinct_tokens(ordered) - start <= row_tokens:
        yield ordered
        return
    fork = shared_length(first, last)
    end = min(fork, *(len(sample.prompt) - 1 for sample in ordered))
    if end - start >= _SHORTEST_STEM:
        (tree := Tree(start)).add(first[:end])
        yield SharedPrefix(tree, pack_on_prefixes(ordered, row_tokens, end))
        return
    for _, branch in groupby(ordered, lambda sample: sample.inputs[fork : fork + 1]):
        yield from _divide(list(branch), row_tokens, start)


def _fill(runs: Iterable[list[Sample]], limit: int) -> list[list[Sample]]:
    """Join neighbouring runs while their distinct tokens stay within the limit."""
    filled: list[list[Sample]] = []
    size = 0
    for run in runs:
        own = distinct_tokens(run)
        new = own - shared_length(filled[-1][-1].inputs, run[0].inputs) if filled else own
        if filled and size + new <= limit:
            filled[-1] += run
            size += new
        else:
            filled.append(list(run))
            size = own
    return filled
