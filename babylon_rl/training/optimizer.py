"""Two ways to keep a step from being spent on one direction.

A step's gradient points mostly one way: say "yes" more, or less, whatever the prompt, according to
what was right in that batch. Adam sizes its steps to that swing, and the small part that depends on
the prompt barely moves.

Muon gives each of a matrix's directions the same step. The objectives that learn from lucky and
unlucky replies use AdamW, on gradients that are whitened against the last few (full-matrix AdaGrad,
on a short window). Both end on the mean of the last steps' weights, which has less of the swing.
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
_NEWTON_SCHULZ, _ITERATIONS = (3.4445, -4.775, 2.0315), 5
_ADAMS_STEP = 0.2
"""The usual size of Adam's step in one weight, as a share of its rate."""
_SCHEDULES: dict[str, Callable[[float], float]] = {
    "plateau": lambda left: min(1.0, 2 * left),
    "constant": lambda left: 1.0,
    "linear": lambda left: left,
    "cosine": lambda left: (1 - math.cos(math.pi * left)) / 2,
}


class Muon(torch.optim.Optimizer):
    """Steps along the orthogonalised Nesterov momentum, as far as Adam would at the same rate.

    torch's own works in bfloat16, which takes far longer than the passes on a CPU without it.
    """

    def __init__(self, weights: Sequence[Tensor]) -> None:
        super().__init__(weights, {"lr": 0.0})

    def step(self, closure: Any = None) -> Any:
        """Move each weight that has a gradient."""
        (group,), decay = self.param_groups, _BETAS[0]
        for weight in group["params"]:
            if weight.grad is not None:
                momentum = self.state[weight].setdefault("momentum", torch.zeros_like(weight))
                ahead = weight.grad.lerp(momentum.lerp_(weight.grad, 1 - decay), decay)
                move = _orthogonalised(ahead.reshape(len(weight), -1))
                size = group["lr"] * _ADAMS_STEP * math.sqrt(max(move.shape))
                weight.sub_(move.reshape_as(weight), alpha=size)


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
        self.weights = weights
        self.steps = steps
        self.settings = settings
        self.taken = 0
        self._inner = (
            torch.optim.AdamW(weights, betas=_BETAS, weight_decay=0.0, fused=True)
            if is_noisy
            else Muon(weights)
        )
        size = sum(weight.numel() for weight in weights)
        self._history_KP = weights[0].new_zeros(settings.gradient_history if is_noisy else 0, size)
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
        rate = self._inner.param_groups[0]["lr"] = share * self.learning_rate
        self._inner.step()
        self._inner.zero_grad()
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
            saved = {"weight": weight.detach(), "mean": mean, **self._inner.state.get(weight, {})}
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
            self._inner.state[weight] = {
                name: tensors[f"{number}.{name}"].to(weight.device, copy=True)
                for name in ("step", "exp_avg", "exp_avg_sq", "momentum")
                if f"{number}.{name}" in tensors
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


def _orthogonalised(x_RC: Tensor) -> Tensor:
    """Bring a matrix's singular values near 1, by Newton-Schulz iteration. Zeros stay zero."""
    if x_RC.shape[0] > x_RC.shape[1]:
        return _orthogonalised(x_RC.T).T
    a, b, c = _NEWTON_SCHULZ
    x_RC = x_RC / x_RC.norm().clamp(min=1e-7)
    for _ in range(_ITERATIONS):
        gram_RR = x_RC @ x_RC.T
        x_RC = x_RC.addmm(gram_RR.addmm(gram_RR, gram_RR, beta=b, alpha=c), x_RC, beta=a)
    return x_RC
