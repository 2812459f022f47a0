"""Models and adapters are loaded here, from safetensors only: a pickle can run code."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from peft import PeftModel
from safetensors import SafetensorError
from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig, PreTrainedModel

from babylon_rl.errors import ModelError
from babylon_rl.models.chat import ChatFormat
from babylon_rl.settings import HardwareSettings

# On import it asks for trust_remote_code, to fetch a kernel that `_forbid_repacking` rules out.
logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)


def load_base(
    name: str, hardware: HardwareSettings | None = None, device: torch.device | None = None
) -> tuple[PreTrainedModel, ChatFormat]:
    """Load a model from the Hugging Face Hub or from a folder.

    It is left on the CPU, unless it is quantised: that happens on the way to `device`.
    """
    hardware = hardware or HardwareSettings()
    quantised: dict[str, Any] = {}
    if hardware.quantisation != "none":
        quantised = {"quantization_config": _quantisation(hardware), "device_map": {"": device}}
    chat = load_chat_format(name)
    with _loading(name):
        model = AutoModelForCausalLM.from_pretrained(
            name,
            dtype=hardware.dtype,
            use_safetensors=True,
            trust_remote_code=False,
            **quantised,
        )
    _forbid_repacking(model)
    return model, chat


def load_chat_format(name: str) -> ChatFormat:
    """Load a model's tokenizer and chat template, without its weights."""
    with _loading(name):
        return ChatFormat(AutoTokenizer.from_pretrained(name, trust_remote_code=False))


@contextmanager
def _loading(name: str) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, SafetensorError) as error:
        raise ModelError(
            f"Cannot load the model {name!r}: {_gist(error)}. "
            "Set training.base_model to a Hub name or a folder with safetensors weights, "
            "and check the connection to the Hub."
        ) from error


def load_adapter(
    model: PreTrainedModel | PeftModel, folder: Path, name: str = "default", trainable: bool = False
) -> PeftModel:
    remedy = "Restore the folder, or remove it and, if it is live, run `babylon-rl rollback`."
    for file in ("adapter_config.json", "adapter_model.safetensors"):
        if not (folder / file).is_file():
            raise ModelError(f"The adapter in {folder} has no {file}. {remedy}")
    try:
        if not isinstance(model, PeftModel):
            return PeftModel.from_pretrained(model, folder, name, is_trainable=trainable)
        model.load_adapter(folder, name)
        return model
    except (OSError, ValueError, RuntimeError, SafetensorError) as error:
        raise ModelError(
            f"Cannot load the adapter in {folder}: {_gist(error)}. {remedy}"
        ) from error


def _quantisation(hardware: HardwareSettings) -> BitsAndBytesConfig:
    if not find_spec("bitsandbytes"):
        raise ModelError("hardware.quantisation needs bitsandbytes. Install the `gpu` extra.")
    if hardware.quantisation == "8bit":
        return BitsAndBytesConfig(load_in_8bit=True)
    return BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        bnb_4bit_compute_dtype=hardware.dtype,
    )


def _forbid_repacking(model: torch.nn.Module) -> None:
    """Keep 4-bit weights in their usual layout.

    On a CPU with AVX512-BF16, bitsandbytes repacks a layer at its first input that needs no
    gradient. That fails for some widths, and otherwise leaves the layer with no backward pass.
    """
    layer: Any
    for layer in model.modules():
        if hasattr(layer, "support_avx512bf16_for_cpu"):
            layer.support_avx512bf16_for_cpu = False


def _gist(error: Exception) -> str:
    return str(error).partition("\n")[0].rstrip(".: ")
