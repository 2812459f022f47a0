"""Measuring the policy on held-out markets while it trains, to keep the best and stop in time."""

from collections.abc import Callable, Sequence
from statistics import fmean, stdev
from typing import Any, NamedTuple

import torch
from torch import Tensor

_FEWEST_STEPS_BETWEEN = 50
"""A policy may gain nothing for a hundred steps before it finds a cue."""
_MOST_MEASUREMENTS = 12


class HeldOut(NamedTuple):
    """The prompts that a policy is measured on."""

    prompts: int
    markets: int
    """How many markets pay them."""
    rewards: Callable[[], list[float]]
    """Gives the reward at each prompt, under the weights as they now are."""


class Validator:
    """Measures the policy on held-out prompts, if there are any, and keeps its best weights."""

    def __init__(self, held_out: HeldOut, weights: Sequence[Tensor], patience: int) -> None:
        self.held_out, self.weights, self.patience = held_out, weights, patience
        self.best: list[float] = []
        """Each prompt's reward under the best weights so far."""
        self.best_step = self.last_step = 0
        self.since_best = 0
        self._best_weights: list[Tensor] = []

    @property
    def has_stalled(self) -> bool:
        """Tell whether too many measurements have passed without a new best."""
        return self.since_best >= self.patience

    def measure_if_due(self, step: int, steps: int) -> float | None:
        """Measure and return the mean reward on the held-out prompts, if that is due.

        It is never due near the last step, where `keep_the_best` measures it.
        """
        gap = max(_FEWEST_STEPS_BETWEEN, steps // _MOST_MEASUREMENTS)
        if self.held_out.prompts < 2 or step - self.last_step < gap or steps - step < gap / 2:
            return None
        rewards = self.held_out.rewards()
        self.last_step = step
        self.since_best += 1
        if not self.best or fmean(rewards) > fmean(self.best):
            self.best, self.best_step, self.since_best = rewards, step, 0
            self._best_weights = [weight.detach().clone() for weight in self.weights]
        return fmean(rewards)

    @torch.no_grad()
    def keep_the_best(self, step: int) -> dict[str, Any] | None:
        """Go back to the best weights if the last are worse by more than a standard error.

        Among near ties the last are the better guess, since the best was picked partly by luck.
        """
        if self.held_out.prompts < 2:
            return None
        rewards = self.held_out.rewards()
        gaps = [best - last for best, last in zip(self.best or rewards, rewards, strict=True)]
        last_reward = fmean(rewards)
        # Prompts that share a market share its luck, so they are not separate evidence.
        if fmean(gaps) > stdev(gaps) / min(len(gaps), self.held_out.markets or 1) ** 0.5:
            rewards, step = self.best, self.best_step
            for weight, best in zip(self.weights, self._best_weights, strict=True):
                weight.copy_(best)
        return {
            "prompts": len(rewards),
            "reward": fmean(rewards),
            "last_reward": last_reward,
            "kept_step": step,
            "stopped_early": self.has_stalled,
        }

    def added_to(
        self, tensors: dict[str, Tensor], state: dict[str, Any]
    ) -> tuple[dict[str, Tensor], dict[str, Any]]:
        """Return a checkpoint's tensors and state, with the best weights and progress added."""
        best = {f"{number}.best": weight for number, weight in enumerate(self._best_weights)}
        progress = [self.best, self.best_step, self.last_step, self.since_best]
        return tensors | best, state | {"validation": progress}

    def restore(self, tensors: dict[str, Tensor], state: dict[str, Any]) -> None:
        """Load the validator's part of a checkpoint."""
        self.best, self.best_step, self.last_step, self.since_best = state["validation"]
        if self.best:
            count = len(self.weights)
            self._best_weights = [tensors[f"{number}.best"] for number in range(count)]
