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
from babylon_rl.settings import JobSettings, TrainingSettings
from babylon_rl.training.action_lists import ActionList
from babylon_rl.training.action_trees import as_episode, encode_trees
from babylon_rl.training.agreement import packed_against_unpacked
from babylon_rl.training.checkpoints import Checkpoints
from babylon_rl.training.early_stopping import Validator
from babylon_rl.training.gradient import Gradient, StepStats
from babylon_rl.training.learner import Learner, load_learner
from babylon_rl.training.objectives.exact import anchor_weight
from babylon_rl.training.optimizer import Optimizer
from babylon_rl.training.ranks import Ranks
from babylon_rl.training.samples import LoggedTrajectory, Sample, SampleEncoder
from babylon_rl.training.schedule import StepBatch, plan_exact_steps, plan_steps, with_rollouts

RolloutFunction = Callable[[Learner, int], list[Sample]]
"""Gives a step its fresh samples, from the policy as it now is."""
_MOST_TIED_STEPS = 5


@dataclass(frozen=True)
class Work:
    groups: Sequence[Sequence[LoggedTrajectory]]
    folder: Path
    """For the checkpoints, and in the end for `adapter/`."""
    parent: Path | None = None
    rollouts: RolloutFunction | None = None
    on_step: Callable[[dict[str, Any]], None] = lambda _: None
    should_stop: Callable[[], bool] = lambda: False
    check_packing: bool = False
    action_lists: Sequence[ActionList] = ()
    validation: Sequence[ActionList] = ()


@dataclass
class TrainState:
    """How far training has come."""

    curve: list[dict[str, Any]] = field(default_factory=list)
    seconds: float = 0.0
    tied_steps: int = 0


def fit(work: Work, settings: JobSettings) -> dict[str, Any]:
    """Train an adapter, from a checkpoint if there is one, save it, and return its metrics."""
    training = settings.training
    ranks = Ranks(fsdp=settings.hardware.strategy == "fsdp")
    set_seed(training.seed % 2**32)
    learner = load_learner(settings, work.parent, ranks)
    sampler, logged = _encode(work, learner, training)
    learner = replace(learner, view=sampler.view)
    if not (steps := with_rollouts(logged, settings)):
        raise TrainingError(
            f"Training took no step, since no sample was left: {describe(sampler.causes)}. "
            f"Raise training.max_sample_tokens, now {training.max_sample_tokens}."
        )
    gradient = Gradient(learner.model, training.row_tokens, settings.online, ranks)
    optimizer = Optimizer(gradient.weights, len(steps), training)
    validator = Validator(encode_trees(work.validation, sampler), gradient, training.patience)
    digest = sha256(repr((steps, work.parent, settings.learning_digest())).encode()).hexdigest()
    checkpoints = Checkpoints(work.folder, settings.checkpoints.keep, digest)
    place = TrainState()
    if saved := checkpoints.load(settings.checkpoints.resume):
        place = TrainState(**optimizer.restore(*saved))
        validator.restore(*saved)

    while optimizer.taken < optimizer.steps and not validator.has_stalled:
        started, step = time.perf_counter(), steps[optimizer.taken]
        if step is None:
            assert work.rollouts
            fresh = work.rollouts(learner, optimizer.taken) if ranks.leads else []
            step = StepBatch(ranks.from_leader(fresh))
            has_signal = any(sample.advantage for sample in step.samples)
            place.tied_steps = 0 if has_signal else place.tied_steps + 1
            if place.tied_steps == _MOST_TIED_STEPS and training.mode == "online":
                if optimizer.taken < _MOST_TIED_STEPS:
                    raise _no_signal()
                break  # The policy has settled, and what it has learnt is kept for the gate.
        figures = _take_step(step, gradient, optimizer, training)
        figures["tokens_per_second"] = figures["tokens"] / (time.perf_counter() - started)
        figures["validation_reward"] = validator.measure_if_due(optimizer.taken, optimizer.steps)
        place.seconds += time.perf_counter() - started
        place.curve.append(figures)

        # Shorten the learning-rate schedule so that it ends within `training.minutes`.
        affordable = int(60 * training.minutes / place.seconds * optimizer.taken)
        optimizer.steps = ranks.from_leader(max(min(len(steps), affordable), optimizer.taken))
        stopping = ranks.any(work.should_stop())
        if ranks.leads:
            if stopping or optimizer.taken % settings.checkpoints.every == 0:
                checkpoints.save(
                    optimizer.taken, *validator.added_to(*optimizer.state(vars(place)))
                )
            work.on_step(figures | {"steps": optimizer.steps})
        if stopping:
            raise StoppedError(f"Training was stopped, and saved at step {optimizer.taken}.")

    optimizer.finish()
    validation = validator.keep_the_best(optimizer.taken)
    _check_moved(gradient, optimizer.taken)
    if ranks.leads:
        learner.save(work.folder / "adapter")
    checks = {}
    if work.check_packing:
        checks["packing"] = packed_against_unpacked(learner)
    trained = [it for step in steps[: optimizer.taken] if step for it in step.examples]
    planned = {example.origin for step in logged for example in step.examples}
    return checks | {
        "mode": training.mode,
        "steps": optimizer.taken,
        "planned_steps": len(steps),
        "validation": validation,
        "samples": dict(sampler.counts),
        "sample_causes": dict(sampler.causes),
        "prompt_view": sampler.view.describe(),
        "tokens": sum(figures["tokens"] for figures in place.curve),
        "computed_tokens": sum(figures["computed_tokens"] for figures in place.curve),
        "prompt_tokens": median(len(example.prompt) for example in trained) if trained else None,
        "seconds": place.seconds,
        "ranks": ranks.count,
        "row_tokens": gradient.row_tokens,
        "curve": place.curve,
        "unreached": sorted(planned - {example.origin for example in trained}),
    }


