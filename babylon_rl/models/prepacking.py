"""Lays frozen weights out for oneDNN's kernels once, for forward passes on a CPU.

In bfloat16, torch rearranges a weight in every product, which is much of a pass over a few tokens.
In float32 it calls MKL, which on an AMD CPU leaves AVX-512 unused.
"""

from copy import deepcopy
from typing import Any, cast

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

_INSTRUCTIONS = {torch.float32: "avx512_f", torch.bfloat16: "avx512_bf16"}
_MOST_BYTES = 2**31
"""A larger model is left alone, since the layout is a second copy of its weights."""
_TYPICAL_TOKENS = 512
"""oneDNN is told to expect this many. The layout that it picks serves any other number too."""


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
    """Prepack a small model's linear layers, if it is on a CPU with AVX-512 for its type.

    Its weights must not change afterwards.
    """
    has_instructions = torch.cpu.get_capabilities().get(_INSTRUCTIONS.get(model.dtype, ""))
    is_small = model.get_memory_footprint() <= _MOST_BYTES
    if not (model.device.type == "cpu" and has_instructions and is_small):
        return
    reorder = torch.ops.mkldnn._reorder_linear_weight
    layer: Any
    for layer in model.modules():
        if type(layer) is nn.Linear:
            layer.prepacked = reorder(layer.weight.detach(), _TYPICAL_TOKENS)
            layer.__class__ = PrepackedLinear
