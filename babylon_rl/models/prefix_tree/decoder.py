"""A transformer's forward pass over a prefix tree, through the model's own weights."""

from collections.abc import Sequence
from types import MethodType
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedConfig, PreTrainedModel

from babylon_rl.models.prefix_tree.attention import Block, attend, cut_into_blocks
from babylon_rl.models.prefix_tree.elementwise import RmsNorm, SwiGlu, Unchanged, rotate
from babylon_rl.models.prefix_tree.projections import project
from babylon_rl.models.prefix_tree.tree import Tree

Cache = list[Tensor]
"""The keys of a run of tokens in the first layer, then their values, then the next layer's."""

_TREE_MODELS = {"llama", "qwen2", "qwen3", "qwen3_moe"}
"""Architectures on which the tree is tested to be exact. Their head is one plain matrix."""


def can_pack(config: PreTrainedConfig) -> bool:
    """A tree has no sliding window or recurrent state, and its pieces need one rotary table."""
    return (
        config.model_type in _TREE_MODELS
        and getattr(config, "hidden_act", None) == "silu"
        and getattr(config, "sliding_window", None) is None
        and getattr(config, "rope_parameters", {}).get("rope_type") not in ("dynamic", "longrope")
    )


def tree_layers(model: PreTrainedModel) -> Sequence[Any]:
    """The layers, each with a `tree_forward` method that FSDP can hook as it does `forward`."""
    layers: Any = model.get_decoder().layers
    for layer in layers:
        if not hasattr(layer, "tree_forward"):
            layer.tree_forward = MethodType(_checkpointed, layer)
    return list(layers)


def decode(
    model: PreTrainedModel, tree: Tree, wanted_N: Tensor | None, past: Sequence[Cache] = ()
) -> tuple[Tensor, Cache]:
    """The final hidden states of the wanted nodes, and the keys and values of all of them.

    `past` holds the tokens before the tree's start. The last layer skips what nobody wants.
    """
    decoder: Any = model.get_decoder()
    hidden_TH = decoder.embed_tokens(torch.tensor(tree.tokens, device=model.device))
    positions = torch.tensor([tree.positions], device=model.device)
    cos_T1D, sin_T1D = (one[0, :, None] for one in decoder.rotary_emb(hidden_TH, positions))
    blocks = cut_into_blocks(tree, hidden_TH)
    layers = tree_layers(model)
    cache = []
    last = slice(0) if wanted_N is None else wanted_N
    for number, layer in enumerate(layers):
        keys, values = ([own[2 * number + part] for own in past] for part in (0, 1))
        kept = last if layer is layers[-1] else slice(None)
        hidden_TH, key, value = layer.tree_forward(
            hidden_TH, cos_T1D, sin_T1D, blocks, keys, values, kept
        )
        cache += [key, value]
    return decoder.norm(hidden_TH), cache


def _checkpointed(layer: Any, *inputs: Any) -> Any:
    if layer.gradient_checkpointing and torch.is_grad_enabled():
        return checkpoint(_layer, layer, *inputs, use_reentrant=False)
    return _layer(layer, *inputs)


def _layer(
    layer: Any,
    hidden_TH: Tensor,
    cos_T1D: Tensor,
    sin_T1D: Tensor,
    blocks: list[Block],
    keys: list[Tensor],
    values: list[Tensor],
    kept: Tensor | slice,
) -> tuple[Tensor, Tensor, Tensor]:
    attention, mlp = layer.self_attn, layer.mlp
    inward = [attention.q_proj, attention.k_proj, attention.v_proj]
    query, key, value = (
        one.unflatten(1, (-1, attention.head_dim))
        for one in project(inward, RmsNorm(layer.input_layernorm), hidden_TH)
    )
    if hasattr(attention, "q_norm"):
        query, key = attention.q_norm(query), attention.k_norm(key)
    key = rotate(key, cos_T1D, sin_T1D)
    if not len(hidden_TH := hidden_TH[kept]):
        return hidden_TH, key, value

    query = rotate(query, attention.scaling * cos_T1D, attention.scaling * sin_T1D)
    query_TJGD = query.unflatten(1, (key.shape[1], -1))
    mixed = attend(query_TJGD, [*keys, key], [*values, value], blocks)
    hidden_TH = hidden_TH + project([attention.o_proj], Unchanged(), mixed.flatten(1)[kept])[0]
    norm = RmsNorm(layer.post_attention_layernorm)
    if not hasattr(mlp, "gate_proj"):  # Experts.
        return hidden_TH + mlp(norm(hidden_TH)[None])[0], key, value
    gate, up = project([mlp.gate_proj, mlp.up_proj], norm, hidden_TH)
    (down,) = project([mlp.down_proj], SwiGlu(), gate, up)
    return hidden_TH + down, key, value
