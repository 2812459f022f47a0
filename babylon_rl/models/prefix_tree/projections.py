"""Linear layers with LoRA, fused with the cheap steps before them, with derivatives written out.

The speed of memory bounds a norm or an activation, and autograd would pass over each tensor about
three times as often. It would also keep their results and intermediates, which are half of a
layer's memory and cost almost nothing to work out again. The adapter's products are added into the
base layer's in place.

Axes: T tokens, H hidden size, M the MLP's width, J heads, D a head's features, I inputs, O outputs,
R the adapter's rank.
"""

from collections.abc import Callable, Sequence
from copy import deepcopy
from dataclasses import dataclass
from functools import cache
from typing import Any, Protocol, cast

import torch
from peft.tuners.lora import LoraLayer
from torch import Tensor, nn
from torch.nn.functional import silu
from transformers import PreTrainedModel

Pullback = Callable[[Tensor], Sequence[Tensor]]
"""A backward pass: from a result's gradient, which it may overwrite, to those of the inputs."""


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


_INSTRUCTIONS = {torch.float32: "avx512_f", torch.bfloat16: "avx512_bf16"}
_MOST_BYTES = 2**31
"""The largest model that is prepacked, since prepacking makes a second copy of its weights."""
_TYPICAL_TOKENS = 512
"""oneDNN is told to expect this many. The layout that it picks serves any other number too."""


def product(x_TI: Tensor, matrix_IO: Tensor, add_to: Tensor | None = None) -> Tensor:
    """Return a matrix product with no derivative, or add it to a tensor in place and return that.

    In float32 torch would call MKL, which on an AMD CPU leaves AVX-512 unused. oneDNN uses it.
    """
    if x_TI.is_cpu and x_TI.dtype == torch.float32 and _has_instructions(x_TI.dtype):
        result_TO: Tensor = torch.ops.mkldnn._linear_pointwise(
            x_TI, matrix_IO.T, None, "none", [], ""
        )
        return result_TO if add_to is None else add_to.add_(result_TO)
    return x_TI @ matrix_IO if add_to is None else add_to.addmm_(x_TI, matrix_IO)


@cache
def _has_instructions(dtype: torch.dtype) -> bool:
    return bool(torch.cpu.get_capabilities().get(_INSTRUCTIONS.get(dtype, "")))


class PrepackedLinear(nn.Linear):
    """A frozen layer with a copy of its weight in oneDNN's layout, which has no derivative."""

    prepacked: Tensor

    def forward(self, input: Tensor) -> Tensor:
        if torch.is_grad_enabled():
            return super().forward(input)
        linear = torch.ops.mkldnn._linear_pointwise
        return cast(Tensor, linear(input, self.prepacked, self.bias, "none", [], ""))

    def __deepcopy__(self, memo: dict[int, Any]) -> nn.Linear:
        """Return a plain layer. PEFT copies one in order to load an adapter's weights into it."""
        plain = nn.Linear(self.in_features, self.out_features, device="meta")
        plain.weight, plain.bias = deepcopy((self.weight, self.bias), memo)
        return plain


def prepack(model: PreTrainedModel) -> None:
    """Copy a small model's linear weights into oneDNN's faster layout, on a CPU with AVX-512.

    Its weights must not change afterwards. Otherwise each product would rearrange its weight.
    """
    is_small = model.get_memory_footprint() <= _MOST_BYTES
    if not (model.device.type == "cpu" and _has_instructions(model.dtype) and is_small):
        return
    reorder = torch.ops.mkldnn._reorder_linear_weight
    layer: Any
    for layer in model.modules():
        if type(layer) is nn.Linear:
            layer.prepacked = reorder(layer.weight.detach(), _TYPICAL_TOKENS)
            layer.__class__ = PrepackedLinear


