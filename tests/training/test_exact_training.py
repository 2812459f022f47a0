import math
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from babylon_rl.errors import StoppedError
from babylon_rl.models.chat import Sampling
from babylon_rl.models.local import LocalModel
from babylon_rl.rewards.forecasts import load_forecaster
from babylon_rl.settings import GameRules, TrainingSettings
from babylon_rl.training.action_lists import ListedAction, with_new_results
from babylon_rl.training.launch.candidate import forecast_notice
from babylon_rl.training.objectives.exact import Exact
from babylon_rl.training.samples import Sample
from tests import lessons, tiny
from tests.lessons import DOWN, UP, choices, telling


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
    def run(lists, name="a", changes=None, parent=None, stop_after=None, rollouts=None, **data):
        settings = lessons.settings(tiny_model, {"training.prompts_per_step": 2} | (changes or {}))
        objective = Exact(action_lists=lists, **data)
        trainer = lessons.trainer(objective, settings, tmp_path / name, parent, stop_after)
        trainer.rollouts = rollouts
        return trainer.fit()

    return run


def asked(tiny_model, folder):
    """Return the version's replies to the two prompts, and its forecasts at them."""
    (model := LocalModel(tiny_model)).load("new", folder / "adapter")
    forecaster, board = load_forecaster(folder / "adapter"), telling(1)[0].board
    questions = forecaster.questions_about(board.quotes, UP)
    logits = [model.logits("new", prompt, questions, forecaster.answers) for prompt in (UP, DOWN)]
    replies = [reply.text for reply in model.answer("new", [UP, DOWN], Sampling(12))]
    return replies, [forecaster.chance(board.quotes[0], found) for found in logits]


def test_it_learns_to_forecast_and_to_write_the_best_action(train, tiny_model, tmp_path):
    metrics = train(telling(200), validation=telling(8, "new"))
    replies, (rises, falls) = asked(tiny_model, tmp_path / "a")
    assert replies == ["go up.", "go down."]
    assert falls < 0.1 < 0.9 < rises
    held_out = metrics["held_out_forecasts"]
    assert held_out["log_loss"] < 0.1
    assert (held_out["markets"], held_out["quote_log_loss"]) == (8, pytest.approx(math.log(2)))
    assert "On 8 held-out markets" in forecast_notice(metrics)
    assert [it["came_true"] for it in held_out["calibration"]] == [0, 1]


def test_a_run_that_is_cut_short_reads_as_small_a_share_of_the_held_out_prompts(train):
    out_of_time = {"training.minutes": 1e-9, "training.max_passes": 1}
    metrics = train(telling(8), changes=out_of_time, validation=telling(8, "new"))
    assert (metrics["steps"], metrics["planned_steps"]) == (1, 4)
    assert metrics["held_out_forecasts"]["markets"] == 2


def test_results_that_were_learnt_by_heart_are_no_edge(train, tiny_model, tmp_path):
    metrics = train([choices(UP, "a", True), choices(DOWN, "b", False)] * 50)
    assert metrics["curve"][-1]["critic_loss"] < 0.1
    assert "added nothing" in forecast_notice(metrics)
    assert asked(tiny_model, tmp_path / "a") == (["no", "no"], [0.5, 0.5])


@pytest.mark.parametrize(("scope", "trained"), [("trades", 8 + 1), ("decisions", 41)])
def test_a_version_of_trades_skips_prompts_whose_results_are_old_news(train, scope, trained):
    lists = [*[choices(UP, "busy", True)] * 40, choices(DOWN, "rare", False)]
    metrics = train(lists, changes={"serve.scope": scope})
    assert metrics["trained"] == {"samples": trained, "trajectories": 2}
    assert metrics["prompts_with_no_new_result"] == len(lists) - trained


def test_each_market_of_one_event_is_a_new_result():
    lists = [choices(UP, "event", True) for _ in range(20)]
    for number, listed in enumerate(lists):
        (result,) = listed.results
        listed.results[0] = result._replace(quote=replace(result.quote, market=f"m{number}"))
    assert with_new_results(lists, seed=0) == lists


def test_the_critic_outweighs_the_policy(train):
    (usual,), (even,) = (
        train(telling(2), name, changes)["curve"]
        for name, changes in (("a", {}), ("b", {"training.critic_weight": 1}))
    )
    assert usual["loss"] - even["loss"] > 9 * usual["critic_loss"]


def test_the_model_has_only_to_correct_what_the_prices_say(train):
    lists = [choices(UP, f"m{number}", number % 10 > 0) for number in range(60)]
    quick = {"training.max_steps": 1, "training.prompts_per_step": 60}
    fair = [listed._replace(results=[lessons.result(listed.origin, True)]) for listed in lists[:1]]
    (alone,), (biased,) = (
        train(it, name, quick)["curve"] for it, name in ((fair, "a"), (lists, "b"))
    )
    logit = -math.log(math.expm1(alone["critic_loss"])) + math.log(9)
    expected = math.log1p(math.exp(-logit)) + 0.1 * logit
    assert biased["critic_loss"] == pytest.approx(expected, abs=1e-3)


def test_a_child_adds_only_new_markets_to_its_parents_evidence(train, tmp_path):
    train(telling(4), "first", validation=telling(2, "held"))
    known = {"parent": tmp_path / "first/adapter", "known_markets": ["m0", "m1", "m2", "m3"]}
    train(telling(6), **known)
    evidence = load_forecaster(tmp_path / "a/adapter").evidence
    assert sorted(row.cluster for row in evidence) == [
        "held0",
        "held1",
        *map("m{}".format, range(6)),
    ]


