"""Putting a registered version on a vLLM replica."""

from babylon_rl.models.backend import prove_effect
from babylon_rl.models.vllm import Vllm
from babylon_rl.store.versions import ModelVersion


def load_on(replica: Vllm, model: ModelVersion) -> None:
    """Load a version's adapter on a replica, and prove that it changes the model's output."""
    replica, _ = replica.select(model.base_model)
    replica.load(model.served_name, model.adapter_path)
    prove_effect(replica, model.served_name, model.version)
