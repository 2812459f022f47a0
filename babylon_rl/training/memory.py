"""Whether a profile fits its cards, worked out from the model's shape. Sizes are in GiB a card."""

from dataclasses import dataclass

from babylon_rl.errors import SettingsError
from babylon_rl.settings import HardwareSettings, JobSettings
from babylon_rl.training.shapes import ModelShape, shape_of

_GIB = 2**30
_BYTES = {"float32": 4, "bfloat16": 2, "8bit": 1, "fp8": 1, "4bit": 0.52, "bitsandbytes": 0.52}
_RUNTIME = 1.0
"""For each process: the CUDA context, kernels, and what the allocator cannot reuse."""
_VLLM_SEQUENCES = 2
"""Samples of the greatest length that vLLM's cache must hold at once."""


@dataclass(frozen=True)
class MemoryEstimate:
    weights: float
    optimizer: float
    activations: float
    vllm: float
    """What it is allowed to take."""
    vllm_needs: float

    @property
    def training(self) -> float:
        return self.weights + self.optimizer + self.activations + _RUNTIME


def estimate(settings: JobSettings) -> MemoryEstimate:
    training = settings.training
    hardware = settings.hardware
    vllm = settings.vllm
    shape = shape_of(training.base_model)
    width = _BYTES[hardware.dtype]
    layer = shape.layer_parameters * _BYTES.get(hardware.quantisation, width)
    layers = layer * shape.num_hidden_layers
    if hardware.strategy == "fsdp":  # A layer is gathered into a buffer, and copied out of it.
        layers = layers / (hardware.ranks_per_node * hardware.nodes) + 2 * layer
    # The adapter, its gradient, Adam's two, the mean, the start, a spare and the history.
    copies = 7 + training.gradient_history

    served = shape.layer_parameters * shape.num_hidden_layers * _BYTES.get(vllm.quantisation, 2)
    cached_tokens = max(_VLLM_SEQUENCES * training.max_sample_tokens, vllm.context_tokens)
    served += 2 * shape.embedding_parameters
    served += 2 * 2 * shape.key_size * shape.num_hidden_layers * cached_tokens
    return MemoryEstimate(
        weights=(layers + shape.embedding_parameters * width) / _GIB,
        optimizer=4 * copies * shape.adapter_parameters(training.lora_rank) / _GIB,
        activations=width * _activations(shape, settings) / _GIB,
        vllm=vllm.memory_share * (hardware.gpu_memory_gb or 0),
        vllm_needs=served / vllm.tensor_parallel / _GIB + _RUNTIME if vllm.memory_share else 0,
    )


def why_it_does_not_fit(settings: JobSettings, card: float, *, with_vllm: bool) -> str | None:
    needs = estimate(settings)
    share = settings.vllm.memory_share * card if with_vllm else 0
    if needs.training + share > card:
        beside = f", beside vLLM's {share:.1f}" if with_vllm else ""
        return (
            f"Training needs about {needs.training:.1f} GiB on each card{beside}, and a card has "
            f"{card:.1f}. Choose a smaller profile, lower training.max_sample_tokens, or set "
            "hardware.quantisation."
        )
    if with_vllm and not 0 < needs.vllm_needs <= share:
        return (
            f"vLLM's share is {share:.1f} GiB on each card, which is too little for this model. "
            "Raise vllm.memory_share or vllm.tensor_parallel, or set vllm.quantisation."
        )
    return None


def visible_cards(hardware: HardwareSettings) -> list[float]:
    """The memory of each. A profile for the CPU does not ask, which spares importing torch."""
    if not hardware.gpus:
        return []
    from torch import cuda

    return [cuda.get_device_properties(n).total_memory / _GIB for n in range(cuda.device_count())]


def check_hardware(settings: JobSettings, cards: list[float]) -> None:
    """Refuse what cannot run on these cards, before any weights are downloaded."""
    hardware = settings.hardware
    vllm = settings.vllm
    name = settings.profile
    rolls_out = settings.training.mode != "offline"
    starts_vllm = rolls_out and bool(vllm.command) and not vllm.url
    if (wanted := max(hardware.gpus, vllm.tensor_parallel if hardware.gpus else 0)) > len(cards):
        raise SettingsError(
            f"The profile {name} needs {wanted} GPU{'s' * (wanted > 1)}, and this machine has "
            f"{len(cards) or 'none'}. Run it on a machine that has, or use --profile cpu."
        )
    is_sharded = hardware.strategy == "fsdp" and (rolls_out or hardware.gpus)
    if is_sharded and not (vllm.url or vllm.command):
        raise SettingsError(
            "A sharded model cannot roll out or be benchmarked without vLLM. "
            "Set vllm.url or vllm.command."
        )
    if (vllm.url or vllm.command) and settings.training.lora_rank > vllm.max_lora_rank:
        raise SettingsError(
            f"training.lora_rank is above vLLM's limit of {vllm.max_lora_rank}. Lower it, or "
            "start vLLM with a higher --max-lora-rank and set vllm.max_lora_rank to match."
        )
    if hardware.gpus and hardware.check:
        card = min(cards[: hardware.gpus])
        if problem := why_it_does_not_fit(settings, card, with_vllm=starts_vllm):
            raise SettingsError(f"The profile {name} does not fit. {problem}")


def _activations(shape: ModelShape, settings: JobSettings) -> float:
    """A stem as long as the longest sample, a row on it, and one layer's values and gradients."""
    training, hardware = settings.training, settings.hardware
    tokens = training.max_sample_tokens + training.row_tokens
    mlp = shape.num_experts_per_tok * shape.moe_intermediate_size or shape.intermediate_size
    layer = 2 * (shape.hidden_size + shape.query_size + shape.key_size + mlp)
    kept = shape.hidden_size + 4 * shape.key_size if hardware.gradient_checkpointing else layer
    longest_pass = max(training.max_sample_tokens, training.row_tokens)
    head = 3 * 2**24  # A chunk of logits, in 16 and in 32 bits.
    return tokens * kept * shape.num_hidden_layers + 2 * longest_pass * layer + head
