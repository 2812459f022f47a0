"""Models and adapters are loaded here, from safetensors only: a pickle can run code."""

from pathlib import Path

import torch
from peft import PeftModel
from safetensors import SafetensorError
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedModel

from babylon_rl.errors import ModelError
from babylon_rl.inference.chat import ChatFormat


def load_base(name: str) -> tuple[PreTrainedModel, ChatFormat]:
    """Load a model from the Hugging Face Hub or from a folder, onto the CPU."""
    try:
        tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        model = AutoModelForCausalLM.from_pretrained(
            name,
            dtype=torch.bfloat16 if torch.cuda.is_available() else torch.float32,
            attn_implementation="sdpa",
            use_safetensors=True,
            trust_remote_code=False,
        )
    except (OSError, ValueError, SafetensorError) as error:
        raise ModelError(
            f"Cannot load the model {name!r}: {_gist(error)}. "
            "Set training.base_model to a Hub name or a folder with safetensors weights, "
            "and check the connection to the Hub."
        ) from error
    return model, ChatFormat(tokenizer)


def load_adapter(model: PreTrainedModel, folder: Path, *, trainable: bool = False) -> PeftModel:
    remedy = "Restore the folder, or remove it and, if it is live, run `babylon-rl rollback`."
    for name in ("adapter_config.json", "adapter_model.safetensors"):
        if not (folder / name).is_file():
            raise ModelError(f"The adapter in {folder} has no {name}. {remedy}")
    try:
        return PeftModel.from_pretrained(model, folder, is_trainable=trainable)
    except (OSError, ValueError, RuntimeError, SafetensorError) as error:
        raise ModelError(
            f"Cannot load the adapter in {folder}: {_gist(error)}. {remedy}"
        ) from error


def _gist(error: Exception) -> str:
    return str(error).partition("\n")[0].rstrip(".: ")
