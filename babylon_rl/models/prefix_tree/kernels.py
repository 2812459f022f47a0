"""Attention for one block of queries, which are scaled already.

Axes: J key heads, B nodes, Q their queries to one key head, K keys, L the last of those,
D features, P the pair of key and value. A bias is 0 where a node sees a key, else minus infinity.
"""

from typing import NamedTuple, Protocol

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import pad, scaled_dot_product_attention

_SDPA_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
"""cuDNN is left out. It builds a plan for each new shape, and nearly every block has one."""
_MOST_KEYS_KEPT = 192
"""Weights over this few keys take less memory than a fifth of a layer's other activations."""


class BlockInputs(NamedTuple):
    """All that one block's attention reads."""

    query_JQD: Tensor
    seen_PJKD: Tensor
    bias_BL: Tensor


class Kernel(Protocol):
    """A way to compute one block's attention, and its gradient."""

    def forward(self, inputs: BlockInputs) -> tuple[Tensor, Tensor | None]:
        """Return the attended values, shaped as the queries are, and any weights worth keeping."""

    def backward(
        self, inputs: BlockInputs, weight_JQK: Tensor | None, grad_JQD: Tensor, sums_PJKD: Tensor
    ) -> Tensor:
        """Return the queries' gradient, and add that of the keys and values to the sums."""


def kernel_for(query: Tensor) -> Kernel:
    """Return the kernel that suits the queries' device."""
    return MatmulKernel() if query.is_cpu else SdpaKernel()


class SdpaKernel:
    """Uses torch's fused attention, which on a GPU never writes the scores out."""

    def forward(self, inputs: BlockInputs) -> tuple[Tensor, None]:
        query_JQD, seen_PJKD, bias_BL = inputs
        key_1JKD, value_1JKD = seen_PJKD.chunk(2)
        bias_BK = pad(bias_BL, (seen_PJKD.shape[2] - bias_BL.shape[1], 0))
        bias_QK = bias_BK.repeat_interleave(query_JQD.shape[1] // len(bias_BK), dim=0)
        with sdpa_kernel(_SDPA_BACKENDS):
            output_1JQD = scaled_dot_product_attention(
                query_JQD[None], key_1JKD, value_1JKD, bias_QK, scale=1
            )
        return output_1JQD[0], None

    def backward(
        self, inputs: BlockInputs, weight_JQK: Tensor | None, grad_JQD: Tensor, sums_PJKD: Tensor
    ) -> Tensor:
        query_JQD = inputs.query_JQD.detach().requires_grad_()
        seen_PJKD = inputs.seen_PJKD.detach().requires_grad_()
        with torch.enable_grad():
            output_JQD, _ = self.forward(BlockInputs(query_JQD, seen_PJKD, inputs.bias_BL))
        query_grad_JQD, seen_grad_PJKD = torch.autograd.grad(
            output_JQD, (query_JQD, seen_PJKD), grad_JQD
        )
        sums_PJKD += seen_grad_PJKD
        return query_grad_JQD


class MatmulKernel:
    """Uses plain products. A CPU has the scores in its cache, and is spared a second pass.

    In bfloat16 these run about four times as fast as torch's fused attention for the CPU.
    """

    def forward(self, inputs: BlockInputs) -> tuple[Tensor, Tensor | None]:
        weight_JQK = _weights(inputs)
        is_small = weight_JQK.shape[2] <= _MOST_KEYS_KEPT
        return weight_JQK.bmm(inputs.seen_PJKD[1]), weight_JQK if is_small else None

    def backward(
        self, inputs: BlockInputs, weight_JQK: Tensor | None, grad_JQD: Tensor, sums_PJKD: Tensor
    ) -> Tensor:
        key_JKD, value_JKD = inputs.seen_PJKD.unbind()
        if weight_JQK is None:
            weight_JQK = _weights(inputs)
        slope_JQK = grad_JQD.bmm(value_JKD.mT)
        torch._softmax_backward_data(
            slope_JQK, weight_JQK, -1, slope_JQK.dtype, grad_input=slope_JQK
        )
        _add_product(sums_PJKD[0], slope_JQK.mT, inputs.query_JQD)
        _add_product(sums_PJKD[1], weight_JQK.mT, grad_JQD)
        return slope_JQK.bmm(key_JKD)


def _add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    """Add a product to a sum that is kept in float32, since many blocks add to it."""
    if left.dtype == total.dtype:
        total.baddbmm_(left, right)
    else:
        total += left.bmm(right)


def _weights(inputs: BlockInputs) -> Tensor:
    score_JQK = inputs.query_JQD.bmm(inputs.seen_PJKD[0].mT)
    nodes, last = inputs.bias_BL.shape
    score_JQK.unflatten(1, (nodes, -1))[..., -last:].add_(inputs.bias_BL[:, None])
    return torch.softmax(score_JQK, -1, out=score_JQK)
