"""One step's forward and backward passes."""

import logging
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import astuple, dataclass

import torch
from torch import Tensor
from transformers import PreTrainedModel

from babylon_rl.errors import OutOfMemoryError
from babylon_rl.models.prefix_tree.decoder import can_pack
from babylon_rl.settings import OnlineSettings
from babylon_rl.training.action_trees import ActionTree
from babylon_rl.training.logprobs import forward_backward
from babylon_rl.training.objectives.exact import exact_loss
from babylon_rl.training.objectives.sampled import clipped_loss, divergence, tapered_loss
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
_LARGEST_IMPORTANCE_WEIGHT = 2


@dataclass
class StepStats:
    """Sums over a step. `good` and `bad` sum log-probabilities, by the sign of the advantage."""

    loss: float = 0
    tokens: float = 0
    computed_tokens: float = 0
    good: float = 0
    good_tokens: float = 0
    bad: float = 0
    bad_tokens: float = 0
    entropy: float = 0
    ratio: float = 0
    kl: float = 0
    fresh_tokens: float = 0
    prompts: float = 0
    """Those whose every action was listed. The rest are sums over them."""
    expected_reward: float = 0
    prior_kl: float = 0
    format_loss: float = 0
    stray_loss: float = 0
    forecast_profit: float = 0


