"""Linear layers with LoRA, fused with the cheap step that comes before them.

Autograd would keep that step's result, and all its intermediates, for the adapter's gradient. They
are half of a layer's memory and cost almost nothing to work out again. The adapter's products are
added into the base layer's in place.

Axes: T tokens, I inputs, O outputs, R the adapter's rank.
"""

from collections.abc import Sequence
from typing import Any, cast

import torch
from peft.tuners.lora import Linear as LoraLinear
from torch import Tensor, nn

from babylon_rl.models.prefix_tree.elementwise import ElementwiseOp


def project(layers: Sequence[Any], step: ElementwiseOp, *inputs: Tensor) -> Sequence[Tensor]:
    """Return each layer's output for `step(*inputs)`."""
    if not all(map(_is_plain_lora, layers)):
        prepared = step(*inputs)
        return [layer(prepared) for layer in layers]
    downs = [layer.lora_A[layer.active_adapters[0]] for layer in layers]
    ups = [layer.lora_B[layer.active_adapters[0]] for layer in layers]
    factors = [factor.weight.to(inputs[0].dtype) for factor in downs + ups]
    fused: Any = _FusedLora
    return cast(Sequence[Tensor], fused.apply(layers, step, *inputs, *factors))


def _is_plain_lora(layer: Any) -> bool:
    """Tell whether a layer can be fused. Quantised weights and variants such as DoRA cannot."""
    return (
        type(layer) is LoraLinear
        and type(layer.base_layer) is nn.Linear
        and any(adapter in layer.lora_A for adapter in layer.active_adapters)
        and not (layer.lora_variant or layer.disable_adapters or any(layer.lora_bias.values()))
    )


class _FusedLora(torch.autograd.Function):
    """Runs a step and the LoRA layers that read its result.

    `tensors` are the step's inputs, the layers' down factors, and their up factors.
    """

    @staticmethod
    def forward(
        ctx: Any, layers: list[Any], step: ElementwiseOp, *tensors: Tensor
    ) -> tuple[Tensor, ...]:
        inputs, downs, ups = _parts(tensors, layers)
        x_TI = step(*inputs)
        lows = (x_TI @ torch.cat(downs).T).split([*map(len, downs)], dim=1)
        ctx.save_for_backward(*lows, *tensors)
        ctx.layers, ctx.step = layers, step
        return tuple(
            layer.base_layer(x_TI).addmm_(low_TR.mul_(_scaling(layer)), up_OR.T)
            for layer, low_TR, up_OR in zip(layers, lows, ups, strict=True)
        )

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        layers, saved = ctx.layers, ctx.saved_tensors
        lows = saved[: len(layers)]
        inputs, downs, ups = _parts(saved[len(layers) :], layers)
        x_TI, pull_back = ctx.step.recompute(*inputs)
        low_grads, up_grads = [], []
        for layer, grad_TO, low_TR, up_OR in zip(layers, grads, lows, ups, strict=True):
            low_grads.append((grad_TO @ up_OR).mul_(_scaling(layer)))
            up_grads.append((low_TR.T @ grad_TO).T)  # Twice as fast this way round.
        low_grad_TR = torch.cat(low_grads, dim=1)
        down_grads = (low_grad_TR.T @ x_TI).split([*map(len, downs)])
        del x_TI

        input_grads: Sequence[Tensor | None] = [None] * len(inputs)
        if any(ctx.needs_input_grad[2 : 2 + len(inputs)]):
            x_grad_TI = grads[0] @ layers[0].base_layer.weight
            for layer, grad_TO in zip(layers[1:], grads[1:], strict=True):
                x_grad_TI.addmm_(grad_TO, layer.base_layer.weight)
            input_grads = pull_back(x_grad_TI.addmm_(low_grad_TR, torch.cat(downs)))
        return None, None, *input_grads, *down_grads, *up_grads


def _parts(tensors: tuple[Tensor, ...], layers: list[Any]) -> Sequence[tuple[Tensor, ...]]:
    count = len(layers)
    return tensors[: -2 * count], tensors[-2 * count : -count], tensors[-count:]


def _scaling(layer: Any) -> float:
    return float(layer.scaling[layer.active_adapters[0]])
