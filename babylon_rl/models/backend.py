"""One interface to a base model and its adapters, in this process or on a server."""

import math
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple, Protocol

from babylon_rl.errors import ModelError
from babylon_rl.game.chat import Prompt, Reply
from babylon_rl.models.chat import Sampling
from babylon_rl.models.prefix_tree.tree import shared_length

PROBE = 'The tide turned at noon. {"harbour":"NORTH","readings":{"wind":"south_west","depth":50}}'
"""A fixed text, whose log-probabilities show whether an adapter is in effect."""
_ROUNDING = 1e-4

Questions = Mapping[str, str]
"""Texts, each under the name by which its answer is returned."""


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

    def logits(
        self, name: str | None, prompt: Prompt, questions: Questions, answers: Sequence[str]
    ) -> dict[str, float]:
        """Return the log-odds of the first answer against the second, after each question.

        Each question stands alone where the reply to the prompt would begin.
        """

    def probe(self, name: str | None) -> list[float]:
        """Return the log-probability of each token of `PROBE` after the first."""


class Question(NamedTuple):
    """Tokens that follow a prompt, and the two next tokens whose odds answer them."""

    tokens: tuple[int, ...]
    answers: tuple[int, int]


def encode_question(
    text: str, answers: Sequence[str], encode: Callable[[str], Sequence[int]]
) -> Question:
    """Tokenise a question as far as the token at which its two answers part."""
    first, second = (encode(text + answer) for answer in answers)
    fork = shared_length(first, second)
    return Question(tuple(first[:fork]), (first[fork], second[fork]))


def prove_effect(
    backend: InferenceBackend, name: str, label: str | None = None, *, over_noise: float = 2
) -> None:
    """Raise ModelError unless an adapter changes the model's log-probabilities.

    A server can list an adapter and still answer as the base model. A busy one rounds differently
    from batch to batch, so each is asked twice, and they must differ by more than their repeats do.
    """
    adapted, base, adapted_again, base_again = map(backend.probe, (name, None, name, None))
    noise = max(math.dist(adapted, adapted_again), math.dist(base, base_again))
    effect = min(math.dist(adapted, base), math.dist(adapted_again, base_again))
    if not effect > _ROUNDING + over_noise * noise:
        raise ModelError(
            f"The adapter {label or name} did not take effect: it answers as the base model does. "
            "Check that it was trained for this model, on layers that the server adapts."
        )
