"""Which samples go in which step."""

import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from babylon_rl.settings import JobSettings, TrainingSettings
from babylon_rl.training.action_trees import ActionTree
from babylon_rl.training.packing import distinct_tokens, in_order
from babylon_rl.training.samples import Sample

SampleGroup = Sequence[Sequence[Sample]]
"""The samples of each of a group's trajectories."""


@dataclass(frozen=True)
class StepBatch:
    """What one update learns from: replies with their advantages, or prompts with every action."""

    samples: Sequence[Sample] = ()
    trees: Sequence[ActionTree] = ()

    @property
    def examples(self) -> list[Sample | ActionTree]:
        return [*self.samples, *self.trees]


def plan_steps(groups: Sequence[SampleGroup], settings: TrainingSettings) -> list[list[Sample]]:
    """One pass over the data, and more while they are cheap: a small batch gives too few steps."""
    rng = random.Random(settings.seed)
    steps = list(_one_pass(groups, settings.trajectories_per_step, rng))
    cost = sum(distinct_tokens(in_order(step)) for step in steps)
    for _ in range(1, _passes(cost, settings)):
        steps += _one_pass(groups, settings.trajectories_per_step, rng)
    return steps


def plan_exact_steps(trees: Sequence[ActionTree], settings: TrainingSettings) -> list[StepBatch]:
    """Shuffle the prompts, so that those of one market are spread over the steps."""
    rng, size = random.Random(settings.seed), settings.prompts_per_step
    cost = sum(distinct_tokens(in_order(tree.samples())) for tree in trees)
    steps: list[StepBatch] = []
    for _ in range(_passes(cost, settings)):
        shuffled = rng.sample(trees, len(trees))
        steps += (StepBatch(trees=shuffled[at : at + size]) for at in range(0, len(trees), size))
    return steps


def _passes(tokens: int, settings: TrainingSettings) -> int:
    return max(1, min(settings.max_passes, settings.repeat_budget_tokens // max(tokens, 1)))


def with_rollouts(logged: Sequence[StepBatch], settings: JobSettings) -> list[StepBatch | None]:
    """The steps to take, up to the cap. None is a step on fresh rollouts, and those are spread."""
    mode = settings.training.mode
    cap = settings.training.max_steps
    if mode == "online":
        return [None] * cap
    ratio = settings.online.hybrid_ratio if mode == "hybrid" else 0
    steps: list[StepBatch | None] = []
    for done, step in enumerate(logged, 1):
        steps.append(step)
        steps += [None] * (min(int(done / (1 - ratio) + 1e-9), cap) - len(steps))
    return steps[:cap]


def _one_pass(
    groups: Sequence[SampleGroup], size: int, rng: random.Random
) -> Iterator[list[Sample]]:
    """Groups are shuffled but kept whole, since their members share prompts."""
    step: list[Sample] = []
    trajectories = 0
    for group in rng.sample(groups, len(groups)):
        for samples in filter(None, group):
            step += samples
            trajectories += 1
        if trajectories >= size:
            yield step
            step, trajectories = [], 0
    if step:
        yield step
