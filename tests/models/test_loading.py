import pytest
import torch
from transformers import AutoConfig

from babylon_rl.errors import ModelError
from babylon_rl.models import loading, local
from babylon_rl.models.loading import load_base
from babylon_rl.settings import HardwareSettings, TrainingSettings
from babylon_rl.training.learner import add_lora
from tests import tiny


@pytest.mark.parametrize(
    ("architecture", "saved", "chosen"),
    [
        ("llama", torch.bfloat16, torch.bfloat16),
        ("llama", torch.float32, torch.float32),
        ("qwen2", torch.bfloat16, torch.float32),
    ],
)
def test_auto_takes_bfloat16_only_where_it_is_safe(
    architecture, saved, chosen, tmp_path, monkeypatch
):
    monkeypatch.setattr(loading, "cpu_has_bfloat16", lambda: True)
    tiny.model(architecture).to(saved).save_pretrained(tmp_path)
    tiny.tokenizer().save_pretrained(tmp_path)
    assert load_base(str(tmp_path), HardwareSettings(dtype="auto"))[0].dtype == chosen


def test_a_4bit_base_passes_the_same_gradient_back_on_every_cpu(tmp_path, monkeypatch):
    # Wide enough for bitsandbytes to repack it without complaint.
    folder = tiny.save(tmp_path, hidden_size=128, intermediate_size=128, head_dim=32)

    def gradient(avx512_bf16):
        monkeypatch.setattr("bitsandbytes.nn.modules.has_avx512bf16", lambda: avx512_bf16)
        model, _ = load_base(folder, HardwareSettings(quantisation="4bit"), torch.device("cpu"))
        tokens = torch.arange(8)[None]
        with torch.no_grad():
            model(tokens)
        model(tokens, labels=tokens).loss.backward()
        return model.model.layers[0].input_layernorm.weight.grad

    assert gradient(False).any()
    assert torch.equal(gradient(True), gradient(False))


def test_a_model_on_the_slow_path_says_why(tmp_path, caplog):
    load_base(tiny.save(tmp_path, architecture="mistral", sliding_window=4))
    assert "takes the slow path, since its attention has a sliding window" in caplog.text


def test_an_architecture_that_is_no_causal_language_model_is_named(tmp_path):
    AutoConfig.for_model("mistral3").save_pretrained(tmp_path)
    with pytest.raises(ModelError, match="mistral3, as a causal language model"):
        load_base(str(tmp_path))


def test_a_profile_without_gpus_leaves_them_alone(tiny_model, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(local, "load_base", lambda *_: (tiny.model(), None))
    assert local.LocalModel(tiny_model, HardwareSettings(gpus=0)).model.device.type == "cpu"


def test_a_vision_tower_is_left_unadapted():
    model = tiny.model()
    model.vision_tower = torch.nn.Sequential(torch.nn.Linear(4, 4))
    add_lora(model, TrainingSettings())
    assert not any(weight.requires_grad for weight in model.vision_tower.parameters())
