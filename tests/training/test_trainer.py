import shutil

import pytest
import torch
from peft import AutoPeftModelForCausalLM
from safetensors.torch import load_file

from babylon_rl.errors import ModelError, TrainingError
from babylon_rl.inference.chat import Prompt, Reply
from babylon_rl.inference.local import LocalModel
from babylon_rl.settings import TrainingSettings
from babylon_rl.training.samples import Exchange
from babylon_rl.training.trainer import fit
from tests import tiny

UP, DOWN = Prompt("s", "up"), Prompt("s", "it fell")


def groups(count, advantage=1.0):
    right, wrong = [(UP, "buy"), (DOWN, "sell")], [(UP, "sell"), (DOWN, "buy")]
    return [
        [
            [Exchange(*one, advantage) for one in right],
            [Exchange(*one, -advantage) for one in wrong],
        ]
    ] * count


@pytest.fixture
def train(tiny_model, tmp_path):
    def run(data, name="adapter", parent=None, **changes):
        chosen = {
            "base_model": tiny_model,
            "learning_rate": 0.01,
            "trajectories_per_step": 2,
            "max_passes": 1,
        }
        return fit(data, TrainingSettings(**chosen | changes), tmp_path / name, parent)

    return run


@pytest.mark.parametrize(("advantage", "replies"), [(1, ["buy", "sell"]), (-1, ["sell", "buy"])])
def test_the_advantages_decide_what_is_learnt(train, tiny_model, tmp_path, advantage, replies):
    assert train(groups(60, advantage))["steps"] == 60
    model = LocalModel(tiny_model, tmp_path / "adapter")
    assert model.answer([UP, DOWN], 8, batch_size=2) == [Reply(text) for text in replies]
    assert model.answer([UP], 2, batch_size=1) == [Reply(replies[0][:2], cut_off=True)]


def test_the_adapter_loads_in_plain_peft(train, tmp_path):
    train(groups(2))
    loaded = AutoPeftModelForCausalLM.from_pretrained(tmp_path / "adapter")
    tokens = torch.tensor([[1, 2, 3]])
    assert not torch.allclose(loaded(tokens).logits, tiny.model()(tokens).logits)
    assert not list((tmp_path / "adapter").glob("*.bin"))


def test_a_continued_adapter_starts_from_its_parent_and_moves(train, tmp_path):
    first = train(groups(30), "parent")
    second = train(groups(2), "child", tmp_path / "parent", learning_rate=1e-4)
    parent, child = (
        load_file(tmp_path / name / "adapter_model.safetensors") for name in ("parent", "child")
    )
    assert second["losses"][0] < first["losses"][0] / 2
    assert all(0 < (child[name] - parent[name]).abs().max() < 1e-3 for name in parent)


def test_dropout_plays_no_part(train, tmp_path):
    noisy = tiny.save(tmp_path / "noisy", attention_dropout=0.5)
    assert train(groups(2), "a", base_model=noisy)["losses"] == train(groups(2), "b")["losses"]


@pytest.mark.parametrize(
    ("data", "changes", "cause"),
    [
        (groups(2), {"max_sample_tokens": 16}, "no step"),
        (groups(2, advantage=0.0), {}, "unchanged"),
        (groups(2, advantage=float("nan")), {}, "not finite"),
        (groups(4), {"learning_rate": 1e30}, "not finite"),
    ],
)
def test_a_run_that_learnt_nothing_sound_saves_nothing(train, tmp_path, data, changes, cause):
    with pytest.raises(TrainingError, match=cause):
        train(data, **changes)
    assert not (tmp_path / "adapter").exists()


def test_pickled_weights_are_never_loaded(tiny_model, tmp_path):
    folder = shutil.copytree(
        tiny_model, tmp_path / "pickled", ignore=shutil.ignore_patterns("*.safetensors")
    )
    torch.save(tiny.model().state_dict(), folder / "pytorch_model.bin")
    with pytest.raises(ModelError, match="safetensors"):
        LocalModel(str(folder))


def test_a_missing_adapter_never_falls_back_to_the_base_model(tiny_model, tmp_path):
    with pytest.raises(ModelError, match="has no adapter_config"):
        LocalModel(tiny_model, tmp_path / "gone")


def test_a_truncated_adapter_is_explained(train, tiny_model, tmp_path):
    train(groups(2))
    (tmp_path / "adapter/adapter_model.safetensors").write_bytes(b"cut")
    with pytest.raises(ModelError, match="Restore the folder"):
        LocalModel(tiny_model, tmp_path / "adapter")
