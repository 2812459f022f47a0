"""A key-value cache for the CPU, in which the replies to one prompt share that prompt.

On a CPU, transformers' cache spends most of a pass on copies: it rebuilds itself for each token,
and repeats each key for every query head. This one is written in place. Prompts of about the same
length lie in one bank, so that a layer attends to all of them in two products.

Axes: N a bank's groups, K a group's slots, Q the most tokens that a group has in a pass, T all
tokens of a pass, M those of one bank, J key heads, G query heads to each of those, D features.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers import PreTrainedModel

from babylon_rl.models.kv_cache import Rows, next_token_logits, prefill_tree
from babylon_rl.models.prefix_tree.decoder import Cache, embed, tree_layers

_GROUP_ROWS = 8
"""The most replies that share one copy of a prompt. Each is scored against the others' tokens."""
_SPARE_TOKENS = 32
"""A bank makes room for this many more tokens of each reply at a time."""
_LONGEST_OVER_SHORTEST = 1.25
"""How far the lengths of a bank's prompts may differ, since each is padded to the longest."""
_PROMPT, _FREE = -1, -2


class _Group(NamedTuple):
    """The rows that share a copy of a prompt, and that prompt's nodes in the prefilled tree."""

    rows: list[int]
    path: list[int]


class _Token(NamedTuple):
    """A token of a pass."""

    place: int
    row: int
    position: int


@dataclass(frozen=True)
class _BankPass:
    """Where one pass reads and writes in a bank. It is the same in every layer."""

    states: Cache
    place_NQ: Tensor
    is_token_NQ: Tensor
    place_M: Tensor
    group_M: Tensor
    slot_M: Tensor
    bias_NQK: Tensor

    def attend(self, layer: int, query_TJGD: Tensor, key_TJD: Tensor, value_TJD: Tensor) -> Tensor:
        """Store a layer's new keys and values, and return the attended values of these tokens."""
        key_NJKD, value_NJKD = self.states[2 * layer : 2 * layer + 2]
        key_NJKD[self.group_M, :, self.slot_M] = key_TJD[self.place_M]
        value_NJKD[self.group_M, :, self.slot_M] = value_TJD[self.place_M]
        query_NJQGD = query_TJGD[self.place_NQ].transpose(1, 2)
        scores = query_NJQGD.flatten(2, 3) @ key_NJKD.mT
        scores.view(*query_NJQGD.shape[:4], -1).add_(self.bias_NQK[:, None, :, None])
        output_NJQGD = (scores.softmax(-1) @ value_NJKD).view(query_NJQGD.shape)
        return output_NJQGD.transpose(1, 2)[self.is_token_NQ]


class _Bank:
    """The keys and values of several groups. A new token takes any free slot of its group."""

    def __init__(self, states: Cache, groups: list[_Group]) -> None:
        self.rows = [group.rows for group in groups]
        self._spare = _SPARE_TOKENS * max(map(len, self.rows))
        slots = max(len(group.path) for group in groups) + self._spare
        node_NK = torch.tensor([path + [-1] * (slots - len(path)) for _, path in groups])
        self._states = [state[node_NK].transpose(1, 2).contiguous() for state in states]
        self._writer_NK = torch.where(node_NK < 0, _FREE, _PROMPT)
        """The row whose token is in each slot."""
        self._position_NK = torch.zeros_like(node_NK)

    def keep_only(self, rows: Rows) -> None:
        """Forget other rows. Empty groups go once they are half of the bank, as that copies it."""
        self.rows = [[row for row in group if row in rows] for group in self.rows]
        kept = [number for number, group in enumerate(self.rows) if group]
        if 2 * len(kept) <= len(self.rows):
            self.rows = [self.rows[number] for number in kept]
            self._writer_NK, self._position_NK = self._writer_NK[kept], self._position_NK[kept]
            for number, state in enumerate(self._states):
                self._states[number] = state[kept]

    def append(self, new: Mapping[int, list[_Token]]) -> _BankPass:
        """Give each row's new tokens their slots."""
        tokens = [[token for row in group for token in new[row]] for group in self.rows]
        most = max(map(len, tokens))
        padded = [own + [_Token(0, _PROMPT, 0)] * (most - len(own)) for own in tokens]
        place_NQ, row_NQ, position_NQ = torch.tensor(padded).unbind(2)
        is_token_NQ = row_NQ != _PROMPT
        lacking = int((is_token_NQ.sum(1) - (self._writer_NK == _FREE).sum(1)).max())
        if lacking > 0:
            self._grow(lacking + self._spare)

        group_M, order_M = is_token_NQ.nonzero().unbind(1)
        free_first_NK = (self._writer_NK != _FREE).argsort(dim=1, stable=True)
        slot_M = free_first_NK[group_M, order_M]
        self._writer_NK[group_M, slot_M] = row_NQ[is_token_NQ]
        self._position_NK[group_M, slot_M] = position_NQ[is_token_NQ]

        writer_N1K, position_N1K = self._writer_NK[:, None], self._position_NK[:, None]
        is_own_NQK = (writer_N1K == row_NQ[..., None]) & (position_N1K <= position_NQ[..., None])
        bias_NQK = torch.where(is_own_NQK | (writer_N1K == _PROMPT), 0, -torch.inf)
        return _BankPass(
            states=self._states,
            place_NQ=place_NQ,
            is_token_NQ=is_token_NQ,
            place_M=place_NQ[is_token_NQ],
            group_M=group_M,
            slot_M=slot_M,
            bias_NQK=bias_NQK.to(self._states[0].dtype),
        )

    def truncate(self, lengths: Mapping[int, int]) -> None:
        """Free the slots of some rows' tokens, from these lengths on."""
        for writer_K, position_K, group in zip(
            self._writer_NK, self._position_NK, self.rows, strict=True
        ):
            for row in lengths.keys() & group:
                writer_K[(writer_K == row) & (position_K >= lengths[row])] = _FREE

    def _grow(self, slots: int) -> None:
        self._writer_NK = pad(self._writer_NK, (0, slots), value=_FREE)
        self._position_NK = pad(self._position_NK, (0, slots))
        for number, state in enumerate(self._states):
            self._states[number] = pad(state, (0, 0, 0, slots))


