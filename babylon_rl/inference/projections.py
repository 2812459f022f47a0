"""Linear layers with LoRA, fused with the cheap step that comes before them.

Autograd would keep that step's result, and all its intermediates, for the adapter's gradient. They
are half of a layer's memory and cost almost nothing to work out again. The adapter's products are
added into the base layer's in place.

Axes: T tokens, I inputs, O outputs, R the adapter's rank.
"""

from collections.abc import Callable, Sequence
from typing import Any, cast

import torch
from peft.tuners.lora import Linear as LoraLinear
from torch import Tensor, nn


def project(
    layers: Sequence[Any], prepare: Callable[..., Tensor], *inputs: Tensor
) -> Sequence[Tensor]:
    """Each layer's output for `prepare(*inputs)`, which must have no trainable weights."""
    if not (torch.is_grad_enabled() and all(map(_is_plain_lora, layers))):
        prepared = prepare(*inputs)
        return [layer(prepared) for layer in layers]
    factors = []
    for layer in layers:
        name = layer.active_adapters[0]
        factors += [layer.lora_A[name].weight, layer.lora_B[name].weight * layer.scaling[name]]
    bases = [layer.base_layer for layer in layers]
    tensors = [*inputs, *(factor.to(inputs[0].dtype) for factor in factors)]
    fused: Any = _Fused
    return cast(Sequence[Tensor], fused.apply(bases, prepare, len(inputs), *tensors))


def _is_plain_lora(layer: Any) -> bool:
    """Quantised weights, and variants such as DoRA, go through PEFT's own forward pass."""
    return (
        type(layer) is LoraLinear
        and type(layer.base_layer) is nn.Linear
        and not (layer.lora_variant or layer.disable_adapters or any(layer.lora_bias.values()))
    )


class _Fused(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        bases: list[nn.Linear],
        prepare: Callable[..., Tensor],
        count: int,
        *tensors: Tensor,
    ) -> tuple[Tensor, ...]:
        inputs, downs, ups = tensors[:count], tensors[count::2], tensors[count + 1 :: 2]
        x_TI = prepare(*inputs)
        low_TR = x_TI @ torch.cat(downs).T
        ctx.save_for_backward(low_TR, *tensors)
        ctx.bases, ctx.prepare, ctx.count = bases, prepare, count
        lows = low_TR.split([len(down) for down in downs], dim=1)
        return tuple(
            base(x_TI).addmm_(own_TR, up_OR.T)
            for base, own_TR, up_OR in zip(bases, lows, ups, strict=True)
        )

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        (low_TR, *tensors), count = ctx.saved_tensors, ctx.count
        downs, ups = tensors[count::2], tensors[count + 1 :: 2]
        inputs, ranks = (
            [one.detach().requires_grad_() for one in tensors[:count]],
            [*map(len, downs)],
        )
        with torch.enable_grad():
            x_TI = ctx.prepare(*inputs)

        low_grad_TR = torch.cat([grad @ up for grad, up in zip(grads, ups, strict=True)], dim=1)
        down_grads = (low_grad_TR.T @ x_TI).split(ranks)
        up_grads = [grad.T @ low for grad, low in zip(grads, low_TR.split(ranks, 1), strict=True)]
        input_grads: Sequence[Tensor | None] = [None] * count
        if any(ctx.needs_input_grad[3 : 3 + count]):
            x_grad_TI = low_grad_TR @ torch.cat(downs)
            for base, grad_TO in zip(ctx.bases, grads, strict=True):
                x_grad_TI.addmm_(grad_TO, base.weight)
            input_grads = torch.autograd.grad(x_TI, inputs, x_grad_TI)
        factor_grads = [grad for pair in zip(down_grads, up_grads, strict=True) for grad in pair]
        return None, None, None, *input_grads, *factor_grads
