"""The losses: tapered for replies from logs, and GRPO's clipped ratio for fresh ones.

Advantages sum to zero in a group, so on logs plain GRPO gives the tokens that all replies share,
their format, no gradient, and pushes bad replies down without limit. With the taper (TOPR, arXiv
2503.14286) a good reply is always pulled up, and a bad one is pushed down only as far as the model
would still say it.
"""

import torch
from torch import Tensor

REPLY_TOKENS = 32
"""The loss is divided by a constant. Dividing by each reply's length would favour long losers."""
_LARGEST_LOG_RATIO = 20


def tapered_loss(logprob_N: Tensor, advantage: float, logged: float = 0.0) -> Tensor:
    """Return the loss of a logged reply. A bad one is weighted by min(1, π/μ).

    `logged` is log μ, the log-probability with which it was written, or 0 if the logs do not say.
    """
    logprob = logprob_N.sum()
    taper = (logprob.detach() - logged).clamp(max=0).exp() if advantage < 0 else 1.0
    return -taper * advantage * logprob / REPLY_TOKENS


def clipped_loss(
    logprob_N: Tensor,
    advantage: float,
    sampled_N: Tensor,
    clip: float,
    kl_weight: float = 0.0,
    reference_N: Tensor | None = None,
) -> Tensor:
    """Return GRPO's loss for a fresh reply, whose importance ratio is clipped token by token."""
    ratio_N = _ratio(logprob_N - sampled_N)
    loss_N = -torch.minimum(ratio_N * advantage, ratio_N.clamp(1 - clip, 1 + clip) * advantage)
    if reference_N is not None:
        loss_N = loss_N + kl_weight * ratio_N * divergence(logprob_N, reference_N)
    return loss_N.sum() / REPLY_TOKENS


def divergence(logprob_N: Tensor, reference_N: Tensor) -> Tensor:
    """Estimate the KL divergence from the reference at each token, by the non-negative k3."""
    gap_N = (reference_N - logprob_N).clamp(max=_LARGEST_LOG_RATIO)
    return gap_N.exp() - gap_N - 1


def _ratio(log_ratio_N: Tensor) -> Tensor:
    return log_ratio_N.clamp(max=_LARGEST_LOG_RATIO).exp()
