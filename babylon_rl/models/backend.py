"""One interface to a base model and its adapters, in this process or on a server."""

from collections.abc import Sequence
from pathlib import Path
from typing import Protocol

from babylon_rl.errors import ModelError
from babylon_rl.game.chat import Prompt, Reply
from babylon_rl.models.chat import Sampling

PROBE = 'The tide turned at noon. {"harbour":"NORTH","readings":{"wind":"south_west","depth":50}}'
"""A fixed text, whose log-probabilities show whether an adapter is in effect."""
_ROUNDING = 1e-4


class InferenceBackend(Protocol):
    """A base model with its adapters. Adapters go by name, and None is the base model."""

    def load(self, name: str, folder: Path) -> None:
        """Load an adapter under a name, unless it is loaded already."""

    def unload(self, name: str) -> None:
        """Unload an adapter, if it is loaded."""

    def answer(
        self, name: str | None, prompts: Sequence[Prompt], sampling: Sampling
    ) -> list[Reply]:
        """Return an adapter's reply to each prompt, in order."""

    def probe(self, name: str | None) -> list[float]:
        """Return the log-probability of each token of `PROBE` after the first."""


def prove_effect(backend: InferenceBackend, name: str, label: str | None = None) -> None:
    """Raise ModelError unless an adapter changes the model's log-probabilities.

    A server can list an adapter and still answer as the base model.
    """
    pairs = zip(backend.probe(name), backend.probe(None), strict=True)
    if not any(abs(adapted - base) > _ROUNDING for adapted, base in pairs):
        raise ModelError(
            f"The adapter {label or name} did not take effect: it answers as the base model does. "
            "Check that it was trained for this model, on layers that the server adapts."
        )