def _encode(
    work: Work, learner: Learner, training: TrainingSettings
) -> tuple[SampleEncoder, list[StepBatch]]:
    """Choose the prompt view, tokenise the logs through it, and divide them into steps."""
    episodes = [episode for group in work.groups for episode in group]
    episodes += map(as_episode, [*work.action_lists, *work.validation])
    sampler = SampleEncoder.for_logs(
        episodes, learner.chat, training.max_sample_tokens, work.parent
    )
    groups = [list(map(sampler.samples, group)) for group in work.groups]
    steps = [StepBatch(samples) for samples in plan_steps(groups, training)]
    return sampler, steps + plan_exact_steps(encode_trees(work.action_lists, sampler), training)


def _take_step(
    step: StepBatch, gradient: Gradient, optimizer: Optimizer, training: TrainingSettings
) -> dict[str, Any]:
    is_fresh = any(sample.fresh for sample in step.samples)
    share = gradient.online.learning_rate_share if is_fresh else 1
    if step.trees:
        anchor = anchor_weight(optimizer.taken / optimizer.steps)
        sums = gradient.compute_exact(step.trees, training.kl_weight, anchor)
    else:
        sums = gradient.compute(step.samples) if step.samples else StepStats()
    rate = share * optimizer.learning_rate
    norm = torch.nn.utils.clip_grad_norm_(gradient.weights, training.max_grad_norm).item()
    if not math.isfinite(sums.loss + norm):
        raise _diverged(optimizer.taken + 1)
    optimizer.step(share)
    moves = [now.detach() - was for now, was in zip(gradient.weights, gradient.start, strict=True)]
    if not math.isfinite(drift := torch.nn.utils.get_total_norm(moves).item()):
        raise _diverged(optimizer.taken)
    rewards = [sample.reward for sample in step.samples if sample.reward is not None]
    return {
        "step": optimizer.taken,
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
        "expected_reward": _mean(sums.expected_reward, sums.prompts),
        "prior_kl": _mean(sums.prior_kl, sums.prompts),
        "format_loss": _mean(sums.format_loss, sums.prompts),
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
