"""The training loop, for any objective, on one rank or many."""

import math
import time
from dataclasses import dataclass, field, replace
from hashlib import sha256
from typing import Any

import torch
from accelerate.utils import set_seed

from babylon_rl.errors import StoppedError
from babylon_rl.settings import JobSettings
from babylon_rl.training.agreement import largest_gap, packed_against_unpacked
from babylon_rl.training.checkpoints import Checkpoints
from babylon_rl.training.early_stopping import Validator
from babylon_rl.training.gradient import Gradient
from babylon_rl.training.learner import load_learner
from babylon_rl.training.optimizer import Optimizer
from babylon_rl.training.ranks import Ranks
from babylon_rl.training.schedule import Schedule, Step, objective_for
from babylon_rl.training.summary import check_moved, diverged, nothing_to_train, summarise
from babylon_rl.training.work import Work


@dataclass
class TrainState:
    """How far training has come."""

    objectives: list[dict[str, Any]]
    """What each objective keeps from step to step."""
    curve: list[dict[str, Any]] = field(default_factory=list)
    seconds: float = 0.0


def fit(work: Work, settings: JobSettings) -> dict[str, Any]:
    """Train an adapter, from a checkpoint if there is one, save it, and return its metrics."""
    training = settings.training
    ranks = Ranks(fsdp=settings.hardware.strategy == "fsdp")
    set_seed(training.seed % 2**32)
    learner = load_learner(settings, work.parent, ranks)
    kind = objective_for(work)
    learner.train_only_the_top(kind.depth(training))
    encoder = work.encoder(learner, settings)
    learner = replace(learner, view=encoder.view)
    gradient = Gradient(learner.model, training.row_tokens, ranks)
    objective = kind(work, settings, learner, encoder, gradient)
    schedule = Schedule(objective)
    if not (steps := schedule.steps):
        raise nothing_to_train(encoder)
    is_noisy = any(step.objective.is_noisy for step in steps)
    optimizer = Optimizer(gradient.weights, len(steps), training, is_noisy=is_noisy)
    validator = Validator(objective.held_out(), gradient.weights, training.patience)
    revision = learner.adapter.active_peft_config.revision
    inputs = ([step.examples for step in steps], work.parent, revision, settings.learning_digest())
    digest = sha256(repr(inputs).encode()).hexdigest()
    checkpoints = Checkpoints(work.folder, settings.checkpoints.keep, digest)
    state = TrainState([each.state for each in schedule.objectives])
    if saved := checkpoints.load(settings.checkpoints.resume):
        state = TrainState(**optimizer.restore(*saved))
        validator.restore(*saved)
        for each, kept in zip(schedule.objectives, state.objectives, strict=True):
            each.state = kept
    saved_at = time.monotonic()

    while optimizer.taken < optimizer.steps and not validator.has_stalled:
        started = time.perf_counter()
        if (metrics := _take_step(steps[optimizer.taken], gradient, optimizer)) is None:
            break  # The policy has settled, and what it has learnt is kept for the gate.
        metrics["tokens_per_second"] = metrics["tokens"] / (time.perf_counter() - started)
        metrics["validation_reward"] = validator.measure_if_due(optimizer.taken, optimizer.steps)
        state.seconds += time.perf_counter() - started
        state.curve.append(metrics)

        # Shorten the learning-rate schedule so that it ends within `training.minutes`.
        affordable = int(60 * training.minutes / state.seconds * optimizer.taken)
        optimizer.steps = ranks.from_leader(max(min(len(steps), affordable), optimizer.taken))
        stopping = ranks.any(work.should_stop())
        if ranks.leads:
            is_overdue = time.monotonic() - saved_at > 60 * settings.checkpoints.minutes
            if stopping or is_overdue or optimizer.taken % settings.checkpoints.every == 0:
                saved_at = time.monotonic()
                checkpoints.save(
                    optimizer.taken, *validator.added_to(*optimizer.state(vars(state)))
                )
            work.on_step(metrics | {"steps": optimizer.steps})
        if stopping:
            raise StoppedError(f"Training was stopped, and saved at step {optimizer.taken}.")

    optimizer.finish()
    validation = validator.keep_the_best(optimizer.taken)
    if validation:
        state.curve[-1]["validation_reward"] = validation["last_reward"]
    check_moved(gradient.start, gradient.weights, optimizer.taken)
    if ranks.leads:
        if validation:
            last = {"step": optimizer.taken, "validation_reward": validation["last_reward"]}
            work.on_step(last | {"steps": optimizer.steps})
        learner.save(work.folder / "adapter")
    checks = objective.finish(work.folder / "adapter", optimizer.taken / len(steps))
    if work.check_packing:
        checks |= {"packing": packed_against_unpacked(learner), "largest_gap": largest_gap(learner)}
    trained = [example for step in steps[: optimizer.taken] for example in step.examples]
    return (
        summarise(state.curve, encoder, schedule.planned, trained)
        | checks
        | {
            "mode": training.mode,
            "base_revision": revision,
            "attention_kernel": learner.attention_kernel,
            "planned_steps": len(steps),
            "cut_short": optimizer.steps < len(steps) and not validator.has_stalled,
            "validation": validation,
            "seconds": state.seconds,
            "dtype": str(learner.model.dtype).removeprefix("torch."),
            "ranks": ranks.count,
            "peak_gpu_memory_gb": torch.cuda.max_memory_allocated() / 2**30 or None,
            "row_tokens": gradient.row_tokens,
        }
    )


def _take_step(step: Step, gradient: Gradient, optimizer: Optimizer) -> dict[str, Any] | None:
    """Apply one step's gradient and return its metrics, unless there is no more to learn."""
    metrics: dict[str, Any] | None = step.objective.backward(step.examples, optimizer.taken)
    if metrics is None:
        return None
    limit = optimizer.settings.max_grad_norm
    norm = torch.nn.utils.clip_grad_norm_(gradient.weights, limit).item()
    if not math.isfinite(metrics["loss"] + norm):
        raise diverged(optimizer.taken + 1)
    rate = optimizer.step(step.objective.learning_rate_share)
    moves = [now.detach() - was for now, was in zip(gradient.weights, gradient.start, strict=True)]
    drift = torch.nn.utils.get_total_norm(moves).item()
    if not math.isfinite(drift):
        raise diverged(optimizer.taken)
    applied = {"grad_norm": norm, "learning_rate": rate, "drift": drift}
    return {"step": optimizer.taken} | metrics | applied