def project(layers: Sequence[Any], step: ElementwiseOp, *inputs: Tensor) -> Sequence[Tensor]:
    """Return each layer's output for `step(*inputs)`."""
    if not all(map(_is_plain_lora, layers)):
        prepared = step(*inputs)
        return [layer(prepared) for layer in layers]
    downs = [layer.lora_A[layer.active_adapters[0]].weight for layer in layers]
    ups = [layer.lora_B[layer.active_adapters[0]].weight for layer in layers]
    fused: Any = _FusedLora
    return cast(Sequence[Tensor], fused.apply(layers, step, *inputs, *downs, *ups))


def _is_plain_lora(layer: Any) -> bool:
    """Tell whether a layer can be fused. Weights of 8 bits and variants such as DoRA cannot."""
    return (
        isinstance(layer, LoraLayer)
        and (type(layer.base_layer) in (nn.Linear, PrepackedLinear) or _is_4bit(layer.base_layer))
        and any(adapter in layer.lora_A for adapter in layer.active_adapters)
        and not (layer.lora_variant or layer.disable_adapters or any(layer.lora_bias.values()))
    )


class _FusedLora(torch.autograd.Function):
    """Runs a step and the LoRA layers that read its result.

    `tensors` are the step's inputs, the layers' down factors, and their up factors. The factors
    are rounded to the inputs' type here, and autograd casts their gradients back.
    """

    @staticmethod
    def forward(
        ctx: Any, layers: list[Any], step: ElementwiseOp, *tensors: Tensor
    ) -> tuple[Tensor, ...]:
        count = len(layers)
        inputs, downs, ups = tensors[: -2 * count], tensors[-2 * count : -count], tensors[-count:]
        x_TI = step(*inputs)
        scaled = [down * _scaling(layer) for layer, down in zip(layers, downs, strict=True)]
        down_RI = torch.cat(scaled).to(x_TI.dtype)
        ups = tuple(up_OR.to(x_TI.dtype) for up_OR in ups)
        lows = (x_TI @ down_RI.T).split([*map(len, downs)], dim=1)
        ctx.save_for_backward(down_RI, *lows, *ups, *inputs)
        ctx.layers, ctx.step = layers, step
        return tuple(
            layer.base_layer(x_TI).addmm_(low_TR, up_OR.T)
            for layer, low_TR, up_OR in zip(layers, lows, ups, strict=True)
        )

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        layers, count = ctx.layers, len(ctx.layers)
        down_RI, *saved = ctx.saved_tensors
        lows, ups, inputs = saved[:count], saved[count : 2 * count], saved[2 * count :]
        x_TI, pull_back = ctx.step.recompute(*inputs)
        low_grads, up_grads = [], []
        for grad_TO, low_TR, up_OR in zip(grads, lows, ups, strict=True):
            low_grads.append(grad_TO @ up_OR)
            up_grads.append((low_TR.T @ grad_TO).T)  # Twice as fast this way round.
        low_grad_TR = torch.cat(low_grads, dim=1)
        down_grads = (low_grad_TR.T @ x_TI).float().split([up_OR.shape[1] for up_OR in ups])
        for layer, down_grad_RI in zip(layers, down_grads, strict=True):
            down_grad_RI.mul_(_scaling(layer))
        del x_TI

        input_grads: Sequence[Tensor | None] = [None] * len(inputs)
        if any(ctx.needs_input_grad[2 : 2 + len(inputs)]):
            x_grad_TI = low_grad_TR @ down_RI
            for layer, grad_TO in zip(layers, grads, strict=True):
                product(grad_TO, _matrix(layer.base_layer).to(grad_TO.dtype), add_to=x_grad_TI)
            input_grads = pull_back(x_grad_TI)
        return None, None, *input_grads, *down_grads, *up_grads


def _is_4bit(linear: Any) -> bool:
    return hasattr(getattr(linear, "weight", None), "quant_state")


def _matrix(linear: Any) -> Tensor:
    """Return a base layer's weight. One of 4 bits is expanded, for as long as it is in use."""
    if not _is_4bit(linear):
        return cast(Tensor, linear.weight)
    from bitsandbytes.functional import dequantize_4bit  # It is an optional dependency.

    return dequantize_4bit(linear.weight.data, linear.weight.quant_state)


def _scaling(layer: Any) -> float:
    return float(layer.scaling[layer.active_adapters[0]])
