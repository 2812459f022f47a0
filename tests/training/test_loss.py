import pytest
import torch

from babylon_rl.settings import TrainingSettings
from babylon_rl.training.loss import REPLY_TOKENS, tapered_loss
from babylon_rl.training.optimiser import Optimiser


def pull(logprobs, advantages):
    logprob = torch.tensor(logprobs, requires_grad=True)
    tapered_loss(logprob, torch.tensor(advantages), torch.tensor(1.0)).backward()
    return (-logprob.grad * REPLY_TOKENS).tolist()


def test_a_good_reply_is_pulled_up_however_unlikely():
    assert pull([-0.1, -1e4], [2.0, 2.0]) == [2, 2]


def test_a_bad_reply_is_pushed_down_as_far_as_it_is_likely():
    quarter = torch.tensor(0.25).log().item()
    assert pull([0.0, quarter, -1e4, 1e3], [-2.0] * 4) == pytest.approx([-2, -0.5, 0, -2])


@pytest.mark.parametrize(("history", "low", "high"), [(0, 0, 0.1), (12, 0.3, 10)])
def test_whitening_finds_a_faint_direction_under_a_swinging_one(history, low, high):
    swing, faint = torch.tensor([1.0, 1.0]), torch.tensor([1.0, -1.0])
    weight = torch.zeros(2, requires_grad=True)
    optimiser = Optimiser(
        [weight], 40, TrainingSettings(learning_rate=0.05, gradient_history=history)
    )
    for step in range(40):
        weight.grad = (-1) ** step * swing - 0.02 * faint
        optimiser.step()
    assert low < weight.detach() @ faint < high
