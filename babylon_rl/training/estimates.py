"""Estimates of the memory and the time that training needs, from the model's shape alone.

Sizes are in GiB. tests/training/test_estimates.py holds the activations against real passes.
"""

import math
from dataclasses import dataclass

from babylon_rl.settings import JobSettings
from babylon_rl.training.shapes import ModelShape, shape_of

GIB = 2**30
ACTION_TOKENS = 1024
"""The tokens that the tree of a prompt's other actions is taken to add to its longest sample."""
LIVE_PROMPT_TOKENS = 5200
"""A live prompt, once a prompt view has left out the rules that never change."""

_BYTES = {"float32": 4, "bfloat16": 2, "8bit": 1, "fp8": 1, "4bit": 0.52, "bitsandbytes": 0.52}
_BYTES["auto"] = _BYTES["float32"]  # It is the most that `auto` can turn out to be.
_RUNTIME = 1.0
"""What each process takes on a card: CUDA's context, kernels, and memory that cannot be reused."""
_HOST_RUNTIME = 3.0
"""What each process takes on the host, for its libraries and its data."""
_GATHERED_LAYERS = 4
"""FSDP holds the layer in use and the next, each with the buffer that it was gathered into."""
_VLLM_SLOTS = 2
"""The adapters that a server of our own makes room for."""
_SHARE_OF_PEAK = 0.3
"""The share of a card's peak rate that training is assumed to reach."""
_LINK_BYTES_PER_SECOND = 10e9
"""The assumed rate of a gather between cards that have no NVLink."""


@dataclass(frozen=True)
class MemoryEstimate:
    """What training needs on each card."""

    weights: float
    optimizer: float
    activations: float

    @property
    def total(self) -> float:
        """Return the GiB of the weights, optimiser and activations, plus the runtime's own."""
        return self.weights + self.optimizer + self.activations + _RUNTIME


def training_memory(settings: JobSettings) -> MemoryEstimate:
    """Estimate what training needs on each card."""
    training, hardware = settings.training, settings.hardware
    shape = shape_of(training.base_model)
    width = _BYTES[hardware.dtype]
    layer = _layer_bytes(shape, hardware.quantisation, width)
    layers = layer * shape.num_hidden_layers
    if hardware.strategy == "fsdp" and hardware.ranks > 1:
        layers = layers / hardware.ranks + _GATHERED_LAYERS * layer
    if hardware.quantisation != "none":  # The matrix in use is expanded.
        layers += shape.hidden_size * shape.intermediate_size * width
    # The adapter, its gradient, Adam's two, the mean, the start, the best, a spare and the history.
    copies = 8 + training.gradient_history
    return MemoryEstimate(
        weights=(layers + shape.embedding_parameters * width) / GIB,
        optimizer=4 * copies * shape.adapter_parameters(training.lora_rank) / GIB,
        activations=max(activation_memory(shape, settings).values()),
    )


def activation_memory(shape: ModelShape, settings: JobSettings) -> dict[str, float]:
    """Estimate the peak of a step's passes, for the `exact` objective and the `sampled` ones.

    The first takes a whole prompt with its replies and questions in one pass. The others may
    keep a shared prefix as long as the longest sample, with its gradients, under a full row.
    """
    training, hardware = settings.training, settings.hardware
    width = _BYTES[hardware.dtype]
    mlp = shape.active_mlp_size
    layer = 2 * (shape.hidden_size + shape.query_size + shape.key_size + mlp)
    layer += 2 * shape.num_experts_per_tok * shape.hidden_size  # Each expert's input and output.
    copies = 0
    if hardware.quantisation == "8bit":  # PEFT keeps a float32 copy of each projection's input.
        copies = (5 * shape.hidden_size + shape.query_size + mlp) * 4 // int(width)
    kept = layer + copies
    if hardware.gradient_checkpointing:
        kept = shape.hidden_size + 2 * shape.key_size

    def peak(tokens_in_pass: int, values_kept: int) -> float:
        in_one_layer = tokens_in_pass * (2 * layer + copies)  # Its values and their gradients.
        return width * (values_kept * shape.num_hidden_layers + in_one_layer)

    longest = training.max_sample_tokens
    whole_prompt = max(longest + ACTION_TOKENS, training.row_tokens)
    exact = peak(whole_prompt, whole_prompt * kept)
    prefix = longest * (kept + 2 * shape.key_size)
    sampled = peak(max(longest, training.row_tokens), prefix + training.row_tokens * kept)
    head = 10 * 2**24  # A chunk of logits, in 16 bits and twice in 32.
    return {"exact": (exact + head) / GIB, "sampled": (sampled + head) / GIB}


