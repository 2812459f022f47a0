from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM

from babylon_rl.errors import SettingsError
from babylon_rl.settings import TrainingSettings, load_settings
from babylon_rl.training.learner import add_lora
from babylon_rl.training.memory import check_hardware
from babylon_rl.training.shapes import SHAPES, shape_of


def test_each_profile_fits_its_cards_beside_vllm(cli):
    listed = cli("profiles")
    assert len(listed) == 8
    assert all(one["fits"] and 0 < one["vllm"] < one["total"] <= one["card"] for one in listed[1:])
    assert cli("run", "--list-profiles") == listed


@pytest.mark.parametrize("profile", ["12gb", "16gb", "24gb", "48gb", "l40", "l40-2gpu", "l40-4gpu"])
def test_a_gpu_profile_holds_a_live_prompt_and_its_reply(profile):
    prompt, rules, reply = 8500, 3300, 1000
    settings = load_settings({"profile": profile})
    left_out = rules if profile == "l40-2gpu" else 0
    assert settings.training.max_sample_tokens >= prompt - left_out + reply
    assert settings.vllm.context_tokens >= prompt + reply
    assert settings.benchmark.max_reply_tokens >= reply


@pytest.mark.parametrize("name", ["Qwen/Qwen2.5-0.5B-Instruct", "Qwen/Qwen3-30B-A3B"])
def test_a_shape_counts_what_the_model_and_its_adapter_hold(name, tmp_path):
    (shape := SHAPES[name]).config().save_pretrained(tmp_path)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(shape.config())
        counted = shape.layer_parameters * shape.num_hidden_layers + shape.embedding_parameters
        assert counted == pytest.approx(model.num_parameters(), rel=0.002)
        add_lora(model, TrainingSettings())
    assert shape.adapter_parameters(16) == model.num_parameters(only_trainable=True)
    assert shape_of(str(tmp_path)) == shape


@pytest.mark.parametrize(
    ("changes", "cards", "cause"),
    [
        ({"profile": "l40-4gpu"}, [44, 44], "needs 4 GPUs, and this machine has 2"),
        ({"profile": "48gb"}, [22], "does not fit"),
        (
            {"profile": "l40", "training.mode": "online", "vllm.command": "vllm"},
            [30],
            "beside vLLM",
        ),
        ({"profile": "l40-4gpu", "training.mode": "hybrid"}, [44] * 4, "cannot roll out"),
        ({"training.lora_rank": 32, "vllm.url": "http://127.0.0.1:1"}, [], "vLLM's limit"),
    ],
)
def test_what_cannot_run_is_refused(changes, cards, cause):
    with pytest.raises(SettingsError, match=cause):
        check_hardware(load_settings(changes).for_job(), cards)


@pytest.mark.skipif(torch.cuda.device_count() > 3, reason="this machine has the GPUs")
def test_a_run_without_its_gpus_ends_before_anything_is_made(cli):
    assert "needs 4 GPUs" in cli("run", "--profile", "l40-4gpu", code=2)["error"]
    assert not list(Path().iterdir())


def test_a_profile_of_ones_own(cli):
    Path("mine.toml").write_text('extends = "24gb"\nhardware.gpu_memory_gb = 10')
    mine = cli("profiles", "--profile", "mine.toml")[-1]
    assert (mine["model"], mine["card"], mine["fits"]) == ("Qwen/Qwen2.5-3B-Instruct", 10, False)
