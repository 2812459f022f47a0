"""What a training job learns from."""

from pydantic import BaseModel

from babylon_rl.envs.bundles import ReplayBundle
from babylon_rl.training.action_lists import ActionList
from babylon_rl.training.objectives import ObjectiveName
from babylon_rl.training.samples import LoggedReply


class TrainingData(BaseModel):
    """A batch in the form that its objective needs. The other objectives' fields stay empty."""

    objective: ObjectiveName = ObjectiveName.TAPERED
    groups: list[list[list[LoggedReply]]] = []
    """Logged replies, by group and by trajectory."""
    action_lists: list[ActionList] = []
    validation: list[ActionList] = []
    known_markets: list[str] = []
    """Those of its markets that the parent was trained on, which cannot calibrate a forecast."""
    replays: list[ReplayBundle] = []
    """Recorded prompts to sample fresh replies to."""
    validation_replays: list[ReplayBundle] = []
    skipped: dict[str, int] = {}
    """The decisions that the objective cannot use, by cause."""
