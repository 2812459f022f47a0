"""One interface to a base model and its adapters, in this process or on a server."""

from collections.abc import Sequence
from pathlib import Path
from typing import Protocol

from babylon_rl.errors import ModelError
from babylon_rl.game.chat import Prompt, Reply
from babylon_rl.models.chat import Sampling

PROBE = 'Markets moved on the news. {"action":"TRADE","parameters":{"side":"buy_yes","amount":50}}'
_ROUNDING = 1e-4


class InferenceBackend(Protocol):
    """Adapters go by name, and None is the base model."""

    def load(self, name: str, folder: Path) -> None: ...

    def unload(self, name: str) -> None: ...

    def answer(
        self, name: str | None, prompts: Sequence[Prompt], sampling: Sampling
    ) -> list[Reply]: ...

    def probe(self, name: str | None) -> list[float]:
        """The log-probability of each token of `PROBE` after the first."""
        ...


def prove_effect(host: InferenceBackend, name: str, label: str | None = None) -> None:
    """A server can list an adapter and still answer as the base model."""
    pairs = zip(host.probe(name), host.probe(None), strict=True)
    if not any(abs(ours - base) > _ROUNDING for ours, base in pairs):
        raise ModelError(
            f"The adapter {label or name} did not take effect: it answers as the base model does. "
            "Check that it was trained for this model, on layers that the server adapts."
        )
