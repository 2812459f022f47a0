"""The log-probability of every reply token in a row: the fast path, and the plain one."""

import torch
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel

from babylon_rl.training.packing import Row

_TREE_MODELS = {"llama", "qwen2", "qwen3", "qwen3_moe"}
"""Architectures on which the tree is tested to be exact. Their head is one plain matrix."""
_HEAD_CHUNK = 256


def can_pack(config: PreTrainedConfig) -> bool:
    """A tree's mask would override a sliding window, and means nothing to a recurrent layer."""
    return config.model_type in _TREE_MODELS and getattr(config, "sliding_window", None) is None


def packed_logprobs(model: PreTrainedModel, row: Row) -> list[Tensor]:
    """One tensor for each of the row's samples, from one pass over the tree."""
    device = model.device
    hidden_TH = model.get_decoder()(
        input_ids=torch.tensor([row.tokens], device=device),
        position_ids=torch.tensor([row.positions], device=device),
        attention_mask=_additive(row.visibility(device), model.dtype)[None, None],
        use_cache=False,
    ).last_hidden_state[0]
    head_VH = model.get_output_embeddings().weight
    predictor_N = torch.tensor(row.predictors, device=device)
    target_N = torch.tensor([token for one in row.samples for token in one.reply], device=device)
    node_U, which_N = predictor_N.unique(return_inverse=True)
    logit_N = (hidden_TH[predictor_N].float() * head_VH[target_N].float()).sum(-1)
    logprob_N = logit_N - _log_normaliser(hidden_TH[node_U], head_VH)[which_N]
    return list(logprob_N.split([len(sample.reply) for sample in row.samples]))


def unpacked_logprobs(model: PreTrainedModel, row: Row) -> list[Tensor]:
    """The same, through the model's own forward pass on each sample. Right for any model."""
    logprobs = []
    for sample in row.samples:
        inputs_BT = torch.tensor([sample.inputs], device=model.device)
        target_N = torch.tensor(sample.reply, device=model.device)
        output = model(input_ids=inputs_BT, use_cache=False, logits_to_keep=len(target_N))
        logits_NV = output.logits[0, -len(target_N) :].float()
        logprobs.append(-torch.nn.functional.cross_entropy(logits_NV, target_N, reduction="none"))
    return logprobs


def _additive(visible_TT: Tensor, dtype: torch.dtype) -> Tensor:
    """Attention would convert a boolean mask in every layer, and keep each copy for backward."""
    return torch.zeros_like(visible_TT, dtype=dtype).masked_fill_(~visible_TT, -torch.inf)


def _log_normaliser(hidden_UH: Tensor, head_VH: Tensor) -> Tensor:
    """Log-sum-exp of the logits, for a frozen head, with no logits kept and none computed twice.

    Its gradient is the mean of the head's rows under the softmax. That is worked out while each
    chunk's logits are at hand, and attached through a term whose value is zero.
    """
    values, slopes = [], []
    with torch.no_grad():
        for chunk_CH in hidden_UH.split(_HEAD_CHUNK):
            logits_CV = (chunk_CH @ head_VH.T).float()
            top_C1 = logits_CV.amax(-1, keepdim=True)
            # The floor keeps denormal numbers, which are very slow on a CPU, out of the product.
            odds_CV = logits_CV.sub_(top_C1).clamp_(min=-50).exp_()
            total_C1 = odds_CV.sum(-1, keepdim=True)
            values.append((top_C1 + total_C1.log())[:, 0])
            slopes.append((odds_CV.to(head_VH.dtype) @ head_VH) / total_C1)
    return torch.cat(values) + ((hidden_UH - hidden_UH.detach()) * torch.cat(slopes)).sum(-1)
