"""Checks that the fast path agrees with the model's own forward pass, on the hardware at hand."""

import torch
from torch import Tensor

from babylon_rl.models.backend import PROBE
from babylon_rl.models.prefix_tree.decoder import can_pack
from babylon_rl.training.learner import Learner
from babylon_rl.training.logprobs import forward_backward, unpacked_logprobs
from babylon_rl.training.packing import MicroBatch, pack_on_prefixes
from babylon_rl.training.samples import Sample

_ROW_TOKENS = 128


def packed_against_unpacked(learner: Learner) -> dict[str, float] | None:
    """Return the mean gap between the two paths' log-probabilities, and their gradients' gap.

    The second is a share of the gradient's size. A model that is never packed gives None. Every
    rank does the same, so sharded ones keep in step.
    """
    if not can_pack((model := learner.model).config):
        return None
    words = tuple(learner.chat.encode_reply(PROBE))
    text = words * (200 // len(words) + 1)
    samples = [Sample(text[:100] + text[n : n + 40], text[n : n + 20], 1) for n in range(4)]
    found: list[Tensor] = []

    def visit(_: MicroBatch, logprob_N: Tensor, __: Tensor) -> None:
        found.append(logprob_N.detach())
        logprob_N.sum().backward()

    def taken() -> tuple[Tensor, Tensor]:
        grads = [weight.grad.flatten() for weight in model.parameters() if weight.grad is not None]
        results = torch.cat(found), torch.cat(grads).float()
        found.clear()
        model.zero_grad()
        return results

    model.zero_grad()
    forward_backward(model, pack_on_prefixes(samples, _ROW_TOKENS), visit)
    logprob_N, grad_W = taken()
    for sample in MicroBatch.of(samples).samples:
        row = MicroBatch.of([sample])
        visit(row, *unpacked_logprobs(model, row))
    plain_N, plain_W = taken()
    return {
        "logprob_gap": (logprob_N - plain_N).abs().mean().item(),
        "gradient_gap": ((grad_W - plain_W).norm() / plain_W.norm()).item(),
    }


def largest_gap(learner: Learner) -> float:
    """Return how far the packed passes may differ from the model's own.

    Weights of 16 bits or fewer are allowed more, as their rounding depends on the tensors' shapes.
    """
    model = learner.model
    is_exact = model.dtype == torch.float32 and not getattr(model, "is_quantized", False)
    return 0.01 if is_exact else 0.2
