import torch

from babylon_rl.models.loading import load_base
from babylon_rl.settings import HardwareSettings
from tests import tiny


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