class SharedPromptCache:
    """A ragged cache for models that can take the fast path. Rows with one prompt are adjacent."""

    is_ragged = True

    def __init__(self, model: PreTrainedModel) -> None:
        self._model = model
        self._banks: list[_Bank] = []
        self._lengths: dict[int, int] = {}

    def tokens_for(self, prompts: Sequence[Sequence[int]]) -> int:
        return sum(len(prompts[members[0]]) for members in _sharing(prompts))

    def prefill(self, prompts: Rows) -> Tensor:
        rows, sequences = list(prompts), list(prompts.values())
        logits_BV, states, paths = prefill_tree(self._model, sequences)
        groups = [
            _Group([rows[member] for member in members], paths[members[0]])
            for members in _sharing(sequences)
        ]
        self._banks += [_Bank(states, alike) for alike in _by_length(groups)]
        self._lengths |= {row: len(prompt) for row, prompt in prompts.items()}
        return logits_BV

    def extend(self, tokens: Rows) -> Tensor:
        new: dict[int, list[_Token]] = {row: [] for row in tokens}
        positions: list[int] = []
        for row, added in tokens.items():
            for position in range(self._lengths[row], self._lengths[row] + len(added)):
                new[row].append(_Token(len(positions), row, position))
                positions.append(position)
        self._lengths = {row: self._lengths[row] + len(added) for row, added in tokens.items()}
        for bank in self._banks:
            bank.keep_only(tokens)
        self._banks = [bank for bank in self._banks if bank.rows]
        passes = [bank.append(new) for bank in self._banks]

        flat = [token for added in tokens.values() for token in added]
        hidden_TH, cos_T1D, sin_T1D = embed(self._model, flat, positions)
        for number, layer in enumerate(tree_layers(self._model)):
            attention = partial(_attend, passes, number)
            hidden_TH, _, _ = layer.tree_forward(
                hidden_TH, cos_T1D, sin_T1D, attention, [], [], slice(None)
            )
        decoder: Any = self._model.get_decoder()
        return next_token_logits(self._model, decoder.norm(hidden_TH))

    def rewind(self, counts: Mapping[int, int]) -> None:
        lengths = {row: self._lengths[row] - count for row, count in counts.items()}
        self._lengths |= lengths
        for bank in self._banks:
            bank.truncate(lengths)


def _sharing(prompts: Sequence[Sequence[int]]) -> Iterator[list[int]]:
    """Yield the indices of the prompts that share each group."""
    for _, run in groupby(range(len(prompts)), prompts.__getitem__):
        members = list(run)
        for start in range(0, len(members), _GROUP_ROWS):
            yield members[start : start + _GROUP_ROWS]


def _by_length(groups: list[_Group]) -> list[list[_Group]]:
    """Divide groups among banks, by the lengths of their prompts."""
    banks: list[list[_Group]] = []
    for group in sorted(groups, key=lambda group: len(group.path)):
        if not banks or len(group.path) > _LONGEST_OVER_SHORTEST * len(banks[-1][0].path):
            banks.append([])
        banks[-1].append(group)
    return banks


def _attend(
    passes: list[_BankPass],
    layer: int,
    query_TJGD: Tensor,
    keys: list[Tensor],
    values: list[Tensor],
) -> Tensor:
    output_TJGD = torch.empty_like(query_TJGD)
    for bank_pass in passes:
        output_TJGD[bank_pass.place_M] = bank_pass.attend(layer, query_TJGD, keys[0], values[0])
    return output_TJGD