@pytest.mark.parametrize(("bonus", "reply"), [(0, "no"), (0.2, "post")])
def test_a_bonus_moves_the_policy_from_the_prior(train, tiny_model, tmp_path, bonus, reply):
    actions = [ListedAction("no", 0.8, None, 0, 1), ListedAction("post", 0.2, None, 2 * bonus, 1)]
    train([listed._replace(actions=actions) for listed in telling(60)])
    assert asked(tiny_model, tmp_path / "a")[0] == [reply, reply]


def test_a_step_gives_each_direction_of_a_matrix_about_the_same_move(train, tmp_path):
    """That is Muon's step. Adam's first would move every weight alike."""
    train(telling(2), changes={"training.lora_rank": 4})
    weights = load_file(tmp_path / "a/adapter/adapter_model.safetensors")
    for moved in (weight for name, weight in weights.items() if "0.mlp.up_proj.lora_B" in name):
        largest, *_, least = torch.linalg.svdvals(moved)
        assert least > 0.55 * largest
        assert moved.abs().std() > 0.3 * moved.abs().mean()


def test_what_moves_every_answer_alike_moves_no_forecast(train, tmp_path):
    """Here the market's question is the baseline's own, so nothing is left of its logit."""
    (listed,) = telling(1)
    (result,) = listed.results
    quote = replace(result.quote, title="")
    board, results = replace(listed.board, quotes=(quote,)), [result._replace(quote=quote)]
    (step,) = train([listed._replace(board=board, results=results)])["curve"]
    assert step["critic_loss"] == pytest.approx(math.log(2))


def test_a_long_ending_weighs_as_only_a_few_tokens(train):
    def imitation(ending_tokens):
        actions = [ListedAction("no", 0.5), ListedAction("p" * 41, 0.5, imitation=1)]
        lists = [telling(1)[0]._replace(actions=actions)]
        (step,) = train(lists, changes={"training.ending_tokens": ending_tokens})["curve"]
        return step["loss"]

    none, usual, whole = map(imitation, (0, TrainingSettings().ending_tokens, 1000))
    assert 0 < usual - none < 0.2 * (whole - none)


def test_the_saved_adapter_is_the_mean_of_the_last_steps(train, tmp_path):
    train(telling(20), "last", {"training.averaged_share": 0})
    train(telling(20))
    assert lessons.distance(tmp_path / "last", tmp_path / "a") > 0


def test_a_version_asks_a_bet_for_a_least_edge(train, tmp_path):
    train(telling(1))
    (listed,), rules = telling(1), GameRules()
    usual = load_forecaster(tmp_path / "a/adapter")
    worth, without = (
        it.worth(listed.actions[1].trade, listed.board, {}, rules, 1000)
        for it in (usual, usual.model_copy(update={"min_edge": 0}))
    )
    assert worth < without


def test_online_training_leaves_no_forecaster(train, tmp_path):
    def rollouts(*_):
        return [Sample((1,) * 4, (token,), (-1) ** token, 1, (-5.0,)) for token in (7, 8)]

    train([], changes={"training.mode": "online", "training.max_steps": 1}, rollouts=rollouts)
    assert load_forecaster(tmp_path / "a/adapter") is None


def test_a_hybrid_run_can_share_prefixes_whatever_the_depth(train):
    def rollouts(*_):
        return [Sample((1,) * 40, (token,) * 8, (-1) ** token, 1, (-5.0,) * 8) for token in (7, 8)]

    hybrid = {"training.mode": "hybrid", "online.hybrid_ratio": 0.5, "training.row_tokens": 32}
    metrics = train(telling(2), changes=hybrid | {"training.exact_depth": 0.5}, rollouts=rollouts)
    assert metrics["curve"][1]["computed_tokens"] < 2 * 40


@pytest.mark.parametrize("checkpointing", [False, True])
def test_layers_below_the_depth_keep_the_parents_weights(train, tmp_path, checkpointing):
    train(telling(6), "first")
    changes = {"training.exact_depth": 0.5, "hardware.gradient_checkpointing": checkpointing}
    train(telling(6), changes=changes, parent=tmp_path / "first/adapter")
    was, now = (
        load_file(tmp_path / it / "adapter/adapter_model.safetensors") for it in ("first", "a")
    )
    kept = {name for name in was if torch.equal(was[name], now[name])}
    assert kept == {name for name in was if ".layers.0." in name}


@pytest.mark.parametrize(("budget", "steps"), [(0, 2), (10**6, 6)])
def test_a_small_batch_is_repeated_as_far_as_the_budget_goes(train, budget, steps):
    changes = {"training.repeat_budget_tokens": budget, "training.max_passes": 3}
    assert train(telling(4), changes=changes)["steps"] == steps


def test_a_stopped_run_ends_on_the_same_weights_and_calibration(train, tmp_path):
    lists = telling(80)
    assert train(lists, "whole")["curve"][33]["logit_weight"] > 0
    with pytest.raises(StoppedError):
        train(lists, stop_after=35)
    train(lists)
    assert lessons.distance(tmp_path / "whole", tmp_path / "a") == 0
    assert load_forecaster(tmp_path / "whole/adapter") == load_forecaster(tmp_path / "a/adapter")


@pytest.mark.parametrize("way", ["small rows", "one sample at a time"])
def test_a_step_does_not_depend_on_how_it_is_computed(way, train, tmp_path, monkeypatch):
    def first_step(name, row_tokens):
        changes = {"training.row_tokens": row_tokens}
        (step,) = train(telling(2), name, changes, parent=parent)["curve"]
        return step["loss"], step["grad_norm"]

    parent = tiny.save_adapter(tmp_path / "parent")
    packed = first_step("a", 1000)
    if way == "one sample at a time":
        monkeypatch.setattr("babylon_rl.models.prefix_tree.decoder._TREE_MODELS", set())
    assert first_step("b", 1) == pytest.approx(packed, rel=1e-4)