def vllm_memory(settings: JobSettings) -> float:
    """Estimate what a vLLM server of our own needs on each of its cards."""
    vllm = settings.vllm
    shape = shape_of(settings.training.base_model)
    cache = 2 * 2 * shape.key_size * vllm.context_tokens  # It does not start with less.
    layer = _layer_bytes(shape, vllm.quantisation, 2) + cache
    divided = layer * shape.num_hidden_layers + 2 * shape.embedding_parameters
    slot = shape.adapter_parameters(vllm.max_lora_rank)
    if "--lora-target-modules" not in (vllm.arguments or ""):
        # It makes room in every expert, whatever the adapters touch.
        sides = shape.hidden_size + shape.moe_intermediate_size // vllm.tensor_parallel
        slot += shape.num_hidden_layers * shape.num_experts * vllm.max_lora_rank * 3 * sides
    return (divided / vllm.tensor_parallel + 2 * _VLLM_SLOTS * slot) / GIB + _RUNTIME


def host_memory(settings: JobSettings) -> float:
    """Estimate the host's memory that training on GPUs needs.

    Weights stay mapped from their files on the way to a card. Only experts are copied, as they are
    stacked: once under FSDP, and otherwise by every rank.
    """
    hardware = settings.hardware
    shape = shape_of(settings.training.base_model)
    experts = shape.expert_parameters * shape.num_hidden_layers * _BYTES[hardware.dtype] / GIB
    copies = 1 if hardware.strategy == "fsdp" else hardware.ranks_per_node
    return copies * experts + (hardware.ranks_per_node + 1) * _HOST_RUNTIME


def download_size(model: str) -> float:
    """Estimate the GiB of a model's weights on the Hub, where they have 16 bits."""
    shape = shape_of(model)
    return 2 * (shape.layer_parameters * shape.num_hidden_layers + shape.embedding_parameters) / GIB


def decisions_per_hour(settings: JobSettings) -> int | None:
    """Estimate how many live prompts `exact` trains on in an hour, if the card's rate is set."""
    training, hardware = settings.training, settings.hardware
    if not hardware.gpu_teraflops or not hardware.gpus:
        return None
    shape = shape_of(training.base_model)
    tokens = min(LIVE_PROMPT_TOKENS, training.max_sample_tokens) + ACTION_TOKENS
    forward_passes = 2 if hardware.gradient_checkpointing else 1
    # A frozen matrix's backward pass costs one forward pass, and attention's three and a half.
    products = 2 * tokens * shape.active_layer_parameters * (forward_passes + 1)
    attention = 2 * tokens**2 * shape.query_size * (forward_passes + 3.5)
    rate = _SHARE_OF_PEAK * hardware.gpu_teraflops * 1e12
    prompts = math.ceil(training.prompts_per_step / hardware.ranks)
    layer_seconds = prompts * (products + attention) / rate
    if hardware.strategy == "fsdp":  # Gathers overlap the arithmetic, so the slower one counts.
        passes = 2 * math.ceil(prompts / max(1, training.row_tokens // tokens))
        gathered = shape.layer_parameters * _BYTES[hardware.dtype] * (1 - 1 / hardware.ranks)
        layer_seconds = max(layer_seconds, passes * gathered / _LINK_BYTES_PER_SECOND)
    per_hour = 3600 * training.prompts_per_step / (layer_seconds * shape.num_hidden_layers)
    return int(float(f"{per_hour:.2g}"))


def _layer_bytes(shape: ModelShape, quantisation: str, width: float) -> float:
    """Return the size of a layer. bitsandbytes leaves experts as they are."""
    whole = 0 if quantisation == "fp8" else shape.expert_parameters
    return whole * width + (shape.layer_parameters - whole) * _BYTES.get(quantisation, width)
