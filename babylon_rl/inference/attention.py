"""Block-sparse attention over a prefix tree.

The nodes are cut into blocks. In depth-first order, all that a block's nodes can see is the block
itself and the ancestors of its first node, so no other key is touched. Masks are made a block at a
time and never kept: memory is linear in the tree.

Axes: T nodes, K keys, B nodes of a block, J key heads, G query heads to each of those, D features.
"""

from dataclasses import dataclass
from typing import Any, cast

import torch
from torch import Tensor

from babylon_rl.inference.tree import Tree

_BLOCK = {"cpu": 96, "cuda": 1024}
"""A smaller block wastes less work on masked pairs, but a GPU needs large ones to stay busy."""


@dataclass(frozen=True)
class Block:
    """Keys are numbered through the tokens before the tree, and then through its nodes."""

    nodes: slice
    query_B: Tensor
    key_K: Tensor
    end_K: Tensor
    """Where each key's descendants end."""

    def visible(self) -> Tensor:
        query_B1 = self.query_B[:, None]
        return (self.key_K <= query_B1) & (query_B1 < self.end_K)


def cut_into_blocks(tree: Tree, device: torch.device, size: int | None = None) -> list[Block]:
    size, total = size or _BLOCK.get(device.type, 1024), tree.start + len(tree.tokens)
    ends, path, ancestors = [total] * total, list(range(tree.start)), {}
    for node, depth in enumerate(tree.positions):
        while len(path) > depth:
            ends[path.pop()] = tree.start + node
        if node % size == 0:
            ancestors[node] = list(path)
        path.append(tree.start + node)
    end_K, blocks = torch.tensor(ends, device=device), []
    for first, above in ancestors.items():
        own = range(tree.start + first, min(tree.start + first + size, total))
        key_K = torch.tensor([*above, *own], device=device)
        blocks.append(Block(slice(first, first + size), key_K[len(above) :], key_K, end_K[key_K]))
    return blocks


def attend(
    query_TJGD: Tensor, keys: list[Tensor], values: list[Tensor], blocks: list[Block], scale: float
) -> Tensor:
    """Keys and values come in pieces, each K by J by D: those before the tree, then its own."""
    attention: Any = _Attention
    return cast(Tensor, attention.apply(blocks, scale, query_TJGD, *keys, *values))


class _Attention(torch.autograd.Function):
    """Keeps only its inputs, and works each block out again in the backward pass."""

    @staticmethod
    def forward(
        ctx: Any, blocks: list[Block], scale: float, query_TJGD: Tensor, *pieces: Tensor
    ) -> Tensor:
        ctx.save_for_backward(query_TJGD, *pieces)
        ctx.blocks, ctx.scale = blocks, scale
        key_KJD, value_KJD = torch.cat(pieces).chunk(2)
        return torch.cat(
            [
                _block(query_TJGD[one.nodes], key_KJD[one.key_K], value_KJD[one.key_K], one, scale)
                for one in blocks
            ]
        )

    @staticmethod
    def backward(ctx: Any, grad_TJGD: Tensor) -> Any:
        query_TJGD, *pieces = ctx.saved_tensors
        key_KJD, value_KJD = (joined := torch.cat(pieces)).chunk(2)
        query_grad = torch.empty_like(query_TJGD)
        key_grad, value_grad = (grads := torch.zeros_like(joined, dtype=torch.float32)).chunk(2)
        for one in ctx.blocks:
            inputs = [query_TJGD[one.nodes], key_KJD[one.key_K], value_KJD[one.key_K]]
            with torch.enable_grad():
                query, key, value = inputs = [part.detach().requires_grad_() for part in inputs]
                output = _block(query, key, value, one, ctx.scale)
            query, key, value = torch.autograd.grad(output, inputs, grad_TJGD[one.nodes])
            query_grad[one.nodes] = query
            key_grad.index_add_(0, one.key_K, key.float())
            value_grad.index_add_(0, one.key_K, value.float())
        return None, None, query_grad, *grads.to(joined.dtype).split([len(one) for one in pieces])


def _block(
    query_BJGD: Tensor, key_KJD: Tensor, value_KJD: Tensor, block: Block, scale: float
) -> Tensor:
    """Query heads that share a key head are stacked as more queries, so no key is repeated."""
    sharing = query_BJGD.shape[2]
    output: Tensor = torch.nn.functional.scaled_dot_product_attention(
        query_BJGD.permute(1, 2, 0, 3).flatten(1, 2)[None],
        key_KJD.transpose(0, 1)[None],
        value_KJD.transpose(0, 1)[None],
        attn_mask=block.visible().repeat(sharing, 1),
        scale=scale,
    )
    return torch.unflatten(output[0], 1, (sharing, -1)).permute(2, 0, 1, 3)
