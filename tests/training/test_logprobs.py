import random

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from babylon_rl.settings import TrainingSettings
from babylon_rl.training.logprobs import can_pack, packed_logprobs, unpacked_logprobs
from babylon_rl.training.loss import tapered_loss
from babylon_rl.training.packing import pack
from babylon_rl.training.samples import Sample
from babylon_rl.training.trainer import accumulate_gradient, add_lora
from tests import tiny


def adapted(architecture="llama", **changes):
    model = tiny.model(architecture, **changes)
    add_lora(model, TrainingSettings(lora_rank=4)).eval()
    for name, weight in model.named_parameters():
        if "lora_B" in name:  # At zero, half of the gradients would agree trivially.
            torch.nn.init.normal_(weight, std=0.05)
    return model


def samples():
    """With shared beginnings, a repeat, and a prompt that runs on into another's reply."""
    rng = random.Random(0)

    def tokens(count):
        return tuple(rng.randrange(256) for _ in range(count))

    stem, reply = tokens(9), tokens(6)
    pairs = [
        (stem, reply),
        (stem, reply),
        (stem, reply[:3] + tokens(2)),
        (stem + reply[:2], tokens(4)),
    ]
    pairs += [
        (stem[:4] + tokens(7), tokens(1)),
        (tokens(5), tokens(8)),
        (stem, reply[:2]),
        (tokens(1), tokens(3)),
    ]
    return [Sample(*pair, advantage=rng.gauss(0.3, 1)) for pair in pairs]


def take_gradient(model):
    gradient = torch.cat([w.grad.flatten() for w in model.parameters() if w.requires_grad])
    model.zero_grad()
    assert gradient.abs().max() > 1e-4
    return gradient


def plain_logprobs(model, sample):
    logits = model(torch.tensor([sample.prompt + sample.reply])).logits[0].log_softmax(-1)
    return torch.stack([logits[len(sample.prompt) - 1 + n, t] for n, t in enumerate(sample.reply)])


@pytest.mark.parametrize("architecture", ["llama", "qwen2", "qwen3", "qwen3_moe"])
@pytest.mark.parametrize("logprobs", [packed_logprobs, unpacked_logprobs])
def test_log_probabilities_and_gradients_equal_the_models_own(architecture, logprobs):
    model = adapted(architecture)
    (row,) = pack(samples(), 1000)
    assert can_pack(model.config)
    assert len(row.tokens) < sum(len(sample.inputs) for sample in row.samples)
    results = []
    for values in (logprobs(model, row), [plain_logprobs(model, one) for one in row.samples]):
        sum(
            one.advantage * value.sum() for one, value in zip(row.samples, values, strict=True)
        ).backward()
        results.append((torch.cat(values), take_gradient(model)))
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("architecture", "changes"),
    [
        ("qwen2", {"use_sliding_window": True, "sliding_window": 4, "max_window_layers": 0}),
        ("gemma2", {"sliding_window": 4}),
    ],
)
def test_a_sliding_window_takes_the_unpacked_path(architecture, changes):
    model, batch = adapted(architecture, **changes), samples()
    work = accumulate_gradient(model, batch, 1000)
    ours = take_gradient(model)
    logprob = torch.stack([plain_logprobs(model, sample).sum() for sample in batch])
    advantage = torch.tensor([sample.advantage for sample in batch])
    tapered_loss(logprob, advantage, torch.tensor(1 / len(batch))).backward()
    assert work.computed_tokens == work.tokens
    torch.testing.assert_close(ours, take_gradient(model), rtol=1e-4, atol=1e-5)


def test_the_gradient_does_not_depend_on_how_a_step_is_divided():
    model, gradients, divisions = adapted(), [], set()
    for row_tokens in (1000, 30, 18, 1):
        accumulate_gradient(model, samples(), row_tokens)
        gradients.append(take_gradient(model))
        divisions.add(tuple(len(row.samples) for row in pack(samples(), row_tokens)))
    assert len(divisions) == 4
    assert {(8,), (1,) * 8} < divisions
    for gradient in gradients[1:]:
        torch.testing.assert_close(gradient, gradients[0], rtol=1e-4, atol=1e-6)


def test_a_short_last_step_is_averaged_over_its_own_size():
    model = adapted()
    accumulate_gradient(model, samples()[:3], 1000)
    short = take_gradient(model)
    accumulate_gradient(model, samples()[:3] * 4, 1000)
    torch.testing.assert_close(take_gradient(model), short, rtol=1e-4, atol=1e-6)


def test_experts_are_left_unadapted():
    trained = [name for name, w in adapted("qwen3_moe").named_parameters() if w.requires_grad]
    assert trained
    assert all("self_attn" in name for name in trained)


_TOKENS = st.lists(st.integers(0, 2), min_size=1, max_size=5).map(tuple)


@given(st.lists(st.builds(Sample, _TOKENS, _TOKENS, st.just(1.0)), min_size=1, max_size=8))
def test_each_prefix_is_one_node_that_sees_exactly_its_own_past(batch):
    (row,) = pack(batch, 1000)
    visible = row.visibility(torch.device("cpu"))
    seen = [tuple(torch.tensor(row.tokens)[mask].tolist()) for mask in visible]
    prefixes = {one.inputs[: n + 1] for one in batch for n in range(len(one.inputs))}
    assert sorted(seen) == sorted(prefixes)
    assert row.positions == [len(prefix) - 1 for prefix in seen]
    pasts = [one.prompt + one.reply[:n] for one in row.samples for n in range(len(one.reply))]
    assert [seen[node] for node in row.predictors] == pasts