class Gradient:
    """Computes a step's gradient, which is the same however the work is divided."""

    def __init__(
        self,
        model: PreTrainedModel,
        row_tokens: int,
        online: OnlineSettings,
        ranks: Ranks,
        *,
        quantised_sampler: bool = False,
    ) -> None:
        self.model = model
        self.row_tokens = row_tokens
        self.online = online
        self.ranks = ranks
        self._is_quantised = quantised_sampler or getattr(model, "is_quantized", False)
        self._lockstep = Lockstep(model, ranks)
        self.weights: list[Tensor] = [
            weight for weight in model.parameters() if weight.requires_grad
        ]
        self.start = [weight.detach().clone() for weight in self.weights]
        """The adapter as training found it, which is what KL and drift are measured from."""

    def compute(self, samples: Sequence[Sample]) -> StepStats:
        """Set the gradient of the mean loss per trajectory, for logged or fresh replies."""
        return self._accumulate(lambda: self._sampled_pass(samples))

    def compute_exact(
        self, trees: Sequence[ActionTree], kl_weight: float, anchor: float, trust: float = 0.0
    ) -> StepStats:
        """Set the gradient of exact GRPO's mean loss per prompt."""
        return self._accumulate(lambda: self._exact_pass(trees, kl_weight, anchor, trust))

    @torch.no_grad()
    def expected_rewards(self, trees: Sequence[ActionTree]) -> list[float]:
        """Return what the policy expects at each prompt, over the actions that can be paid."""
        mine = self._own_trees(trees)
        logprobs = self._logprobs(self._rows_for(mine))
        self._lockstep.finish()
        reward_P = torch.zeros(len(trees), device=self.ranks.device)
        for number, samples in mine.items():
            found = [logprobs[id(sample)] for sample in samples]
            reward_P[number] = exact_loss(found, trees[number].replies, 0)[1].expected_reward
        self.ranks.all_reduce([reward_P])
        return list(reward_P.tolist())

    def _accumulate(self, run: Callable[[], StepStats]) -> StepStats:
        """Run a pass, in smaller micro-batches if memory runs out, and sum it over the ranks."""
        while (stats := self._try(run)) is None:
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
        self._lockstep.finish()
        gradients = []
        for weight in self.weights:
            weight.grad = torch.zeros_like(weight) if weight.grad is None else weight.grad
            gradients.append(weight.grad)
        totals = torch.tensor(astuple(stats), dtype=torch.float32, device=self.ranks.device)
        self.ranks.all_reduce([totals, *gradients])
        return StepStats(*totals.tolist())

    def _try(self, run: Callable[[], StepStats]) -> StepStats | None:
        """Run a pass from a zero gradient, and return None if memory ran out."""
        self.model.zero_grad()
        try:
            return run()
        except RuntimeError as error:
            if isinstance(error, torch.OutOfMemoryError) or any(
                words in str(error) for words in _OUT_OF_MEMORY
            ):
                return None
            raise

    def _sampled_pass(self, samples: Sequence[Sample]) -> StepStats:
        pieces = self._own_pieces(samples)
        trajectories = sum(sample.weight for sample in samples)
        stats = StepStats(computed_tokens=computed_tokens(pieces))

        def visit(row: MicroBatch, logprob_N: Tensor, entropy_N: Tensor) -> None:
            losses = [
                self._loss(sample, reply_N, reference, stats) * (sample.weight / trajectories)
                for sample, reply_N in zip(row.samples, _by_sample(row, logprob_N), strict=True)
            ]
            (loss := torch.stack(losses).sum()).backward()
            stats.loss += loss.item()
            stats.entropy += entropy_N.sum().item()

        wanted = self.online.kl_weight and any(sample.fresh for sample in samples)
        reference = self._at_start(pieces) if wanted else {}
        self._run(pieces, visit)
        return stats

    def _exact_pass(
        self, trees: Sequence[ActionTree], kl_weight: float, anchor: float, trust: float
    ) -> StepStats:
        mine = self._own_trees(trees)
        rows = self._rows_for(mine)
        tokens = sum(len(sample.inputs) for samples in mine.values() for sample in samples)
        stats = StepStats(tokens=tokens, computed_tokens=computed_tokens(rows), prompts=len(mine))

        def loss_of(logprobs: Mapping[int, Tensor]) -> Tensor:
            """Sum the losses of the prompts whose samples are here."""
            total = torch.zeros((), device=self.ranks.device)
            for number, samples in mine.items():
                if id(samples[0]) in logprobs:
                    found = [logprobs[id(sample)] for sample in samples]
                    replies = trees[number].replies
                    loss, metrics = exact_loss(found, replies, kl_weight, anchor, trust)
                    total = total + loss / len(trees)
                    stats.loss += loss.item() / len(trees)
                    stats.expected_reward += metrics.expected_reward
                    stats.prior_kl += metrics.kl
                    stats.format_loss += metrics.format_loss
                    stats.stray_loss += metrics.stray_loss
                    stats.forecast_profit += metrics.forecast_profit
            return total

        if can_pack(self.model.config):
            self._run(rows, lambda row, logprob_N, _: loss_of(_by_id(row, logprob_N)).backward())
        elif rows:
            self._in_two_passes(rows, loss_of)
        return stats

    def _in_two_passes(
        self, rows: Sequence[MicroBatch], loss_of: Callable[[Mapping[int, Tensor]], Tensor]
    ) -> None:
        """Find the loss's slope at each log-probability, and then take it back a row at a time."""
        logprobs = {key: found.requires_grad_() for key, found in self._logprobs(rows).items()}
        loss_of(logprobs).backward()

        def visit(row: MicroBatch, logprob_N: Tensor, _: Tensor) -> None:
            (sample,) = row.samples
            logprob_N.backward(logprobs[id(sample)].grad)

        self._run(rows, visit)

    def _own_trees(self, trees: Sequence[ActionTree]) -> dict[int, list[Sample]]:
        """Return the samples of this rank's trees, by the tree's number."""
        numbers = range(self.ranks.index, len(trees), self.ranks.count)
        return {number: trees[number].samples() for number in numbers}

    def _rows_for(self, mine: Mapping[int, list[Sample]]) -> list[MicroBatch]:
        if can_pack(self.model.config):
            return pack_whole(mine.values(), self.row_tokens)
        return [MicroBatch.of([sample]) for samples in mine.values() for sample in samples]

    def _run(
        self,
        pieces: Sequence[MicroBatch | SharedPrefix],
        visit: Callable[[MicroBatch, Tensor, Tensor], None],
    ) -> None:
        forward_backward(self.model, pieces, visit, before=self._lockstep.wait_for)

    @torch.no_grad()
    def _logprobs(self, pieces: Sequence[MicroBatch | SharedPrefix]) -> dict[int, Tensor]:
        """Return each sample's log-probabilities, by its `id`."""
        found: dict[int, Tensor] = {}
        self._run(pieces, lambda row, logprob_N, _: found.update(_by_id(row, logprob_N)))
        return found

    def _own_pieces(self, samples: Sequence[Sample]) -> Sequence[MicroBatch | SharedPrefix]:
        share = share_out(samples, self.ranks.count)[self.ranks.index]
        if can_pack(self.model.config):
            return pack_on_prefixes(share, self.row_tokens)
        return [MicroBatch.of([sample]) for sample in share]

    def _loss(
        self, sample: Sample, logprob_N: Tensor, reference: Mapping[int, Tensor], stats: StepStats
    ) -> Tensor:
        stats.tokens += len(sample.inputs)
        if sample.advantage > 0:
            stats.good += logprob_N.sum().item()
            stats.good_tokens += len(logprob_N)
        else:
            stats.bad += logprob_N.sum().item()
            stats.bad_tokens += len(logprob_N)
        if not sample.fresh:
            return tapered_loss(logprob_N, sample.advantage, sum(sample.logprobs))
        sampled_N = logprob_N.new_tensor(sample.logprobs)
        start_N = reference.get(id(sample))
        stats.fresh_tokens += len(logprob_N)
        stats.ratio += (logprob_N - sampled_N).exp().sum().item()
        stats.kl += 0 if start_N is None else divergence(logprob_N, start_N).sum().item()
        clip, kl_weight = self.online.clip, self.online.kl_weight
        if self._is_quantised:
            # vLLM rounds the weights in another way, so the ratio measures that and not an update.
            # A clip would silence the tokens where they differ. This is truncated importance
            # sampling, which weighs those tokens instead.
            least_N = logprob_N.detach() - math.log(_LARGEST_IMPORTANCE_WEIGHT)
            sampled_N, clip = sampled_N.maximum(least_N), math.inf
        return clipped_loss(logprob_N, sample.advantage, sampled_N, clip, kl_weight, start_N)

    def _at_start(self, pieces: Sequence[MicroBatch | SharedPrefix]) -> dict[int, Tensor]:
        """Return the log-probabilities under the adapter as it began, which KL is measured from."""
        now = [weight.data for weight in self.weights]
        try:
            self._use(self.start)
            return self._logprobs(pieces)
        finally:
            self._use(now)

    def _use(self, values: list[Tensor]) -> None:
        for weight, value in zip(self.weights, values, strict=True):
            weight.data = value


def _by_sample(row: MicroBatch, value_N: Tensor) -> Sequence[Tensor]:
    return list(value_N.split([len(sample.reply) for sample in row.samples]))


def _by_id(row: MicroBatch, value_N: Tensor) -> dict[int, Tensor]:
    return dict(zip(map(id, row.samples), _by_sample(row, value_N), strict=True))
