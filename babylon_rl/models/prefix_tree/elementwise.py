"""A layer's cheap steps, with derivatives written out.

Memory's speed bounds them, and autograd would pass over each tensor about three times as often.

Axes: T tokens, H hidden size, M the MLP's width, J heads, D a head's features.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, cast

import torch
from torch import Tensor
from torch.nn.functional import silu

Pullback = Callable[[Tensor], Sequence[Tensor]]
"""From the gradient of a result, which it may overwrite, to those of the inputs."""


class ElementwiseOp(Protocol):
    """A step with no trainable weights, which is cheaper to repeat than to remember."""

    def __call__(self, *inputs: Tensor) -> Tensor: ...

    def recompute(self, *inputs: Tensor) -> tuple[Tensor, Pullback]:
        """Compute the result again for the backward pass, and return it with its pullback."""


class Identity:
    """Leaves its input as it is."""

    def __call__(self, *inputs: Tensor) -> Tensor:
        return inputs[0]

    def recompute(self, *inputs: Tensor) -> tuple[Tensor, Pullback]:
        return inputs[0], lambda grad: [grad]


@dataclass(frozen=True)
class RmsNorm:
    """Root-mean-square normalisation, with the weights of a transformers module."""

    module: Any

    def __call__(self, *inputs: Tensor) -> Tensor:
        return self.recompute(*inputs)[0]

    def recompute(self, *inputs: Tensor) -> tuple[Tensor, Pullback]:
        (x_TH,) = inputs
        weight_H = self.module.weight
        # An operation on two types first copies one of them, so the types are kept apart.
        wide_TH = x_TH.float()
        length_T1 = torch.linalg.vector_norm(wide_TH, dim=1, keepdim=True)
        scale_T1 = (length_T1.square() / len(weight_H) + self.module.variance_epsilon).rsqrt()
        unit_TH = wide_TH * scale_T1

        def pull_back(grad_TH: Tensor) -> Sequence[Tensor]:
            grad_TH = grad_TH.float().mul_(weight_H.float())
            along_T1 = (grad_TH * unit_TH).mean(1, keepdim=True)
            return [grad_TH.addcmul_(unit_TH, along_T1, value=-1).mul_(scale_T1).to(x_TH.dtype)]

        return unit_TH.to(x_TH.dtype) * weight_H, pull_back


class SwiGlu:
    """The gated activation between an MLP's projections."""

    def __call__(self, *inputs: Tensor) -> Tensor:
        gate_TM, up_TM = inputs
        return silu(gate_TM).mul_(up_TM)

    def recompute(self, *inputs: Tensor) -> tuple[Tensor, Pullback]:
        gate_TM, up_TM = inputs
        activated_TM = silu(gate_TM)

        def pull_back(grad_TM: Tensor) -> Sequence[Tensor]:
            activated_TM.mul_(grad_TM)
            torch.ops.aten.silu_backward(grad_TM.mul_(up_TM), gate_TM, grad_input=grad_TM)
            return grad_TM, activated_TM

        return activated_TM * up_TM, pull_back


def rotate(x_TJD: Tensor, cos_T1D: Tensor, sin_T1D: Tensor) -> Tensor:
    """Apply the rotary position embedding."""
    rotation: Any = _Rotation
    return cast(Tensor, rotation.apply(x_TJD, cos_T1D, sin_T1D))


class _Rotation(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x_TJD: Tensor, cos_T1D: Tensor, sin_T1D: Tensor) -> Tensor:
        ctx.save_for_backward(cos_T1D, sin_T1D)
        return _turn(x_TJD, cos_T1D, sin_T1D, 1)

    @staticmethod
    def backward(ctx: Any, grad_TJD: Tensor) -> Any:
        cos_T1D, sin_T1D = ctx.saved_tensors
        return _turn(grad_TJD, cos_T1D, sin_T1D, -1), None, None


def _turn(x_TJD: Tensor, cos_T1D: Tensor, sin_T1D: Tensor, direction: int) -> Tensor:
    turned_TJD = x_TJD * cos_T1D
    half = x_TJD.shape[-1] // 2
    turned_TJD[..., :half].addcmul_(x_TJD[..., half:], sin_T1D[..., :half], value=-direction)
    turned_TJD[..., half:].addcmul_(x_TJD[..., :half], sin_T1D[..., half:], value=direction)
    return turned_TJD
