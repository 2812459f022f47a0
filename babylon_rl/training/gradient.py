"""One step's forward and backward passes, for any loss."""

import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Generic, NamedTuple, TypeVar

import torch
from torch import Tensor
from transformers import PreTrainedModel

from babylon_rl.errors import OutOfMemoryError
from babylon_rl.models.prefix_tree.decoder import can_pack
from babylon_rl.training.logprobs import forward_backward
from babylon_rl.training.packing import (
    MicroBatch,
    SharedPrefix,
    computed_tokens,
    pack_on_prefixes,
    pack_whole,
    share_out,
)
from babylon_rl.training.ranks import Ranks
from babylon_rl.training.samples import Sample
from babylon_rl.training.sharding import Lockstep

logger = logging.getLogger(__name__)

SMALLEST_ROW = 32
_OUT_OF_MEMORY = ("can't allocate memory", "out of memory", "ALLOC_FAILED")
"""How the CPU's allocator, CUDA or NCCL, and cuBLAS say so, each in a plain RuntimeError."""

T = TypeVar("T")
Pieces = Sequence[MicroBatch | SharedPrefix]
SampleLoss = Callable[[Sample, Tensor, Tensor], tuple[Tensor, T]]
"""From a sample, its reply's log-probabilities and its entropies, to a loss and a note."""
TreeLoss = Callable[[int, list[Tensor]], tuple[Tensor, T]]
"""From a tree's number and the log-probabilities of each of its samples, to a loss and a note."""


class Passes(NamedTuple, Generic[T]):
    """What a step's passes found, on all the ranks together."""

    loss: float
    notes: list[T]
    tokens: int
    computed_tokens: int

    @property
    def metrics(self) -> dict[str, float | None]:
        """Return the metrics that every step has."""
        packing = self.tokens / self.computed_tokens if self.computed_tokens else None
        counts = {"tokens": self.tokens, "computed_tokens": self.computed_tokens}
        return {"loss": self.loss, **counts, "packing_ratio": packing}


