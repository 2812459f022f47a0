"""What generation asks of a key-value cache, and the cache that works for any model.

Axes: B rows, T tokens, V the vocabulary, C its likeliest tokens, H hidden size.
"""

from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from transformers import DynamicCache, PreTrainedModel

from babylon_rl.models.prefix_tree.decoder import Cache, can_pack, decode
from babylon_rl.models.prefix_tree.tree import Tree

Rows = Mapping[int, Sequence[int]]
"""Tokens for each reply in a batch, by a number that the reply keeps to its end."""
_CONTENDERS = 4


class KvCache(Protocol):
    """Runs a model on a batch of replies, and keeps their keys and values between passes."""

    is_ragged: bool
    """Whether rows may join at any time, and take different numbers of tokens in a pass."""

    def tokens_for(self, prompts: Sequence[Sequence[int]]) -> int:
        """Return how many tokens the cache would hold for a row with each of these prompts."""

    def prefill(self, prompts: Rows) -> Tensor:
        """Add a row for each prompt, and return the logits of its first token."""

    def extend(self, tokens: Rows) -> Tensor:
        """Add tokens to rows, and return the logits after each token.

        Rows come in the order in which they were added, and those left out are forgotten.
        """

    def rewind(self, counts: Mapping[int, int]) -> None:
        """Take back the last tokens of some rows. Only a ragged cache is asked to."""


def prefill_tree(
    model: PreTrainedModel, prompts: Sequence[Sequence[int]]
) -> tuple[Tensor, Cache, list[list[int]]]:
    """Read prompts as one prefix tree, so that each shared beginning is computed once.

    Returns the logits after each prompt, the tree's keys and values, and each prompt's nodes.
    """
    tree = Tree()
    nodes_of = {prompt: tree.add(prompt) for prompt in sorted(set(map(tuple, prompts)))}
    paths = [nodes_of[tuple(prompt)] for prompt in prompts]
    last_B = torch.tensor([path[-1] for path in paths], device=model.device)
    hidden_BH, states = decode(model, tree, last_B)
    return next_token_logits(model, hidden_BH), states, paths


def next_token_logits(model: PreTrainedModel, hidden_TH: Tensor) -> Tensor:
    """Return the logits in float32, with the highest of each token free of the head's rounding.

    bfloat16 rounds a large logit by up to 0.125. That turns close choices into ties, which a greedy
    reply would always settle for the lower token.
    """
    head: Any = model.get_output_embeddings()
    logits_TV: Tensor = head(hidden_TH).float()
    is_adapted = not isinstance(head, nn.Linear)  # Its logits are then not those of its weight.
    if hidden_TH.dtype == torch.float32 or is_adapted:
        return logits_TV
    token_TC = logits_TV.topk(_CONTENDERS).indices
    exact_TC = torch.linalg.vecdot(head.weight[token_TC].float(), hidden_TH[:, None].float())
    return logits_TV.scatter_(1, token_TC, exact_TC)


class PaddedCache:
    """transformers' own cache. Rows are padded to one length, and each takes one token a pass."""

    is_ragged = False

    def __init__(self, model: PreTrainedModel) -> None:
        self._model = model
        self._rows: list[int] = []
        self._mask_BT = torch.empty(0)
        self._cache: Any = None

    def tokens_for(self, prompts: Sequence[Sequence[int]]) -> int:
        return len(prompts) * max(map(len, prompts))

    def prefill(self, prompts: Rows) -> Tensor:
        self._rows = list(prompts)
        self._mask_BT = self._padded([[1] * len(prompt) for prompt in prompts.values()]).bool()
        self._cache = None
        if not can_pack(self._model.config):
            return self._forward(self._padded(list(prompts.values())))
        logits_BV, states, paths = prefill_tree(self._model, list(prompts.values()))
        node_BT = self._padded(paths)
        self._cache = DynamicCache(config=self._model.config)
        for layer, (key, value) in enumerate(zip(states[::2], states[1::2], strict=True)):
            self._cache.update(key[node_BT].transpose(1, 2), value[node_BT].transpose(1, 2), layer)
        return logits_BV

    def extend(self, tokens: Rows) -> Tensor:
        if len(tokens) < len(self._rows):
            kept_B = torch.tensor(list(map(self._rows.index, tokens)), device=self._model.device)
            self._cache.reorder_cache(kept_B)
            self._mask_BT = self._mask_BT[kept_B]
            self._rows = list(tokens)
        self._mask_BT = torch.nn.functional.pad(self._mask_BT, (0, 1), value=True)
        return self._forward(self._padded(list(tokens.values())))

    def rewind(self, counts: Mapping[int, int]) -> None:
        raise NotImplementedError("A padded cache takes no drafts.")

    def _forward(self, token_BT: Tensor) -> Tensor:
        position_BT = (self._mask_BT.cumsum(1) - 1).clamp(min=0)
        output = self._model(
            input_ids=token_BT,
            attention_mask=self._mask_BT,
            position_ids=position_BT[:, -token_BT.shape[1] :],
            cache=self._cache,
            use_cache=True,
            logits_to_keep=1,
        )
        self._cache = output.cache
        logits_BV: Tensor = output.logits[:, -1]
        return logits_BV

    def _padded(self, rows: Sequence[Sequence[int]]) -> Tensor:
        width = max(map(len, rows))
        padded = [[0] * (width - len(row)) + list(row) for row in rows]
        return torch.tensor(padded, device=self._model.device)
