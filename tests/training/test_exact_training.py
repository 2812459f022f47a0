import math

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from babylon_rl.errors import StoppedError
from babylon_rl.game.decision import BetResult
from babylon_rl.models.chat import ChatFormat, Sampling
from babylon_rl.models.local import LocalModel
from babylon_rl.settings import OnlineSettings, TrainingSettings
from babylon_rl.training import gradient as gradients
from babylon_rl.training.action_lists import ActionList, ListedAction
from babylon_rl.training.action_trees import encode_trees
from babylon_rl.training.early_stopping import HeldOut, Validator
from babylon_rl.training.packing import distinct_tokens, in_order
from babylon_rl.training.ranks import Ranks
from babylon_rl.training.samples import Sample, SampleEncoder
from babylon_rl.training.schedule import plan_exact_steps
from babylon_rl.training.trainer import fit
from babylon_rl.training.work import Work
from tests import lessons, tiny
from tests.lessons import DOWN, UP


def choices(prompt, buying):
    actions = [
        ListedAction("no", 0.6, 0.0, None, 1),
        ListedAction("go up.", 0.2, buying, "m", 1),
        ListedAction("go down.", 0.2, -buying, "m", 1),
    ]
    return ActionList(prompt, actions, prompt.user)


def as_bets(listed, market):
    """Make the two trades the sides of a prediction market at even odds."""
    waiting, *trades = listed.actions
    bets = [trade._replace(market=market, bet=BetResult(0.5, trade.reward > 0)) for trade in trades]
    return listed._replace(actions=[waiting, *bets])


TELLING = [choices(UP, 1.0), choices(DOWN, -1.0)]
TELLING_BETS = [as_bets(listed, f"m{number}") for number, listed in enumerate(TELLING * 80)]


@pytest.fixture(scope="module")
def tiny_model(tiny_model, tmp_path_factory):
    """A tiny model whose logits, like a real one's, can be large enough to be sure of a token."""
    folder = tmp_path_factory.mktemp("confident")
    model = AutoModelForCausalLM.from_pretrained(tiny_model)
    model.model.norm.weight.data *= 4
    model.save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    return str(folder)


@pytest.fixture
def train(tiny_model, tmp_path):
    def run(lists, name="a", changes=None, **work):
        settings = lessons.settings(tiny_model, {"training.prompts_per_step": 2} | (changes or {}))
        return fit(Work([], tmp_path / name, action_lists=lists, **work), settings)

    return run


def answers(tiny_model, folder):
    (model := LocalModel(tiny_model)).load("new", folder / "adapter")
    return [reply.text for reply in model.answer("new", [UP, DOWN], Sampling(12))]


def test_it_learns_the_format_and_the_best_action_with_no_logged_reply(train, tiny_model, tmp_path):
    train(TELLING * 120)
    assert answers(tiny_model, tmp_path / "a") == ["go up.", "go down."]


def test_only_a_model_that_lacks_the_format_takes_long_steps(train, tmp_path):
    def first_rate(**work):
        metrics = train(
            TELLING * 2, "b" * (1 + len(work)), {"training.learning_rate": 1e-4}, **work
        )
        return metrics["curve"][0]["learning_rate"]

    train(TELLING * 60)
    assert first_rate() > 1e-4 > first_rate(parent=tmp_path / "a/adapter")


def test_a_hybrid_run_can_share_prefixes_whatever_the_depth(train):
    def rollouts(*_):
        return [Sample((1,) * 40, (token,) * 8, (-1) ** token) for token in (7, 8)]

    hybrid = {"training.mode": "hybrid", "online.hybrid_ratio": 0.5, "training.row_tokens": 32}
    metrics = train(TELLING, changes=hybrid | {"training.exact_depth": 0.5}, rollouts=rollouts)
    assert metrics["curve"][1]["computed_tokens"] < 2 * 40


