"""A model's dimensions, which is all that an estimate of its memory needs."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from babylon_rl.errors import ModelError

if TYPE_CHECKING:
    from transformers import PreTrainedConfig


@dataclass(frozen=True)
class ModelShape:
    """A model's dimensions, named as in a model's `config.json`."""

    model_type: str
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    num_attention_heads: int
    num_key_value_heads: int
    head_dim: int
    tie_word_embeddings: bool = False
    num_experts: int = 0
    num_experts_per_tok: int = 0
    moe_intermediate_size: int = 0

    @property
    def query_size(self) -> int:
        """Return the width of all the query heads together."""
        return self.num_attention_heads * self.head_dim

    @property
    def key_size(self) -> int:
        """Return the width of all the key heads together."""
        return self.num_key_value_heads * self.head_dim

    @property
    def active_mlp_size(self) -> int:
        """Return the width of the MLP, or of the experts, that one token goes through."""
        return self.num_experts_per_tok * self.moe_intermediate_size or self.intermediate_size

    @property
    def expert_parameters(self) -> int:
        """Return the number of weights in one layer's experts."""
        return 3 * self.hidden_size * self.num_experts * self.moe_intermediate_size

    @property
    def layer_parameters(self) -> int:
        """Return the number of weights in one layer."""
        mlp = self.expert_parameters or 3 * self.hidden_size * self.intermediate_size
        return self._attention_parameters + mlp

    @property
    def active_layer_parameters(self) -> int:
        """Return the number of one layer's weights that one token meets."""
        return self._attention_parameters + 3 * self.hidden_size * self.active_mlp_size

    @property
    def _attention_parameters(self) -> int:
        return 2 * self.hidden_size * (self.query_size + self.key_size)

    @property
    def embedding_parameters(self) -> int:
        """Return the number of weights in the embedding and the head."""
        return self.vocab_size * self.hidden_size * (1 if self.tie_word_embeddings else 2)

    def adapter_parameters(self, rank: int) -> int:
        """Return the number of weights in a whole LoRA adapter of this rank."""
        attention = 4 * self.hidden_size + 2 * self.query_size + 2 * self.key_size
        mlp = 0 if self.num_experts else 3 * (self.hidden_size + self.intermediate_size)
        return rank * (attention + mlp) * self.num_hidden_layers

    def config(self) -> "PreTrainedConfig":
        """Return a config from which a model of this shape can be built."""
        from transformers import AutoConfig

        given: dict[str, Any] = {name: value for name, value in vars(self).items() if value}
        return AutoConfig.for_model(**given)


SHAPES = {
    "HuggingFaceTB/SmolLM2-135M-Instruct": ModelShape(
        "llama", 49152, 576, 1536, 30, 9, 3, 64, True
    ),
    "Qwen/Qwen2.5-0.5B-Instruct": ModelShape("qwen2", 151936, 896, 4864, 24, 14, 2, 64, True),
    "Qwen/Qwen2.5-1.5B-Instruct": ModelShape("qwen2", 151936, 1536, 8960, 28, 12, 2, 128, True),
    "Qwen/Qwen2.5-3B-Instruct": ModelShape("qwen2", 151936, 2048, 11008, 36, 16, 2, 128, True),
    "Qwen/Qwen2.5-7B-Instruct": ModelShape("qwen2", 152064, 3584, 18944, 28, 28, 4, 128),
    "Qwen/Qwen2.5-14B-Instruct": ModelShape("qwen2", 152064, 5120, 13824, 48, 40, 8, 128),
    "Qwen/Qwen2.5-32B-Instruct": ModelShape("qwen2", 152064, 5120, 27648, 64, 40, 8, 128),
    "Qwen/Qwen3-30B-A3B": ModelShape(
        "qwen3_moe", 151936, 2048, 6144, 48, 32, 4, 128, False, 128, 8, 768
    ),
}
"""The profiles' models, so that those can be checked with no network."""


def shape_of(model: str) -> ModelShape:
    """Return a model's shape. For one that no profile uses, its config is fetched."""
    if model in SHAPES:
        return SHAPES[model]
    from transformers import AutoConfig

    try:
        config = AutoConfig.from_pretrained(model, trust_remote_code=False).get_text_config()
        heads = config.num_attention_heads
        usual = {
            "num_key_value_heads": heads,
            "head_dim": config.hidden_size // heads,
            "intermediate_size": 4 * config.hidden_size,
        }
        if experts := getattr(config, "num_local_experts", None):  # As Mixtral and gpt-oss say it.
            usual |= {"num_experts": experts, "moe_intermediate_size": config.intermediate_size}
        given = {name: getattr(config, name, None) for name in ModelShape.__dataclass_fields__}
        return ModelShape(**usual | {name: value for name, value in given.items() if value})
    except (OSError, ValueError, TypeError, AttributeError) as error:
        raise ModelError(
            f"Cannot load the model {model!r}: {str(error).splitlines()[0].rstrip('.')}. Set "
            "training.base_model to a Hub name or a model's folder, and check the connection."
        ) from error
