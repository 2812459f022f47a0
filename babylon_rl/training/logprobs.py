"""The log-probability and entropy at each reply token: the fast path, and the plain one."""

from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor
from transformers import PreTrainedModel

from babylon_rl.models.prefix_tree.decoder import Cache, can_pack, decode
from babylon_rl.training.packing import MicroBatch, SharedPrefix

_LOGITS_AT_ONCE = {"cpu": 2**18, "cuda": 2**24}


def forward_backward(
    model: PreTrainedModel,
    pieces: Iterable[MicroBatch | SharedPrefix],
    visit: Callable[[MicroBatch, Tensor, Tensor], None],
    past: Sequence[Cache] = (),
) -> None:
    """Give `visit` each row's log-probabilities and entropies, and let it call `backward`.

    The gradient that reaches a stem waits at its keys and values, and goes through it once.
    """
    for piece in pieces:
        if isinstance(piece, SharedPrefix):
            _, cache = decode(model, piece.tree, None, past)
            held = [one.detach().requires_grad_() for one in cache]
            forward_backward(model, piece.branches, visit, [*past, held])
            if torch.is_grad_enabled():
                torch.autograd.backward(cache, [one.grad for one in held])
        elif can_pack(model.config):
            visit(piece, *packed_logprobs(model, piece, past))
        else:
            visit(piece, *unpacked_logprobs(model, piece))


def packed_logprobs(
    model: PreTrainedModel, row: MicroBatch, past: Sequence[Cache] = ()
) -> tuple[Tensor, Tensor]:
    """From one pass over the tree. Both results run through the samples' replies in turn."""
    head_VH = model.get_output_embeddings().weight
    targets = [token for sample in row.samples for token in sample.reply]
    node_U, which_N = torch.tensor(row.predictors, device=model.device).unique(return_inverse=True)
    hidden_UH, _ = decode(model, row.tree, node_U, past)
    logit_N = (hidden_UH[which_N].float() * head_VH[targets].float()).sum(-1)
    normaliser_U, entropy_U = _log_normaliser(hidden_UH, head_VH)
    return logit_N - normaliser_U[which_N], entropy_U[which_N]


def unpacked_logprobs(model: PreTrainedModel, row: MicroBatch) -> tuple[Tensor, Tensor]:
    """The same, through the model's own forward pass on each sample. Right for any model."""
    logprobs, entropies = [], []
    for sample in row.samples:
        inputs_BT = torch.tensor([sample.inputs], device=model.device)
        target_N = torch.tensor(sample.reply, device=model.device)
        output = model(input_ids=inputs_BT, use_cache=False, logits_to_keep=len(target_N))
        logprob_NV = output.logits[0, -len(target_N) :].float().log_softmax(-1)
        logprobs.append(logprob_NV.gather(1, target_N[:, None])[:, 0])
        entropies.append(torch.special.entr(logprob_NV.detach().exp()).sum(-1))
    return torch.cat(logprobs), torch.cat(entropies)


def _log_normaliser(hidden_UH: Tensor, head_VH: Tensor) -> tuple[Tensor, Tensor]:
    """Log-sum-exp of the logits, for a frozen head, with no logits kept and none computed twice.

    Its gradient is the mean of the head's rows under the softmax. That is summed while each chunk's
    logits are at hand, and attached through a term whose value is zero. It also gives the mean
    logit, and so the entropy. Chunks divide the vocabulary, so the head is read only once.
    """
    fixed_UH = hidden_UH.detach()
    slope_UH = torch.zeros_like(fixed_UH, dtype=torch.float32)
    total_U1 = slope_UH.new_zeros(len(slope_UH), 1)
    top_U1 = torch.full_like(total_U1, -torch.inf)
    logits_at_once = _LOGITS_AT_ONCE["cpu" if fixed_UH.is_cpu else "cuda"]
    for chunk_CH in head_VH.detach().split(-(-logits_at_once // len(fixed_UH))):
        logits_UC = (fixed_UH @ chunk_CH.T).float()
        before_U1 = top_U1
        top_U1 = top_U1.maximum(logits_UC.amax(-1, keepdim=True))
        shrink_U1 = (before_U1 - top_U1).exp()
        # The floor keeps denormal numbers, which are very slow on a CPU, out of the product.
        odds_UC = logits_UC.sub_(top_U1).clamp_(min=-50).exp_()
        total_U1 = odds_UC.sum(-1, keepdim=True).addcmul_(total_U1, shrink_U1)
        slope_UH = (odds_UC.to(head_VH.dtype) @ chunk_CH).float().addcmul_(slope_UH, shrink_U1)
    value_U = (top_U1 + total_U1.log())[:, 0]
    slope_UH = slope_UH / total_U1
    entropy_U = value_U - (fixed_UH * slope_UH).sum(-1)
    return value_U + ((hidden_UH - fixed_UH) * slope_UH).sum(-1), entropy_U.clamp(min=0)
