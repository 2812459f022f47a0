"""Which samples go in which step."""

import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from babylon_rl.settings import JobSettings, TrainingSettings
from babylon_rl.training.action_trees import ActionTree
from babylon_rl.training.packing import distinct_tokens, in_order
from babylon_rl.training.samples import Sample

SampleGroup = Sequence[Sequence[Sample]]
"""The samples of each of a group's trajectories."""
_EXACT_BUDGETS = 3
"""Exact GRPO may need a hundred steps to find a cue, so a small batch is repeated for longer."""


class SampledPrompt(NamedTuple):
    """A recorded prompt at which fresh replies will be sampled."""

    number: int
    """Its position among the job's recorded prompts."""
    prompt: tuple[int, ...]
    origin: str


@dataclass(frozen=True)
class StepBatch:
    """What one update learns from: logged replies, action trees, or prompts to sample at."""

    samples: Sequence[Sample] = ()
    trees: Sequence[ActionTree] = ()
    sampled: Sequence[SampledPrompt] = ()

    @property
    def examples(self) -> list[Sample | ActionTree | SampledPrompt]:
        """Return all that it holds, of whichever kind."""
        return [*self.samples, *self.trees, *self.sampled]


def plan_steps(groups: Sequence[SampleGroup], settings: TrainingSettings) -> list[list[Sample]]:
    """Divide logged replies into steps. A small batch gives too few, so it is passed over again."""
    rng = random.Random(settings.seed)
    steps = list(_one_pass(groups, settings.trajectories_per_step, rng))
    cost = sum(distinct_tokens(in_order(step)) for step in steps)
    passes = min(settings.max_passes, settings.repeat_budget_tokens // max(cost, 1))
    for _ in range(1, passes):
        steps += _one_pass(groups, settings.trajectories_per_step, rng)
    return steps


def plan_exact_steps(trees: Sequence[ActionTree], settings: TrainingSettings) -> list[StepBatch]:
    """Divide action trees into steps, shuffled so that one market's prompts are spread out."""
    rng, size = random.Random(settings.seed), settings.prompts_per_step
    cost = sum(distinct_tokens(in_order(tree.samples())) for tree in trees)
    affordable = _EXACT_BUDGETS * settings.repeat_budget_tokens / max(cost, 1)
    wanted = int(len(trees) * max(1, min(settings.max_passes, affordable)))
    shuffled: list[ActionTree] = []
    while len(shuffled) < wanted:
        shuffled += rng.sample(trees, min(len(trees), wanted - len(shuffled)))
    return [StepBatch(trees=shuffled[at : at + size]) for at in range(0, wanted, size)]


def plan_sampled_steps(prompts: Sequence[SampledPrompt], settings: JobSettings) -> list[StepBatch]:
    """Divide recorded prompts into the steps of one shuffled pass."""
    shuffled = random.Random(settings.training.seed).sample(prompts, len(prompts))
    size = settings.online.states
    return [StepBatch(sampled=shuffled[at : at + size]) for at in range(0, len(prompts), size)]


def with_rollouts(logged: Sequence[StepBatch], settings: JobSettings) -> list[StepBatch | None]:
    """Spread online steps, each a None, among the logged steps, up to `training.max_steps`."""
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
    """Yield each step's samples. Groups are kept whole, since their members share prompts."""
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
