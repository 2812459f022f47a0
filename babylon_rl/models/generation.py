"""Replies to a batch of prompts, with every shared beginning computed once."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import DynamicCache, PreTrainedModel

from babylon_rl.game.chat import Prompt, Reply
from babylon_rl.models.chat import ChatFormat, Sampling
from babylon_rl.models.prefix_tree.decoder import can_pack, decode
from babylon_rl.models.prefix_tree.tree import Tree

_CPU_BATCH_TOKENS = 2**15


class SampledToken(NamedTuple):
    row: int
    """The index of its prompt."""
    token: int
    logprob: float
    """The model's own, before temperature."""
    alternatives: list[tuple[int, float]]
    """The likeliest tokens at this place, with their log-probabilities."""


def answer(
    model: PreTrainedModel,
    chat: ChatFormat,
    prompts: Sequence[Prompt],
    sampling: Sampling,
    batch_size: int,
) -> list[Reply]:
    """Like prompts are batched together, and a greedy answer to a repeated one is made once."""
    encoded = {prompt: tuple(chat.encode_prompt(prompt)) for prompt in set(prompts)}
    asked = [(encoded[one], n if sampling.temperature else 0) for n, one in enumerate(prompts)]
    ordered, replies = sorted(set(asked)), {}
    if model.device.type == "cpu":  # There, running out of memory ends the process.
        longest = max(map(len, encoded.values()), default=1)
        batch_size = max(1, min(batch_size, _CPU_BATCH_TOKENS // longest))
    for start in range(0, len(ordered), batch_size):
        batch = ordered[start : start + batch_size]
        own = sampling if sampling.seed is None else replace(sampling, seed=sampling.seed + start)
        written: list[tuple[list[int], list[float]]] = [([], []) for _ in batch]
        for step in generate(model, [one[0] for one in batch], chat.eos_token_id, own):
            for row, token, logprob, _ in step:
                written[row][0].append(token)
                written[row][1].append(logprob)
        for one, own_reply in zip(batch, written, strict=True):
            replies[one] = replace(chat.read(*own_reply), prompt=one[0])
    return [replies[one] for one in asked]


def generate(
    model: PreTrainedModel,
    prompts: Sequence[Sequence[int]],
    closing: int,
    sampling: Sampling,
    top_logprobs: int = 0,
) -> Iterator[list[SampledToken]]:
    """Yield, step by step, the next token of each unfinished reply.

    A checkpoint's generation config plays no part.
    """
    device, live = model.device, list(range(len(prompts)))
    dice = torch.Generator(device)
    dice.seed() if sampling.seed is None else dice.manual_seed(sampling.seed % 2**63)
    length_B = torch.tensor([len(prompt) for prompt in prompts], device=device)
    width = max(map(len, prompts))
    mask_BT = torch.arange(width, device=device) >= width - length_B[:, None]
    logits_BV, cache = (_read_tree if can_pack(model.config) else _read)(model, prompts, mask_BT)
    for step in range(sampling.max_tokens):
        token_B = _choose(logits_BV := logits_BV.float(), sampling, dice)
        logprob_BV = logits_BV.log_softmax(-1)
        tokens = token_B.tolist()
        logprobs = logprob_BV.gather(1, token_B[:, None])[:, 0].tolist()
        likeliest = _likeliest(logprob_BV, top_logprobs)
        yield list(map(SampledToken, live, tokens, logprobs, likeliest))
        going = [row for row, token in enumerate(tokens) if token != closing]
        if not going or step + 1 == sampling.max_tokens:
            return
        if len(going) < len(live):
            cache.reorder_cache(going_B := torch.tensor(going, device=device))
            live = [live[row] for row in going]
            token_B = token_B[going_B]
            mask_BT = mask_BT[going_B]
        mask_BT = torch.nn.functional.pad(mask_BT, (0, 1), value=True)
        logits_BV, cache = _advance(model, token_B[:, None], mask_BT, cache)


@torch.no_grad()
def _read_tree(
    model: PreTrainedModel, prompts: Sequence[Sequence[int]], mask_BT: Tensor
) -> tuple[Tensor, Any]:
    tree = Tree()
    order = sorted(range(len(prompts)), key=lambda row: tuple(prompts[row]))
    paths = {row: tree.add(prompts[row]) for row in order}
    node_BT = _padded([paths[row] for row in range(len(prompts))], mask_BT)
    hidden_BH, states = decode(model, tree, node_BT[:, -1])
    cache = DynamicCache(config=model.config)
    for layer, (key, value) in enumerate(zip(states[::2], states[1::2], strict=True)):
        cache.update(key[node_BT].transpose(1, 2), value[node_BT].transpose(1, 2), layer)
    return model.get_output_embeddings()(hidden_BH), cache


def _read(
    model: PreTrainedModel, prompts: Sequence[Sequence[int]], mask_BT: Tensor
) -> tuple[Tensor, Any]:
    return _advance(model, _padded(prompts, mask_BT), mask_BT, None)


@torch.no_grad()
def _advance(
    model: PreTrainedModel, tokens_BN: Tensor, mask_BT: Tensor, cache: Any
) -> tuple[Tensor, Any]:
    output = model(
        input_ids=tokens_BN,
        attention_mask=mask_BT,
        position_ids=(mask_BT.cumsum(1) - 1).clamp(min=0)[:, -tokens_BN.shape[1] :],
        cache=cache,
        use_cache=True,
        logits_to_keep=1,
    )
    return output.logits[:, -1], output.cache


def _padded(rows: Sequence[Sequence[int]], mask_BT: Tensor) -> Tensor:
    width = mask_BT.shape[1]
    return torch.tensor([[0] * (width - len(row)) + list(row) for row in rows]).to(mask_BT.device)


def _likeliest(logprob_BV: Tensor, count: int) -> list[list[tuple[int, float]]]:
    if not count:
        return [[] for _ in range(len(logprob_BV))]
    logprob_BK, token_BK = logprob_BV.topk(count)
    rows = zip(token_BK.tolist(), logprob_BK.tolist(), strict=True)
    return [list(zip(tokens, logprobs, strict=True)) for tokens, logprobs in rows]


def _choose(logits_BV: Tensor, sampling: Sampling, dice: torch.Generator) -> Tensor:
    if sampling.temperature < 1e-5:
        return logits_BV.argmax(-1)
    chance_BV = (logits_BV / sampling.temperature).softmax(-1)
    if sampling.top_p < 1:
        sorted_BV, token_BV = chance_BV.sort(descending=True)
        beyond_BV = sorted_BV.cumsum(-1) - sorted_BV > sampling.top_p
        chance_BV.scatter_(1, token_BV, sorted_BV.masked_fill(beyond_BV, 0))
    return torch.multinomial(chance_BV, 1, generator=dice)[:, 0]
