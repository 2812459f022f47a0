"""Linear layers with LoRA, fused with the cheap step that comes before them.

Autograd would keep that step's result, and all its intermediates, for the adapter's gradient. They
are half of a layer's memory and cost almost nothing to work out again. The adapter's products are
added into the base layer's in place.

Axes: T tokens, I inputs, O outputs, R the adapter's rank.
"""

from collections.abc import Sequence
from typing import Any, cast

import torch
from peft.tuners.lora import LoraLayer
from torch import Tensor, nn

from babylon_rl.models.prefix_tree.elementwise import ElementwiseOp
from babylon_rl.models.prepacking import PrepackedLinear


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
                x_grad_TI.addmm_(grad_TO, _matrix(layer.base_layer).to(grad_TO.dtype))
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
