"""Which samples go in which step."""

import random
from collections.abc import Iterator, Sequence

from babylon_rl.settings import TrainingSettings
from babylon_rl.training.packing import pack
from babylon_rl.training.samples import Sample

Group = Sequence[Sequence[Sample]]
"""The samples of each of a group's trajectories."""


def plan_steps(groups: Sequence[Group], settings: TrainingSettings) -> list[list[Sample]]:
    """One pass over the data, and more while they are cheap: a small batch gives too few steps."""
    rng = random.Random(settings.seed)
    steps = list(_one_pass(groups, settings.trajectories_per_step, rng))
    cost = sum(len(row.tokens) for step in steps for row in pack(step, settings.row_tokens))
    for _ in range(1, min(settings.max_passes, settings.repeat_budget_tokens // max(cost, 1))):
        steps += _one_pass(groups, settings.trajectories_per_step, rng)
    return steps


def _one_pass(groups: Sequence[Group], size: int, rng: random.Random) -> Iterator[list[Sample]]:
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
