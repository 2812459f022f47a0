"""Packing a step's samples into forward passes, and the log-probabilities that those give.

Samples form a *tree*, with one *node* for each token of a shared prefix. A tree too large for one
pass is walked depth first: a prefix that several micro-batches share is computed once, and kept
while they use it. So `training.row_tokens`, the size of a micro-batch, changes the memory needed
and hardly the work.

Axes: N reply tokens, U the distinct nodes that predict them, E the distinct pairs of a node and a
token, H hidden size, V the vocabulary, C a chunk of it.
"""

import math
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from itertools import groupby, pairwise

import torch
from torch import Tensor
from transformers import PreTrainedModel

from babylon_rl.models.prefix_tree.decoder import Cache, decode
from babylon_rl.models.prefix_tree.projections import product
from babylon_rl.models.prefix_tree.tree import Tree, shared_length
from babylon_rl.training.samples import Sample, distinct_tokens, in_order

_SHORTEST_PREFIX = 32
"""The fewest shared tokens worth a pass of their own, since a pass reads every weight."""


@dataclass
class MicroBatch:
    """Samples that go through the model in one forward pass, as one tree. Also called a row."""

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

    def split(self, value_N: Tensor) -> Sequence[Tensor]:
        """Divide a value for each reply token into those of each sample."""
        return list(value_N.split([len(sample.reply) for sample in self.samples]))


@dataclass(frozen=True)
class SharedPrefix:
    """Prompt tokens that are computed once for all the `branches`, which begin with them."""

    tree: Tree
    branches: "list[MicroBatch | SharedPrefix]"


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
    """Split samples among `ranks` processes, so that the busiest has as few tokens as it can."""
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


_LOGITS_AT_ONCE = {"cpu": 2**18, "cuda": 2**24}
_BELOW_EVERY_LOGIT = -1e30


class Pass(IntEnum):
    """A forward or a backward pass. If sharded processes want both, forward goes first."""

    BACKWARD = 1
    FORWARD = 2


def forward_backward(
    model: PreTrainedModel,
    pieces: Iterable[MicroBatch | SharedPrefix],
    visit: Callable[[MicroBatch, Tensor, Tensor], None],
    before: Callable[[Pass], None] = lambda _: None,
    past: Sequence[Cache] = (),
    *,
    packs: bool = True,
) -> None:
    """Give `visit` each row's log-probabilities and entropies, and let it call `backward`.

    The gradient that reaches a shared prefix waits at its keys and values, and goes through the
    prefix only once. `before` is called ahead of every pass through the layers. Unless it `packs`,
    each sample takes the model's own forward pass.
    """
    for piece in pieces:
        before(Pass.FORWARD)
        if isinstance(piece, SharedPrefix):
            _, cache = decode(model, piece.tree, None, past)
            held = [tensor.detach().requires_grad_() for tensor in cache]
            forward_backward(model, piece.branches, visit, before, [*past, held])
            if torch.is_grad_enabled():
                before(Pass.BACKWARD)
                torch.autograd.backward(cache, [tensor.grad for tensor in held])
            continue
        results = packed_logprobs(model, piece, past) if packs else unpacked_logprobs(model, piece)
        if torch.is_grad_enabled():
            before(Pass.BACKWARD)
        visit(piece, *results)


def packed_logprobs(
    model: PreTrainedModel, row: MicroBatch, past: Sequence[Cache] = ()
) -> tuple[Tensor, Tensor]:
    """Return the log-probability and the entropy at each reply token, from one pass over the tree.

    Both results run through the samples' replies in turn.
    """
    nodes = sorted(set(row.predictors))
    index_of = {node: index for index, node in enumerate(nodes)}
    hidden_UH, _ = decode(model, row.tree, torch.tensor(nodes, device=model.device), past)
    targets = [token for sample in row.samples for token in sample.reply]
    edges: dict[tuple[int, int], int] = {}
    edge_of = [
        edges.setdefault((index_of[node], target), len(edges))
        for node, target in zip(row.predictors, targets, strict=True)
    ]
    edge_N = torch.tensor(edge_of, device=hidden_UH.device)
    index_E, target_E = torch.tensor(list(edges), device=hidden_UH.device).unbind(1)
    head_VH = model.get_output_embeddings().weight.detach()
    fixed_UH = hidden_UH.detach()
    logprob_E, entropy_U, mean_row_UH = _chunked_log_softmax(fixed_UH, head_VH, index_E, target_E)
    # The gradient is attached through a term whose value is zero.
    slope_EH = head_VH[target_E].float() - mean_row_UH[index_E]
    zero_EH = (hidden_UH - fixed_UH).float()[index_E]
    return (logprob_E + (zero_EH * slope_EH).sum(-1))[edge_N], entropy_U[index_E[edge_N]]


