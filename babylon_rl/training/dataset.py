"""What a training job learns from."""

from pydantic import BaseModel

from babylon_rl.envs.bundles import ReplayBundle
from babylon_rl.training.action_lists import ActionList
from babylon_rl.training.objectives import Objective
from babylon_rl.training.samples import LoggedReply


class TrainingData(BaseModel):
    """A batch in the form that its objective needs. The other objectives' fields stay empty."""

    objective: Objective = Objective.TAPERED
    groups: list[list[list[LoggedReply]]] = []
    """Logged replies, by group and by trajectory."""
    action_lists: list[ActionList] = []
    validation: list[ActionList] = []
    replays: list[ReplayBundle] = []
    """Recorded prompts to sample fresh replies to."""
    validation_replays: list[ReplayBundle] = []
    skipped: dict[str, int] = {}
    """The decisions that the objective cannot use, by cause."""
