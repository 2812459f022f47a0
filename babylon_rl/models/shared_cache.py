"""A key-value cache for the CPU, in which the replies to one prompt share that prompt.

On a CPU, transformers' cache spends most of a pass on copies: it rebuilds itself for each token,
and repeats each key for every query head. This one is written in place, and needs no padding.
It is kept in float32, where a small product takes a fraction of the time that it does in bfloat16.

Axes: Y layers, P the pair of key and value, J key heads, G query heads to each of those,
D features, K a group's keys, L those of its replies, T tokens of a pass, Q their queries.
"""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from itertools import groupby
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from babylon_rl.models.kv_cache import Rows, prefill_tree
from babylon_rl.models.prefix_tree.decoder import Cache, embed, tree_layers
from babylon_rl.models.prefix_tree.kernels import BlockInputs, kernel_for

_GROUP_ROWS = 8
"""The most replies that share one copy of a prompt. Each is scored against the others' tokens."""
_SPARE_TOKENS = 64


class _PromptGroup:
    """One prompt's keys and values, followed by those of its replies, in the order of writing."""

    def __init__(self, states: Cache, path: list[int], rows: int) -> None:
        self.prompt_length = len(path)
        self.writers: list[int] = []
        """The row that wrote each token after the prompt."""
        heads, features = states[0].shape[1:]
        capacity = len(path) + rows * _SPARE_TOKENS
        self.buffer_YPJKD = torch.empty(len(states) // 2, 2, heads, capacity, features)
        node_K = torch.tensor(path)
        for buffer_JKD, state in zip(self.buffer_YPJKD.flatten(0, 1), states, strict=True):
            buffer_JKD[:, : len(path)] = state.index_select(0, node_K).transpose(0, 1)

    def append(self, writers: list[int]) -> tuple[Tensor, Tensor]:
        """Make room for new tokens. Return the keys and values up to them, and their mask."""
        self.writers += writers
        length = self.prompt_length + len(self.writers)
        if length > self.buffer_YPJKD.shape[3]:
            self.buffer_YPJKD = torch.nn.functional.pad(
                self.buffer_YPJKD, (0, 0, 0, len(self.writers))
            )
        writer_L = torch.tensor(self.writers)
        same_row_TL = writer_L[-len(writers) :, None] == writer_L
        sees_TL = same_row_TL.tril(len(self.writers) - len(writers))
        bias_TL = torch.where(sees_TL, 0, -torch.inf)
        return self.buffer_YPJKD[:, :, :, :length], bias_TL

    def remove(self, counts: Mapping[int, int]) -> None:
        """Take out the last tokens of some rows, and close the gaps."""
        removed = set()
        for row, count in counts.items():
            slots = [slot for slot, writer in enumerate(self.writers) if writer == row]
            removed.update(slots[len(slots) - count :])
        first = min(removed)
        moved = [slot for slot in range(first, len(self.writers)) if slot not in removed]
        replies_YPJLD = self.buffer_YPJKD[:, :, :, self.prompt_length :]
        replies_YPJLD[:, :, :, first : first + len(moved)] = replies_YPJLD[:, :, :, moved]
        self.writers[first:] = [self.writers[slot] for slot in moved]


class SharedPromptCache:
    """A ragged cache for models that can take the fast path. Rows with one prompt are adjacent."""

    is_ragged = True

    def __init__(self, model: PreTrainedModel) -> None:
        self._model = model
        self._groups: dict[int, _PromptGroup] = {}
        self._lengths: dict[int, int] = {}

    def tokens_for(self, prompts: Sequence[Sequence[int]]) -> int:
        return sum(len(prompts[members[0]]) for members in _sharing(prompts))

    def prefill(self, prompts: Rows) -> Tensor:
        rows, sequences = list(prompts), list(prompts.values())
        logits_BV, states, paths = prefill_tree(self._model, sequences)
        for members in _sharing(sequences):
            group = _PromptGroup(states, paths[members[0]], len(members))
            for member in members:
                self._groups[rows[member]] = group
                self._lengths[rows[member]] = group.prompt_length
        return logits_BV

    def extend(self, tokens: Rows) -> Tensor:
        self._groups = {row: self._groups[row] for row in tokens}
        self._lengths = {row: self._lengths[row] + len(new) for row, new in tokens.items()}
        positions: list[int] = []
        for row, new in tokens.items():
            positions += range(self._lengths[row] - len(new), self._lengths[row])
        seen = [
            group.append([row for row in rows for _ in tokens[row]])
            for group, rows in groupby(tokens, self._groups.__getitem__)
        ]
        flat = [token for new in tokens.values() for token in new]
        hidden_TH, cos_T1D, sin_T1D = embed(self._model, flat, positions)
        for number, layer in enumerate(tree_layers(self._model)):
            attention = partial(_attend, seen, number)
            hidden_TH, _, _ = layer.tree_forward(
                hidden_TH, cos_T1D, sin_T1D, attention, [], [], slice(None)
            )
        decoder: Any = self._model.get_decoder()
        logits_TV: Tensor = self._model.get_output_embeddings()(decoder.norm(hidden_TH))
        return logits_TV

    def rewind(self, counts: Mapping[int, int]) -> None:
        for group, rows in groupby(counts, self._groups.__getitem__):
            group.remove({row: counts[row] for row in rows})
        for row, count in counts.items():
            self._lengths[row] -= count


def _sharing(prompts: Sequence[Sequence[int]]) -> Iterator[list[int]]:
    """Yield the indices of the prompts that share each group."""
    for _, run in groupby(range(len(prompts)), prompts.__getitem__):
        members = list(run)
        for start in range(0, len(members), _GROUP_ROWS):
            yield members[start : start + _GROUP_ROWS]


def _attend(
    seen: list[tuple[Tensor, Tensor]],
    layer: int,
    query_TJGD: Tensor,
    keys: list[Tensor],
    values: list[Tensor],
) -> Tensor:
    """Write one layer's new keys and values into each group, and attend within the groups."""
    kernel = kernel_for(query_TJGD)
    sizes = [len(bias_TL) for _, bias_TL in seen]
    stacked = query_TJGD.shape[2]
    all_queries = query_TJGD.float().transpose(0, 1).flatten(1, 2)
    queries = all_queries.split([size * stacked for size in sizes], 1)
    new_states = torch.stack([*keys, *values]).float().transpose(1, 2).split(sizes, 2)
    outputs = []
    for (seen_YPJKD, bias_TL), query_JQD, new_PJTD in zip(seen, queries, new_states, strict=True):
        seen_PJKD = seen_YPJKD[layer]
        seen_PJKD[:, :, -bias_TL.shape[0] :] = new_PJTD
        outputs.append(kernel.forward(BlockInputs(query_JQD, seen_PJKD, bias_TL))[0])
    output_JTGD: Tensor = torch.cat(outputs, 1).unflatten(1, (-1, stacked))
    return output_JTGD.transpose(0, 1).to(query_TJGD.dtype)
