"""The tapered GRPO loss (TOPR, arXiv 2503.14286).

Advantages sum to zero in a group, so under plain GRPO the tokens that all replies share, their
format, get no gradient, and bad replies are pushed down without limit. Here a good reply is always
pulled up, and a bad one is pushed down only as far as the model would still say it.
"""

import torch
from torch import Tensor

REPLY_TOKENS = 32
"""The loss is divided by a constant. Dividing by each reply's length would favour long losers."""


def tapered_loss(logprob_S: Tensor, advantage_S: Tensor, weight_S: Tensor) -> Tensor:
    """Sum the loss over samples, given the log-probability of each whole reply.

    A bad reply counts min(1, π/μ). Another model's logs do not say μ, so it is taken to be 1.
    """
    taper_S = torch.where(advantage_S < 0, logprob_S.detach().clamp(max=0).exp(), 1.0)
    return -(weight_S * taper_S * advantage_S * logprob_S).sum() / REPLY_TOKENS
