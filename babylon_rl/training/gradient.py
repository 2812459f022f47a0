"""One step's forward and backward passes."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import astuple, dataclass

import torch
from torch import Tensor
from transformers import PreTrainedModel

from babylon_rl.errors import OutOfMemoryError
from babylon_rl.inference.decoder import can_pack
from babylon_rl.settings import OnlineSettings
from babylon_rl.training.logprobs import walk
from babylon_rl.training.loss import clipped_loss, divergence, tapered_loss
from babylon_rl.training.packing import Row, Stem, computed_tokens, pack, pack_on_stems, share_out
from babylon_rl.training.ranks import Ranks
from babylon_rl.training.samples import Sample

logger = logging.getLogger(__name__)

SMALLEST_ROW = 32
_IDLE = Sample((0,), (0,), advantage=0.0, weight=0.0)


@dataclass
class Sums:
    """Over a step's samples. `good` and `bad` are log-probabilities, by the advantage's sign."""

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


class Gradient:
    """Sets the gradient of the mean loss per trajectory. How it is divided makes no difference."""

    def __init__(
        self, model: PreTrainedModel, row_tokens: int, online: OnlineSettings, ranks: Ranks
    ) -> None:
        self.model = model
        self.row_tokens = row_tokens
        self.online = online
        self.ranks = ranks
        self.weights: list[Tensor] = [one for one in model.parameters() if one.requires_grad]
        self.start = [weight.detach().clone() for weight in self.weights]
        """The adapter as training found it, which is what KL and drift are measured from."""

    def compute(self, samples: Sequence[Sample]) -> Sums:
        while (sums := self._try(samples)) is None:
            # Sharded ranks wait for each other in every layer, so one cannot go back alone.
            if self.ranks.sharded or self.row_tokens <= SMALLEST_ROW:
                raise OutOfMemoryError(
                    f"Training ran out of memory with rows of {self.row_tokens} tokens. Lower "
                    "training.max_sample_tokens, or set hardware.gradient_checkpointing or "
                    "hardware.quantisation."
                )
            self.row_tokens = max(self.row_tokens // 2, SMALLEST_ROW)
            logger.warning("Out of memory. Going on with rows of %d tokens.", self.row_tokens)
            torch.cuda.empty_cache()
        for weight in self.weights:
            weight.grad = torch.zeros_like(weight) if weight.grad is None else weight.grad
        totals = torch.tensor(astuple(sums), dtype=torch.float32, device=self.ranks.device)
        self.ranks.add_up([totals, *(one.grad for one in self.weights if one.grad is not None)])
        return Sums(*totals.tolist())

    def _try(self, samples: Sequence[Sample]) -> Sums | None:
        self.model.zero_grad()
        pieces = self._own_pieces(samples)
        trajectories = sum(one.weight for one in samples)
        sums = Sums(computed_tokens=computed_tokens(pieces))

        def visit(row: Row, logprob_N: Tensor, entropy_N: Tensor) -> None:
            losses = [
                self._loss(sample, own_N, reference, sums) * (sample.weight / trajectories)
                for sample, own_N in zip(row.samples, _by_sample(row, logprob_N), strict=True)
            ]
            (loss := torch.stack(losses).sum()).backward()
            sums.loss += loss.item()
            sums.entropy += entropy_N.sum().item() if row.samples != [_IDLE] else 0

        try:
            wanted = self.online.kl_weight and any(sample.fresh for sample in samples)
            reference = self._at_start(pieces) if wanted else {}
            walk(self.model, pieces, visit)
        except RuntimeError as error:
            if isinstance(error, torch.OutOfMemoryError) or "can't allocate memory" in str(error):
                return None
            raise
        return sums

    def _own_pieces(self, samples: Sequence[Sample]) -> Sequence[Row | Stem]:
        shares = share_out(samples, self.ranks.count)
        packs = can_pack(self.model.config)
        if packs and not self.ranks.sharded:
            return pack_on_stems(shares[self.ranks.index], self.row_tokens)
        rows = [
            pack(share, self.row_tokens) if packs else [Row.of([one]) for one in share]
            for share in shares
        ]
        own = rows[self.ranks.index]
        idle = max(map(len, rows)) - len(own) if self.ranks.sharded else 0
        return own + [Row.of([_IDLE])] * idle

    def _loss(
        self, sample: Sample, logprob_N: Tensor, reference: Mapping[Sample, Tensor], sums: Sums
    ) -> Tensor:
        if sample is not _IDLE:
            sums.tokens += len(sample.inputs)
            if sample.advantage > 0:
                sums.good += logprob_N.sum().item()
                sums.good_tokens += len(logprob_N)
            else:
                sums.bad += logprob_N.sum().item()
                sums.bad_tokens += len(logprob_N)
        if not sample.fresh:
            return tapered_loss(logprob_N, sample.advantage, sum(sample.logprobs))
        sampled_N = logprob_N.new_tensor(sample.logprobs)
        start_N = reference.get(sample)
        sums.fresh_tokens += len(logprob_N)
        sums.ratio += (logprob_N - sampled_N).exp().sum().item()
        sums.kl += 0 if start_N is None else divergence(logprob_N, start_N).sum().item()
        clip, kl_weight = self.online.clip, self.online.kl_weight
        return clipped_loss(logprob_N, sample.advantage, sampled_N, clip, kl_weight, start_N)

    @torch.no_grad()
    def _at_start(self, pieces: Sequence[Row | Stem]) -> dict[Sample, Tensor]:
        """A continued adapter is held near its parent, and not pulled back to the base model."""
        found: dict[Sample, Tensor] = {}

        def note(row: Row, logprob_N: Tensor, _: Tensor) -> None:
            found.update(zip(row.samples, _by_sample(row, logprob_N), strict=True))

        now = [weight.data for weight in self.weights]
        try:
            self._use(self.start)
            walk(self.model, pieces, note)
        finally:
            self._use(now)
        return found

    def _use(self, values: list[Tensor]) -> None:
        for weight, value in zip(self.weights, values, strict=True):
            weight.data = value


def _by_sample(row: Row, value_N: Tensor) -> Sequence[Tensor]:
    return list(value_N.split([len(sample.reply) for sample in row.samples]))
