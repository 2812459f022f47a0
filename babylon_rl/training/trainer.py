"""The training loop, for logs and for fresh rollouts, on one rank or many."""

import math
import time
from dataclasses import dataclass, field, replace
from hashlib import sha256
from typing import Any

import torch
from accelerate.utils import set_seed

from babylon_rl.errors import StoppedError, TrainingError
from babylon_rl.settings import JobSettings, TrainingSettings
from babylon_rl.training.action_trees import count_markets, encode_trees
from babylon_rl.training.agreement import largest_gap, packed_against_unpacked
from babylon_rl.training.checkpoints import Checkpoints
from babylon_rl.training.early_stopping import HeldOut, Validator
from babylon_rl.training.gradient import Gradient, StepStats
from babylon_rl.training.learner import Learner, load_learner
from babylon_rl.training.objectives.exact import anchor_weight
from babylon_rl.training.objectives.trust import trust_in_forecasts
from babylon_rl.training.optimizer import FORMAT_STEPS, Optimizer
from babylon_rl.training.ranks import Ranks
from babylon_rl.training.samples import SampleEncoder
from babylon_rl.training.schedule import (
    StepBatch,
    plan_exact_steps,
    plan_sampled_steps,
    plan_steps,
    with_rollouts,
)
from babylon_rl.training.summary import check_moved, diverged, nothing_to_train, summarise
from babylon_rl.training.work import Work

_MOST_TIED_STEPS = 5
_LEARNT_FORMAT = 0.7
"""At this `stray_loss`, about half of the policy's replies begin as a listed one does."""


@dataclass
class TrainState:
    """How far training has come."""

    curve: list[dict[str, Any]] = field(default_factory=list)
    seconds: float = 0.0
    tied_steps: int = 0

    def trust(self, markets: int) -> float:
        """Return how far the forecasts are trusted, from what they made in this many markets."""
        profits = (step.get("forecast_profit") for step in self.curve)
        return trust_in_forecasts([profit for profit in profits if profit is not None], markets)


