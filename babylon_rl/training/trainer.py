"""The training loop, for logs and for fresh rollouts, on one rank or many."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from hashlib import sha256
from pathlib import Path
from statistics import median
from typing import Any

import torch
from accelerate.utils import set_seed

from babylon_rl.errors import StoppedError, TrainingError
from babylon_rl.game.causes import describe
from babylon_rl.settings import Settings
from babylon_rl.training.agreement import packed_against_unpacked
from babylon_rl.training.checkpoints import Checkpoints
from babylon_rl.training.gradient import Gradient, Sums
from babylon_rl.training.learner import Learner, load_learner
from babylon_rl.training.optimiser import Optimiser
from babylon_rl.training.ranks import Ranks
from babylon_rl.training.samples import Episode, Sample, Sampler
from babylon_rl.training.schedule import plan_steps, with_rollouts

Rollouts = Callable[[Learner, int], list[Sample]]
"""Gives a step its fresh samples, from the policy as it now is."""
_MOST_TIED_STEPS = 5


@dataclass(frozen=True)
class Work:
    groups: Sequence[Sequence[Episode]]
    folder: Path
    """For the checkpoints, and in the end for `adapter/`."""
    parent: Path | None = None
    rollouts: Rollouts | None = None
    on_step: Callable[[dict[str, Any]], None] = lambda _: None
    should_stop: Callable[[], bool] = lambda: False
    check_packing: bool = False


@dataclass
class Place:
    """How far training has come."""

    curve: list[dict[str, Any]] = field(default_factory=list)
    seconds: float = 0.0
    tied_steps: int = 0


def fit(work: Work, settings: Settings) -> dict[str, Any]:
    """Train an adapter, from a checkpoint if there is one, save it, and return its metrics."""
    training = settings.training
    ranks = Ranks(fsdp=settings.hardware.strategy == "fsdp")
    set_seed(training.seed % 2**32)
    learner = load_learner(settings, work.parent, ranks)
    episodes = [episode for group in work.groups for episode in group]
    sampler = Sampler.for_logs(episodes, learner.chat, training.max_sample_tokens, work.parent)
    learner = replace(learner, view=sampler.view)
    logged = plan_steps([list(map(sampler.samples, group)) for group in work.groups], training)
    if not (steps := with_rollouts(logged, settings)):
        raise TrainingError(
            f"Training took no step, since no sample was left: {describe(sampler.causes)}. "
            f"Raise training.max_sample_tokens, now {training.max_sample_tokens}."
        )
    gradient = Gradient(learner.model, training.row_tokens, settings.online, ranks)
    optimiser = Optimiser(gradient.weights, len(steps), training)
    digest = sha256(repr((steps, work.parent, settings.learning_digest())).encode()).hexdigest()
    checkpoints = Checkpoints(work.folder, settings.checkpoints.keep, digest)
    place = Place()
    if saved := checkpoints.load(settings.checkpoints.resume):
        place = Place(**optimiser.restore(*saved))

    while (step := optimiser.taken) < optimiser.steps:
        started, samples = time.perf_counter(), steps[step]
        if samples is None:
            assert work.rollouts
            samples = ranks.from_leader(work.rollouts(learner, step) if ranks.leads else [])
            has_signal = any(sample.advantage for sample in samples)
            place.tied_steps = 0 if has_signal else place.tied_steps + 1
            if place.tied_steps == _MOST_TIED_STEPS and training.mode == "online":
                if step < _MOST_TIED_STEPS:
                    raise _no_signal()
                break  # The policy has settled, and what it has learnt is kept for the gate.
        figures = _take_step(samples, gradient, optimiser, training.max_grad_norm)
        place.seconds += (seconds := time.perf_counter() - started)
        figures["tokens_per_second"] = figures["tokens"] / seconds
        place.curve.append(figures)

        # When time is short the schedule closes in, so that the rate still falls before the end.
        affordable = int(60 * training.minutes / place.seconds * optimiser.taken)
        optimiser.steps = ranks.from_leader(max(min(len(steps), affordable), optimiser.taken))
        stopping = ranks.any(work.should_stop())
        if ranks.leads:
            if stopping or optimiser.taken % settings.checkpoints.every == 0:
                checkpoints.save(optimiser.taken, *optimiser.state(vars(place)))
            work.on_step(figures | {"steps": optimiser.steps})
        if stopping:
            raise StoppedError(f"Training was stopped, and saved at step {optimiser.taken}.")

    optimiser.finish()
    _check_moved(gradient, optimiser.taken)
    if ranks.leads:
        learner.save(work.folder / "adapter")
    checks = {}
    if work.check_packing:
        checks["packing"] = packed_against_unpacked(learner, sharded=ranks.sharded)
    trained = [one for samples in steps[: optimiser.taken] for one in samples or ()]
    return checks | {
        "mode": training.mode,
        "steps": optimiser.taken,
        "samples": dict(sampler.counts),
        "sample_causes": dict(sampler.causes),
        "prompt_view": sampler.view.describe(),
        "tokens": sum(one["tokens"] for one in place.curve),
        "computed_tokens": sum(one["computed_tokens"] for one in place.curve),
        "prompt_tokens": median(len(one.prompt) for one in trained) if trained else None,
        "seconds": place.seconds,
        "ranks": ranks.count,
        "row_tokens": gradient.row_tokens,
        "curve": place.curve,
        "unreached": sorted(
            {one.origin for step in logged for one in step} - {one.origin for one in trained}
        ),
    }


def _take_step(
    samples: Sequence[Sample], gradient: Gradient, optimiser: Optimiser, max_norm: float
) -> dict[str, Any]:
    share = gradient.online.learning_rate_share if any(one.fresh for one in samples) else 1
    sums = gradient.compute(samples) if samples else Sums()
    rate = share * optimiser.learning_rate
    norm = torch.nn.utils.clip_grad_norm_(gradient.weights, max_norm).item()
    if not math.isfinite(sums.loss + norm):
        raise _diverged(optimiser.taken + 1)
    optimiser.step(share)
    moves = [now.detach() - was for now, was in zip(gradient.weights, gradient.start, strict=True)]
    if not math.isfinite(drift := torch.nn.utils.get_total_norm(moves).item()):
        raise _diverged(optimiser.taken)
    rewards = [sample.reward for sample in samples if sample.reward is not None]
    return {
        "step": optimiser.taken,
        "loss": sums.loss,
        "grad_norm": norm,
        "learning_rate": rate,
        "logprob_good": _mean(sums.good, sums.good_tokens),
        "logprob_bad": _mean(sums.bad, sums.bad_tokens),
        "entropy": _mean(sums.entropy, sums.good_tokens + sums.bad_tokens),
        "drift": drift,
        "kl": _mean(sums.kl, sums.fresh_tokens) if gradient.online.kl_weight else None,
        "ratio": _mean(sums.ratio, sums.fresh_tokens),
        "reward": _mean(sum(rewards), len(rewards)),
        "tokens": int(sums.tokens),
        "computed_tokens": int(sums.computed_tokens),
        "packing_ratio": _mean(sums.tokens, sums.computed_tokens),
    }


def _mean(total: float, count: float) -> float | None:
    return total / count if count else None


def _check_moved(gradient: Gradient, steps: int) -> None:
    if not all(weight.isfinite().all() for weight in gradient.weights):
        raise _diverged(steps)
    if all(map(torch.equal, gradient.start, gradient.weights)):
        raise TrainingError(
            "Training left the weights unchanged. Check training.learning_rate, and that "
            "`babylon-rl score` lists groups whose rewards differ."
        )


def _diverged(step: int) -> TrainingError:
    return TrainingError(
        f"Training met a value that is not finite at step {step}. Lower training.learning_rate."
    )


def _no_signal() -> TrainingError:
    return TrainingError(
        f"There is no signal: for {_MOST_TIED_STEPS} steps every reply to a state earned the same. "
        "If the model cannot yet write an action, train it on logs first, or use --mode hybrid."
    )
