"""The end of a training, whichever engine ran it: checks on the weights, and the metrics."""

from collections.abc import Sequence
from statistics import median
from typing import Any, Protocol

import torch
from torch import Tensor

from babylon_rl.errors import TrainingError
from babylon_rl.game.causes import describe
from babylon_rl.training.samples import SampleEncoder


class TrainingExample(Protocol):
    """Anything that is trained on: a tokenised prompt, and the key of its trajectory."""

    @property
    def prompt(self) -> tuple[int, ...]: ...

    @property
    def origin(self) -> str: ...


def summarise(
    curve: list[dict[str, Any]],
    encoder: SampleEncoder,
    planned: Sequence[TrainingExample],
    trained: Sequence[TrainingExample],
) -> dict[str, Any]:
    """Return the metrics that are stored with a version, given those of each step."""
    reached = {example.origin for example in trained}
    return {
        "steps": len(curve),
        "samples": dict(encoder.counts),
        "sample_causes": dict(encoder.causes),
        "prompt_view": encoder.view.describe(),
        "tokens": sum(step["tokens"] for step in curve),
        "computed_tokens": sum(step["computed_tokens"] for step in curve),
        "prompt_tokens": median(len(example.prompt) for example in trained) if trained else None,
        "curve": curve,
        "trained": {
            "trajectories": len({example.origin for example in trained}),
            "samples": len(set(map(id, trained))),  # One that is used in two passes counts once.
        },
        "unreached": sorted({example.origin for example in planned} - reached),
    }


def check_moved(before: Sequence[Tensor], after: Sequence[Tensor], steps: int) -> None:
    """Raise unless training changed the weights, and left them finite."""
    if not all(weight.isfinite().all() for weight in after):
        raise diverged(steps)
    if all(map(torch.equal, before, after)):
        raise TrainingError(
            "Training left the weights unchanged. Check training.learning_rate, and that "
            "`babylon-rl score` finds something to learn from."
        )


def diverged(step: int) -> TrainingError:
    """Return the error for a value that is not finite."""
    return TrainingError(
        f"Training met a value that is not finite at step {step}. Lower training.learning_rate."
    )


def nothing_to_train(encoder: SampleEncoder) -> TrainingError:
    """Return the error for a batch of which no sample fitted."""
    return TrainingError(
        f"Training took no step, since no sample was left: {describe(encoder.causes)}. "
        f"Raise training.max_sample_tokens, now {encoder.max_tokens}."
    )
