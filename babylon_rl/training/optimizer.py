"""AdamW, with two additions for objectives that learn from lucky and unlucky replies.

Their gradient points mostly one way: say "yes" more, or less, whatever the prompt, according to
which happened to win in that batch. Adam sizes its steps to that swing, and the small part that
depends on the prompt barely moves. So each gradient is first whitened against the last few, which
damps the directions that recur (full-matrix AdaGrad, on a short window). The swing that
remains is taken out by ending on the mean of the last steps' weights.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from babylon_rl.settings import TrainingSettings

_DAMPING = 0.03
"""Directions weaker than this share of the strongest are left as they are."""
_BETAS = (0.9, 0.95)
_SCHEDULES: dict[str, Callable[[float], float]] = {
    "plateau": lambda left: min(1.0, 2 * left),
    "constant": lambda left: 1.0,
    "linear": lambda left: left,
    "cosine": lambda left: (1 - math.cos(math.pi * left)) / 2,
}


class Optimizer:
    """Applies gradients on a learning-rate schedule of `steps` steps, which may be shortened."""

    def __init__(
        self,
        weights: Sequence[Tensor],
        steps: int,
        settings: TrainingSettings,
        *,
        is_noisy: bool = True,
    ) -> None:
        if not is_noisy:
            settings = settings.model_copy(update={"gradient_history": 0, "averaged_share": 0})
        self.weights = weights
        self.steps = steps
        self.settings = settings
        self.taken = 0
        self._adam = torch.optim.AdamW(weights, betas=_BETAS, weight_decay=0.0, fused=True)
        size = sum(weight.numel() for weight in weights)
        self._history_KP = weights[0].new_zeros(settings.gradient_history, size)
        self._means = [weight.detach().clone() for weight in weights]
        self._averaged = 0

    @property
    def learning_rate(self) -> float:
        """Return the next step's rate. It warms up, and then falls from the peak to the floor."""
        peak = self.settings.learning_rate
        warmup = self.settings.warmup_steps
        floor = min(self.settings.min_learning_rate, peak)
        if self.taken < warmup:
            return peak * (self.taken + 1) / (warmup + 1)
        left = 1 - self.taken / self.steps
        return floor + (peak - floor) * _SCHEDULES[self.settings.schedule](left)

    @torch.no_grad()
    def step(self, share: float = 1.0) -> float:
        """Apply the gradients at this share of the rate, and return the rate that was taken.

        With no gradients, only the schedule moves on.
        """
        gradients = [weight.grad for weight in self.weights if weight.grad is not None]
        if gradients and len(self._history_KP):
            self._whiten(gradients)
        rate = self._adam.param_groups[0]["lr"] = share * self.learning_rate
        self._adam.step()
        self._adam.zero_grad()
        self.taken += 1
        if self.taken > (1 - self.settings.averaged_share) * self.steps:
            self._averaged += 1
            for mean, weight in zip(self._means, self.weights, strict=True):
                mean.lerp_(weight, 1 / self._averaged)
        return rate

    @torch.no_grad()
    def finish(self) -> None:
        """Replace the weights with their mean over the last steps."""
        if self._averaged:
            for mean, weight in zip(self._means, self.weights, strict=True):
                weight.copy_(mean)

    def state(self, train_state: dict[str, Any]) -> tuple[dict[str, Tensor], dict[str, Any]]:
        """Return all that a resumed run needs, including the caller's own `train_state`."""
        tensors = {"history": self._history_KP, "random": torch.get_rng_state()}
        for number, (weight, mean) in enumerate(zip(self.weights, self._means, strict=True)):
            saved = {"weight": weight.detach(), "mean": mean, **self._adam.state.get(weight, {})}
            tensors |= {f"{number}.{name}": tensor for name, tensor in saved.items()}
        counts = {"taken": self.taken, "steps": self.steps, "averaged": self._averaged}
        return tensors, counts | {"place": train_state}

    @torch.no_grad()
    def restore(self, tensors: dict[str, Tensor], counts: dict[str, Any]) -> Any:
        """Load what `state` saved, and return the caller's own part of it."""
        self.taken, self.steps = counts["taken"], counts["steps"]
        self._averaged = counts["averaged"]
        self._history_KP.copy_(tensors["history"])
        torch.set_rng_state(tensors["random"])
        for number, (weight, mean) in enumerate(zip(self.weights, self._means, strict=True)):
            weight.copy_(tensors[f"{number}.weight"])
            mean.copy_(tensors[f"{number}.mean"])
            if f"{number}.step" in tensors:
                self._adam.state[weight] = {
                    name: tensors[f"{number}.{name}"].to(weight.device, copy=True)
                    for name in ("step", "exp_avg", "exp_avg_sq")
                }
        return counts["place"]

    def _whiten(self, gradients: list[Tensor]) -> None:
        """Multiply by (HᵀH + λ)^-½ for the history H, through its small Gram matrix HHᵀ."""
        history_KP = self._history_KP
        slot = self.taken % len(self._history_KP)
        torch.cat([gradient.flatten() for gradient in gradients], out=history_KP[slot])
        gram_KK = (history_KP @ history_KP.T).double()
        if gram_KK[slot, slot] == 0:
            return
        power_K, basis_KK = torch.linalg.eigh(gram_KK)
        floor = _DAMPING**2 * power_K.max()
        kept_K = (floor / (power_K.clamp(min=0) + floor)).sqrt()
        white_P = (basis_KK @ (kept_K * basis_KK[slot])).to(history_KP.dtype) @ history_KP
        white_P /= white_P.norm()
        sizes = [gradient.numel() for gradient in gradients]
        for gradient, part in zip(gradients, white_P.split(sizes), strict=True):
            gradient.copy_(part.view_as(gradient))