class Gradient:
    """Computes the gradient of a sum of losses, which is the same however the work is divided."""

    def __init__(self, model: PreTrainedModel, row_tokens: int, ranks: Ranks) -> None:
        self.model = model
        self.row_tokens = row_tokens
        self.ranks = ranks
        self._lockstep = Lockstep(model, ranks)
        self.weights: list[Tensor] = [
            weight for weight in model.parameters() if weight.requires_grad
        ]
        self.start = [weight.detach().clone() for weight in self.weights]
        """The adapter as training found it, which is what KL and drift are measured from."""

    def of_samples(self, samples: Sequence[Sample], loss: SampleLoss[T]) -> Passes[T]:
        """Set the gradient of a loss that takes one sample at a time."""

        def run() -> tuple[list[tuple[float, T]], int]:
            pieces, found = self._own_pieces(samples), list[tuple[float, T]]()

            def visit(row: MicroBatch, logprob_N: Tensor, entropy_N: Tensor) -> None:
                by_sample = _by_sample(row, logprob_N), _by_sample(row, entropy_N)
                results = list(map(loss, row.samples, *by_sample))
                torch.stack([own for own, _ in results]).sum().backward()
                found.extend((own.item(), note) for own, note in results)

            self._run(pieces, visit)
            return found, computed_tokens(pieces)

        return self._summed(run, samples)

    def of_trees(self, trees: Sequence[Sequence[Sample]], loss: TreeLoss[T]) -> Passes[T]:
        """Set the gradient of a loss that takes all the samples of one prompt together."""

        def run() -> tuple[list[tuple[float, T]], int]:
            rows, found = self._own_rows(trees), list[tuple[float, T]]()

            def backward(logprobs: Mapping[int, Tensor]) -> None:
                results = [loss(*tree) for tree in _by_tree(trees, logprobs)]
                torch.stack([own for own, _ in results]).sum().backward()
                found.extend((own.item(), note) for own, note in results)

            if can_pack(self.model.config):
                self._run(rows, lambda row, logprob_N, _: backward(_by_id(row, logprob_N)))
            elif rows:  # Find the loss's slope at each token, and take it back a sample at a time.
                held = {key: own.requires_grad_() for key, own in self._logprobs(rows).items()}
                backward(held)
                self._run(rows, lambda row, own, _: own.backward(held[id(row.samples[0])].grad))
            return found, computed_tokens(rows)

        return self._summed(run, [sample for tree in trees for sample in tree])

    def read_trees(
        self, trees: Sequence[Sequence[Sample]], read: Callable[[int, list[Tensor]], T]
    ) -> list[T]:
        """Return what `read` makes of each tree's log-probabilities. No gradient is set."""
        logprobs = self._within_memory(lambda: self._logprobs(self._own_rows(trees)))
        return self.ranks.gather([read(*tree) for tree in _by_tree(trees, logprobs)])

    def logprobs_at_start(self, samples: Sequence[Sample]) -> dict[int, Tensor]:
        """Return those of this rank's samples, by their `id`, under the adapter as it began."""
        now = [weight.data for weight in self.weights]
        try:
            self._use(self.start)
            return self._within_memory(lambda: self._logprobs(self._own_pieces(samples)))
        finally:
            self._use(now)

    def _summed(
        self, run: Callable[[], tuple[list[tuple[float, T]], int]], samples: Sequence[Sample]
    ) -> Passes[T]:
        """Run this rank's passes, and sum their losses and gradients over the ranks."""
        parts = self.ranks.gather([self._within_memory(run)])
        gradients = []
        for weight in self.weights if samples else ():
            weight.grad = torch.zeros_like(weight) if weight.grad is None else weight.grad
            gradients.append(weight.grad)
        if gradients:
            self.ranks.all_reduce(gradients)
        found = [result for results, _ in parts for result in results]
        return Passes(
            sum(loss for loss, _ in found),
            [note for _, note in found],
            sum(len(sample.inputs) for sample in samples),
            sum(tokens for _, tokens in parts),
        )

    def _within_memory(self, run: Callable[[], T]) -> T:
        """Run passes from a zero gradient, in smaller micro-batches if memory runs out."""
        while True:
            self.model.zero_grad()
            try:
                result = run()
            except RuntimeError as error:
                says_so = any(words in str(error) for words in _OUT_OF_MEMORY)
                if not (says_so or isinstance(error, torch.OutOfMemoryError)):
                    raise
            else:
                self._lockstep.finish()
                return result
            # Sharded ranks wait for each other in every layer, so one cannot go back alone.
            if self.ranks.sharded or self.row_tokens <= SMALLEST_ROW:
                raise OutOfMemoryError(
                    f"Training ran out of memory with rows of {self.row_tokens} tokens. Lower "
                    "training.max_sample_tokens, set hardware.gradient_checkpointing, or choose a "
                    "smaller profile."
                )
            self.row_tokens = max(self.row_tokens // 2, SMALLEST_ROW)
            logger.warning("Out of memory. Going on with rows of %d tokens.", self.row_tokens)
            torch.cuda.empty_cache()

    def _own_rows(self, trees: Sequence[Sequence[Sample]]) -> list[MicroBatch]:
        mine = trees[self.ranks.index :: self.ranks.count]
        if can_pack(self.model.config):
            return pack_whole(mine, self.row_tokens)
        return [MicroBatch.of([sample]) for samples in mine for sample in samples]

    def _own_pieces(self, samples: Sequence[Sample]) -> Pieces:
        share = share_out(samples, self.ranks.count)[self.ranks.index]
        if can_pack(self.model.config):
            return pack_on_prefixes(share, self.row_tokens)
        return [MicroBatch.of([sample]) for sample in share]

    def _run(self, pieces: Pieces, visit: Callable[[MicroBatch, Tensor, Tensor], None]) -> None:
        forward_backward(self.model, pieces, visit, before=self._lockstep.wait_for)

    @torch.no_grad()
    def _logprobs(self, pieces: Pieces) -> dict[int, Tensor]:
        """Return each sample's log-probabilities, by its `id`."""
        found: dict[int, Tensor] = {}
        self._run(pieces, lambda row, logprob_N, _: found.update(_by_id(row, logprob_N)))
        return found

    def _use(self, values: list[Tensor]) -> None:
        for weight, value in zip(self.weights, values, strict=True):
            weight.data = value


def _by_tree(
    trees: Sequence[Sequence[Sample]], logprobs: Mapping[int, Tensor]
) -> list[tuple[int, list[Tensor]]]:
    """Return the number and the log-probabilities of each tree whose samples are here."""
    return [
        (number, [logprobs[id(sample)] for sample in samples])
        for number, samples in enumerate(trees)
        if id(samples[0]) in logprobs
    ]


def _by_sample(row: MicroBatch, value_N: Tensor) -> Sequence[Tensor]:
    return list(value_N.split([len(sample.reply) for sample in row.samples]))


def _by_id(row: MicroBatch, value_N: Tensor) -> dict[int, Tensor]:
    return dict(zip(map(id, row.samples), _by_sample(row, value_N), strict=True))
