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
    """It has no trainable weights."""

    def __call__(self, *inputs: Tensor) -> Tensor: ...

    def retrace(self, *inputs: Tensor) -> tuple[Tensor, Pullback]:
        """The result again, for the backward pass."""


class Unchanged:
    def __call__(self, *inputs: Tensor) -> Tensor:
        return inputs[0]

    def retrace(self, *inputs: Tensor) -> tuple[Tensor, Pullback]:
        return inputs[0], lambda grad: [grad]


@dataclass(frozen=True)
class RmsNorm:
    module: Any

    def __call__(self, *inputs: Tensor) -> Tensor:
        return self.retrace(*inputs)[0]

    def retrace(self, *inputs: Tensor) -> tuple[Tensor, Pullback]:
        (x_TH,), weight_H = inputs, self.module.weight
        length_T1 = torch.linalg.vector_norm(x_TH, dim=1, keepdim=True, dtype=torch.float32)
        scale_T1 = (length_T1.square() / len(weight_H) + self.module.variance_epsilon).rsqrt()

        def pull_back(grad_TH: Tensor) -> Sequence[Tensor]:
            grad_TH = grad_TH.float().mul_(weight_H).mul_(scale_T1)
            along_T1 = (grad_TH * x_TH).mean(1, keepdim=True) * scale_T1.square()
            return [grad_TH.addcmul_(x_TH, along_T1, value=-1).to(x_TH.dtype)]

        return (x_TH * scale_T1).to(x_TH.dtype).mul_(weight_H), pull_back


class SwiGlu:
    def __call__(self, *inputs: Tensor) -> Tensor:
        gate_TM, up_TM = inputs
        return silu(gate_TM).mul_(up_TM)

    def retrace(self, *inputs: Tensor) -> tuple[Tensor, Pullback]:
        gate_TM, up_TM = inputs
        open_TM = silu(gate_TM)

        def pull_back(grad_TM: Tensor) -> Sequence[Tensor]:
            open_TM.mul_(grad_TM)
            torch.ops.aten.silu_backward(grad_TM.mul_(up_TM), gate_TM, grad_input=grad_TM)
            return grad_TM, open_TM

        return open_TM * up_TM, pull_back


def rotate(x_TJD: Tensor, cos_T1D: Tensor, sin_T1D: Tensor) -> Tensor:
    """The rotary embedding."""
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


def _turn(x_TJD: Tensor, cos_T1D: Tensor, sin_T1D: Tensor, way: int) -> Tensor:
    turned_TJD, half = x_TJD * cos_T1D, x_TJD.shape[-1] // 2
    turned_TJD[..., :half].addcmul_(x_TJD[..., half:], sin_T1D[..., :half], value=-way)
    turned_TJD[..., half:].addcmul_(x_TJD[..., :half], sin_T1D[..., half:], value=way)
    return turned_TJD
