"""Which objective learns from a job's data, and the order of its steps."""

from collections.abc import Sequence
from typing import Any, NamedTuple, TypeVar

from babylon_rl.settings import JobSettings
from babylon_rl.training.objectives.base import Objective
from babylon_rl.training.objectives.exact import Exact
from babylon_rl.training.objectives.sampled import Sampled
from babylon_rl.training.objectives.tapered import Tapered
from babylon_rl.training.summary import TrainingExample
from babylon_rl.training.work import Work

T = TypeVar("T")


class Step(NamedTuple):
    """What one update learns from, and by which objective."""

    objective: Objective[Any]
    examples: Sequence[TrainingExample]


class Schedule:
    """An objective's steps on the logs, with any online steps among them."""

    def __init__(self, logged: Objective[Any]) -> None:
        online = Sampled(
            logged.work, logged.settings, logged.learner, logged.encoder, logged.gradient
        )
        self.objectives = [logged, online]
        steps = [Step(logged, examples) for examples in logged.plan()]
        self.planned = [example for step in steps for example in step.examples]
        self.steps = [step or Step(online, ()) for step in with_rollouts(steps, logged.settings)]


def objective_for(work: Work) -> type[Objective[Any]]:
    """Return the objective whose data this is."""
    if work.action_lists:
        return Exact
    return Sampled if work.recorded else Tapered


def with_rollouts(logged: Sequence[T], settings: JobSettings) -> list[T | None]:
    """Spread online steps, each a None, among the logged steps, up to `training.max_steps`."""
    mode = settings.training.mode
    cap = settings.training.max_steps
    if mode == "online":
        return [None] * cap
    ratio = settings.online.hybrid_ratio if mode == "hybrid" else 0
    steps: list[T | None] = []
    for done, step in enumerate(logged, 1):
        steps.append(step)
        steps += [None] * (min(int(done / (1 - ratio) + 1e-9), cap) - len(steps))
    return steps[:cap]
