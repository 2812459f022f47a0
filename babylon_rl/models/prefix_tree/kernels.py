"""Attention for one block of queries, which are scaled already.

Axes: J key heads, B nodes, Q their queries to one key head, K keys, L the last of those,
D features, P the pair of key and value. A bias is 0 where a node sees a key, else minus infinity.
"""

from typing import Protocol

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import pad, scaled_dot_product_attention

_SDPA_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
"""cuDNN is left out. It builds a plan for each new shape, and nearly every block has one."""


class Kernel(Protocol):
    """A way to compute one block's attention, and its gradient."""

    def forward(self, query_JQD: Tensor, seen_PJKD: Tensor, bias_BL: Tensor) -> Tensor:
        """Return the attended values, shaped as the queries are."""

    def backward(
        self, query_JQD: Tensor, seen_PJKD: Tensor, bias_BL: Tensor, grad_JQD: Tensor, sums: Tensor
    ) -> Tensor:
        """Return the queries' gradient, and add that of the keys and values to `sums`."""


def kernel_for(query: Tensor) -> Kernel:
    """Return the kernel that suits the queries' device."""
    return MatmulKernel() if query.is_cpu else SdpaKernel()


class SdpaKernel:
    """Uses torch's fused attention, which on a GPU never writes the scores out."""

    def forward(self, query_JQD: Tensor, seen_PJKD: Tensor, bias_BL: Tensor) -> Tensor:
        key_1JKD, value_1JKD = seen_PJKD.chunk(2)
        bias_BK = pad(bias_BL, (seen_PJKD.shape[2] - bias_BL.shape[1], 0))
        bias_QK = bias_BK.repeat_interleave(query_JQD.shape[1] // len(bias_BK), dim=0)
        with sdpa_kernel(_SDPA_BACKENDS):
            return scaled_dot_product_attention(
                query_JQD[None], key_1JKD, value_1JKD, bias_QK, scale=1
            )[0]

    def backward(
        self, query_JQD: Tensor, seen_PJKD: Tensor, bias_BL: Tensor, grad_JQD: Tensor, sums: Tensor
    ) -> Tensor:
        inputs = query_JQD.detach().requires_grad_(), seen_PJKD.detach().requires_grad_()
        with torch.enable_grad():
            output_JQD = self.forward(*inputs, bias_BL)
        query_grad_JQD, seen_grad_PJKD = torch.autograd.grad(output_JQD, inputs, grad_JQD)
        sums += seen_grad_PJKD
        return query_grad_JQD


class MatmulKernel:
    """Uses plain products. A CPU has the scores in its cache, and is spared a second pass.

    In bfloat16 these run about four times as fast as torch's fused attention for the CPU.
    """

    def forward(self, query_JQD: Tensor, seen_PJKD: Tensor, bias_BL: Tensor) -> Tensor:
        key_JKD, value_JKD = seen_PJKD.unbind()
        return _weights(query_JQD, key_JKD, bias_BL).bmm(value_JKD)

    def backward(
        self, query_JQD: Tensor, seen_PJKD: Tensor, bias_BL: Tensor, grad_JQD: Tensor, sums: Tensor
    ) -> Tensor:
        key_JKD, value_JKD = seen_PJKD.unbind()
        weight_JQK = _weights(query_JQD, key_JKD, bias_BL)
        slope_JQK = grad_JQD.bmm(value_JKD.mT)
        torch._softmax_backward_data(
            slope_JQK, weight_JQK, -1, slope_JQK.dtype, grad_input=slope_JQK
        )
        _add_product(sums[0], slope_JQK.mT, query_JQD)
        _add_product(sums[1], weight_JQK.mT, grad_JQD)
        return slope_JQK.bmm(key_JKD)


def _add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    """Add a product to a sum that is kept in float32, since many blocks add to it."""
    if left.dtype == total.dtype:
        total.baddbmm_(left, right)
    else:
        total += left.bmm(right)


def _weights(query_JQD: Tensor, key_JKD: Tensor, bias_BL: Tensor) -> Tensor:
    score_JQK = query_JQD.bmm(key_JKD.mT)
    nodes, last = bias_BL.shape
    score_JQK.unflatten(1, (nodes, -1))[..., -last:].add_(bias_BL[:, None])
    return torch.softmax(score_JQK, -1, out=score_JQK)