def unpacked_logprobs(model: PreTrainedModel, row: MicroBatch) -> tuple[Tensor, Tensor]:
    """Return each reply token's log-probability and entropy, from a plain pass for each sample."""
    logprobs, entropies = [], []
    for sample in row.samples:
        inputs_BT = torch.tensor([sample.inputs], device=model.device)
        target_N = torch.tensor(sample.reply, device=model.device)
        output = model(input_ids=inputs_BT, use_cache=False, logits_to_keep=len(target_N))
        logprob_NV = output.logits[0, -len(target_N) :].float().log_softmax(-1)
        logprobs.append(logprob_NV.gather(1, target_N[:, None])[:, 0])
        entropies.append(torch.special.entr(logprob_NV.detach().exp()).sum(-1))
    return torch.cat(logprobs), torch.cat(entropies)


def _chunked_log_softmax(
    hidden_UH: Tensor, head_VH: Tensor, index_E: Tensor, target_E: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the targets' log-probabilities, the entropies, and the head's mean row.

    The mean row, under the softmax, is the gradient of the log-normaliser. It is summed while each
    chunk of the vocabulary is at hand, so no logit is kept and none is computed twice. A target's
    logit comes from the same product as the normaliser: bfloat16 rounds a large logit by up to
    0.125, and that error cancels only if both have it.
    """
    mean_row_UH = torch.zeros_like(hidden_UH, dtype=torch.float32)
    total_U1 = mean_row_UH.new_zeros(len(hidden_UH), 1)
    moment_U1 = torch.zeros_like(total_U1)  # The sum of odds times their logarithm.
    top_U1 = torch.full_like(total_U1, _BELOW_EVERY_LOGIT)
    logit_E = mean_row_UH.new_zeros(len(target_E))
    logits_at_once = _LOGITS_AT_ONCE["cpu" if hidden_UH.is_cpu else "cuda"]
    chunk_size = math.ceil(logits_at_once / len(hidden_UH))
    for first in range(0, len(head_VH), chunk_size):
        chunk_CH = head_VH[first : first + chunk_size]
        logits_UC = product(hidden_UH, chunk_CH.T).float()
        column_E = (target_E - first).clamp_(0, len(chunk_CH) - 1)
        logit_E = torch.where(target_E >= first, logits_UC[index_E, column_E], logit_E)

        # The sums are kept relative to the highest logit so far, and rescaled when that rises.
        new_top_U1 = top_U1.maximum(logits_UC.amax(-1, keepdim=True))
        shift_U1 = top_U1 - new_top_U1
        rescale_U1 = shift_U1.exp()
        top_U1 = new_top_U1
        # The floor keeps denormal numbers, which are very slow on a CPU, out of the product.
        log_odds_UC = logits_UC.sub_(top_U1).clamp_(min=-50)
        odds_UC = log_odds_UC.exp()
        moment_U1 = (moment_U1 + total_U1 * shift_U1) * rescale_U1
        moment_U1 += log_odds_UC.mul_(odds_UC).sum(-1, keepdim=True)
        total_U1 = odds_UC.sum(-1, keepdim=True).addcmul_(total_U1, rescale_U1)
        rows_UH = product(odds_UC.to(head_VH.dtype), chunk_CH).float()
        mean_row_UH = rows_UH.addcmul_(mean_row_UH, rescale_U1)

    log_total_U = total_U1.log()[:, 0]
    logprob_E = logit_E - top_U1[index_E, 0] - log_total_U[index_E]
    entropy_U = log_total_U - (moment_U1 / total_U1)[:, 0]
    return logprob_E, entropy_U, mean_row_UH / total_U1
