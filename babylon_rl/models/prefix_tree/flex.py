"""Attention over a prefix tree as one call of FlexAttention, with the tree as its mask.

It needs `torch.compile`, and has a backward pass only on a GPU.

Axes: T nodes, K keys, J key heads, G query heads to each of those, H all heads, D features.
"""

from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.nn.functional import pad

from babylon_rl.models.prefix_tree.attention import Attention
from babylon_rl.models.prefix_tree.tree import Tree

_BUCKET = 256
"""Lengths are padded to a multiple of this, since short and ragged ones each compile a kernel."""


def tree_flex_attention(tree: Tree, like: Tensor) -> Attention:
    """Return attention over a tree. Its mask is built once, for all layers, on `like`'s device."""
    nodes = len(tree.tokens)
    queries = _padded_length(nodes)
    ends = tree.descendants_end()
    keys = _padded_length(len(ends))
    # No query sees a padding key. A padding query repeats the last node, and is cut off after.
    end_K = pad(torch.tensor(ends, device=like.device), (0, keys - len(ends)))
    index_T = (torch.arange(queries, device=like.device) + tree.start).clamp(max=len(ends) - 1)

    def sees(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return (key <= index_T[query]) & (index_T[query] < end_K[key])

    mask = create_block_mask(sees, None, None, queries, keys, device=like.device)

    def attend(query_TJGD: Tensor, key_pieces: list[Tensor], value_pieces: list[Tensor]) -> Tensor:
        output_1HTD = _compiled()(
            _heads_first(query_TJGD.flatten(1, 2), queries),
            _heads_first(torch.cat(key_pieces), keys),
            _heads_first(torch.cat(value_pieces), keys),
            block_mask=mask,
            scale=1.0,
            enable_gqa=True,
        )
        return output_1HTD[0, :, :nodes].transpose(0, 1).reshape(query_TJGD.shape)

    return attend


@cache
def _compiled() -> Callable[..., Tensor]:
    # With `fullgraph`, a failure to compile is an error, and not a quiet switch to dense scores.
    compiled: Callable[..., Tensor] = torch.compile(flex_attention, dynamic=True, fullgraph=True)
    return compiled


def _padded_length(length: int) -> int:
    return length + -length % _BUCKET


def _heads_first(x_THD: Tensor, length: int) -> Tensor:
    return pad(x_THD, (0, 0, 0, 0, 0, length - len(x_THD))).transpose(0, 1)[None]