def fit(work: Work, settings: JobSettings) -> dict[str, Any]:
    """Train an adapter, from a checkpoint if there is one, save it, and return its metrics."""
    training = settings.training
    ranks = Ranks(fsdp=settings.hardware.strategy == "fsdp")
    set_seed(training.seed % 2**32)
    learner = load_learner(settings, work.parent, ranks)
    # Rollouts share prefixes, whose gradient goes back through every layer.
    if work.action_lists and training.mode == "offline":
        learner.train_only_the_top(training.exact_depth)
    encoder = work.encoder(learner, settings)
    learner = replace(learner, view=encoder.view)
    logged = _plan(work, encoder, settings)
    steps = with_rollouts(logged, settings)
    if not steps:
        raise nothing_to_train(encoder)
    gradient = Gradient(
        learner.model,
        training.row_tokens,
        settings.online,
        ranks,
        quantised_sampler=settings.vllm.quantisation != "none",
    )
    optimizer = Optimizer(gradient.weights, len(steps), training)
    held_out = _held_out(work, learner, encoder, gradient)
    validator = Validator(held_out, gradient.weights, training.patience)
    revision = learner.adapter.active_peft_config.revision
    inputs = (steps, work.parent, revision, settings.learning_digest())
    digest = sha256(repr(inputs).encode()).hexdigest()
    checkpoints = Checkpoints(work.folder, settings.checkpoints.keep, digest)
    state = TrainState()
    saved = checkpoints.load(settings.checkpoints.resume)
    if saved:
        state = TrainState(**optimizer.restore(*saved))
        validator.restore(*saved)
    saved_at = time.monotonic()
    markets = count_markets((tree for step in logged for tree in step.trees), only_bets=True)

    while optimizer.taken < optimizer.steps and not validator.has_stalled:
        started, step = time.perf_counter(), steps[optimizer.taken]
        if step is None or step.sampled:
            step = _roll_out(work, step, learner, optimizer.taken, ranks)
            has_signal = any(sample.advantage for sample in step.samples)
            state.tied_steps = 0 if has_signal else state.tied_steps + 1
            if state.tied_steps == _MOST_TIED_STEPS and training.mode != "hybrid":
                if optimizer.taken < _MOST_TIED_STEPS:
                    raise _no_signal()
                break  # The policy has settled, and what it has learnt is kept for the gate.
        trust = state.trust(markets)
        metrics = _take_step(step, gradient, optimizer, training, trust)
        metrics["tokens_per_second"] = metrics["tokens"] / (time.perf_counter() - started)
        metrics["validation_reward"] = validator.measure_if_due(
            optimizer.taken, optimizer.steps, is_promising=trust > 0
        )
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
    checks = {}
    if work.check_packing:
        checks = {"packing": packed_against_unpacked(learner), "largest_gap": largest_gap(learner)}
    trained = [example for step in steps[: optimizer.taken] if step for example in step.examples]
    planned = [example for step in logged for example in step.examples]
    return (
        summarise(state.curve, encoder, planned, trained)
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


def _plan(work: Work, encoder: SampleEncoder, settings: JobSettings) -> list[StepBatch]:
    """Tokenise the logs, and divide them into steps. Only one objective's data is there."""
    groups = [list(map(encoder.samples, group)) for group in work.groups]
    sampled = work.sampled_prompts(encoder, settings.online.max_reply_tokens)
    return [
        *map(StepBatch, plan_steps(groups, settings.training)),
        *plan_exact_steps(encode_trees(work.action_lists, encoder), settings.training),
        *plan_sampled_steps(sampled, settings),
    ]


def _held_out(work: Work, learner: Learner, encoder: SampleEncoder, gradient: Gradient) -> HeldOut:
    """Return the held-out prompts that fit, with the way that the objective measures them."""
    if not work.recorded_validation:
        trees = encode_trees(work.validation, encoder)
        return HeldOut(len(trees), count_markets(trees), lambda: gradient.expected_rewards(trees))
    ranks, room = gradient.ranks, gradient.online.max_reply_tokens
    envs = [env for env in work.recorded_validation if encoder.fit_as_served(env.prompt, room)]

    def rewards() -> list[float]:
        assert work.rollouts
        return ranks.from_leader(work.rollouts.greedy_rewards(learner, envs) if ranks.leads else [])

    markets = {market for env in envs for market in env.paid_markets or ()}
    return HeldOut(len(envs), len(markets), rewards)


def _roll_out(
    work: Work, planned: StepBatch | None, learner: Learner, step: int, ranks: Ranks
) -> StepBatch:
    """Sample and pay fresh replies on the first rank, and share them with the others."""
    assert work.rollouts
    envs = [work.recorded[prompt.number] for prompt in planned.sampled] if planned else []
    return StepBatch(ranks.from_leader(work.rollouts(learner, step, envs) if ranks.leads else []))


def _take_step(
    step: StepBatch,
    gradient: Gradient,
    optimizer: Optimizer,
    training: TrainingSettings,
    trust: float,
) -> dict[str, Any]:
    """Compute one batch's gradient, apply it, and return the step's metrics."""
    is_fresh = any(sample.fresh for sample in step.samples)
    share = gradient.online.learning_rate_share if is_fresh else 1
    if step.trees:
        anchor = anchor_weight(optimizer.taken / optimizer.steps)
        stats = gradient.compute_exact(step.trees, training.kl_weight, anchor, trust)
    else:
        stats = gradient.compute(step.samples) if step.samples else StepStats()
    norm = torch.nn.utils.clip_grad_norm_(gradient.weights, training.max_grad_norm).item()
    if not math.isfinite(stats.loss + norm):
        raise diverged(optimizer.taken + 1)
    lacks_format = stats.stray_loss > _LEARNT_FORMAT * stats.prompts
    if lacks_format and optimizer.taken < FORMAT_STEPS:
        rate = optimizer.format_step()
    else:
        rate = optimizer.step(share)
    moves = [now.detach() - was for now, was in zip(gradient.weights, gradient.start, strict=True)]
    drift = torch.nn.utils.get_total_norm(moves).item()
    if not math.isfinite(drift):
        raise diverged(optimizer.taken)
    rewards = [sample.reward for sample in step.samples if sample.reward is not None]
    return {
        "step": optimizer.taken,
        "loss": stats.loss,
        "grad_norm": norm,
        "learning_rate": rate,
        "logprob_good": _mean(stats.good, stats.good_tokens),
        "logprob_bad": _mean(stats.bad, stats.bad_tokens),
        "entropy": _mean(stats.entropy, stats.good_tokens + stats.bad_tokens),
        "drift": drift,
        "kl": _mean(stats.kl, stats.fresh_tokens) if gradient.online.kl_weight else None,
        "ratio": _mean(stats.ratio, stats.fresh_tokens),
        "reward": _mean(sum(rewards), len(rewards)),
        "expected_reward": _mean(stats.expected_reward, stats.prompts),
        "prior_kl": _mean(stats.prior_kl, stats.prompts),
        "format_loss": _mean(stats.format_loss, stats.prompts),
        "forecast_profit": _mean(stats.forecast_profit, stats.prompts),
        "forecast_trust": trust if step.trees else None,
        "tokens": int(stats.tokens),
        "computed_tokens": int(stats.computed_tokens),
        "packing_ratio": _mean(stats.tokens, stats.computed_tokens),
    }


def _mean(total: float, count: float) -> float | None:
    return total / count if count else None


def _no_signal() -> TrainingError:
    return TrainingError(
        f"There is no signal: for {_MOST_TIED_STEPS} steps every reply to a state earned the same. "
        "If the model cannot yet write an action, first train it with another objective."
        " Online, --mode hybrid does that too."
    )
