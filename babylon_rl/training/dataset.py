"""What a training job learns from."""

from pydantic import BaseModel

from babylon_rl.training.action_lists import ActionList
from babylon_rl.training.objectives import Objective
from babylon_rl.training.samples import LoggedReply


class TrainingData(BaseModel):
    objective: Objective = Objective.TAPERED
    groups: list[list[list[LoggedReply]]] = []
    """Logged replies, by group and by trajectory."""
    action_lists: list[ActionList] = []
    validation: list[ActionList] = []
    skipped: dict[str, int] = {}
    """The decisions that the objective cannot use, by cause."""