@pytest.mark.parametrize("checkpointing", [False, True])
def test_layers_below_the_depth_keep_the_parents_weights(train, tmp_path, checkpointing):
    train(TELLING * 3, "first")
    changes = {"training.exact_depth": 0.5, "hardware.gradient_checkpointing": checkpointing}
    train(TELLING * 3, changes=changes, parent=tmp_path / "first/adapter")
    was, now = (
        load_file(tmp_path / it / "adapter/adapter_model.safetensors") for it in ("first", "a")
    )
    kept = {name for name in was if torch.equal(was[name], now[name])}
    assert kept == {name for name in was if ".layers.0." in name}


@pytest.mark.parametrize(("budget", "uses"), [(0, [1, 1]), (0.5, [1, 2]), (9, [3, 3])])
def test_a_small_batch_is_repeated_as_far_as_the_budget_goes(budget, uses):
    trees = encode_trees(TELLING, SampleEncoder(ChatFormat(tiny.tokenizer()), 100))
    tokens = sum(distinct_tokens(in_order(tree.samples())) for tree in trees)
    settings = TrainingSettings(repeat_budget_tokens=math.ceil(budget * tokens))
    planned = [tree for step in plan_exact_steps(trees, settings) for tree in step.trees]
    assert sorted(map(planned.count, trees)) == uses


def test_where_results_are_luck_it_stays_out(train, tiny_model, tmp_path):
    train([choices(prompt, luck) for prompt in (UP, DOWN) for luck in (0.2, -0.2)] * 60)
    assert answers(tiny_model, tmp_path / "a") == ["no", "no"]


def test_it_stops_and_goes_back_when_held_out_markets_get_worse(train):
    contrary = [choices(UP, -1.0), choices(UP, -0.9), choices(DOWN, 1.0), choices(DOWN, 0.9)]
    slow = {"training.patience": 1, "training.learning_rate": 0.001}
    metrics = train(TELLING * 200, changes=slow, validation=contrary)
    assert metrics["validation"]["stopped_early"]
    assert metrics["validation"]["kept_step"] == metrics["steps"] - 50


@pytest.mark.parametrize(
    ("best", "is_promising", "last_step"),
    [(-0.01, True, 250), (-0.01, False, 150), (0.001, True, 250)],
)
def test_a_policy_that_may_be_finding_its_edge_has_twice_the_patience(
    best, is_promising, last_step
):
    rewards = iter([best] + [-0.02] * 9)
    validator = Validator(HeldOut(2, 2, lambda: [next(rewards)] * 2), [], patience=2)
    for step in range(500):
        if not validator.has_stalled:
            validator.measure_if_due(step, 500, is_promising=is_promising)
    assert validator.last_step == last_step


def test_a_short_run_ends_its_curve_with_the_held_out_reward(train):
    metrics = train(TELLING * 2, validation=TELLING)
    assert metrics["curve"][-1]["validation_reward"] == metrics["validation"]["reward"]


def test_a_stopped_run_keeps_its_trust_and_ends_on_the_same_weights(train, tmp_path):
    steps = []
    curve = train(TELLING_BETS, "whole", validation=TELLING)["curve"]
    assert (curve[0]["forecast_trust"], curve[54]["forecast_trust"]) == (0, 1)
    with pytest.raises(StoppedError):
        train(
            TELLING_BETS,
            validation=TELLING,
            on_step=steps.append,
            should_stop=lambda: len(steps) > 53,
        )
    train(TELLING_BETS, validation=TELLING)
    assert lessons.distance(tmp_path / "whole", tmp_path / "a") == 0


@pytest.mark.parametrize("way", ["small rows", "one sample at a time"])
def test_the_gradient_does_not_depend_on_how_it_is_computed(way, monkeypatch):
    trees = encode_trees(TELLING_BETS[:2], SampleEncoder(ChatFormat(tiny.tokenizer()), 100))

    def gradient(row_tokens):
        found = gradients.Gradient(tiny.adapted()[0], row_tokens, OnlineSettings(), Ranks())
        found.compute_exact(trees, 0.2, 0.1, trust=1)
        return torch.cat([weight.grad.flatten() for weight in found.weights])

    packed = gradient(1000)
    if way == "one sample at a time":
        monkeypatch.setattr("babylon_rl.models.prefix_tree.decoder._TREE_MODELS", set())
    torch.testing.assert_close(gradient(1), packed, atol=1e-4, rtol=1e-3)
