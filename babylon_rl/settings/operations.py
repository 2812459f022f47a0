"""The settings of running unattended."""

from typing import Annotated

from pydantic import Field, PositiveFloat, PositiveInt

from babylon_rl.settings.fields import Section

Days = Annotated[float, Field(ge=0, le=100_000)]


class RetentionSettings(Section):
    """These say how long things are kept before they are [pruned](operating.md#pruning)."""

    checkpoint_days: Days = 3
    """How long the checkpoints of an unfinished training are kept."""
    adapter_days: Days = 14
    """How long an adapter is kept if it did not pass and was never deployed."""
    log_days: Days = 30
    """How long training logs, reports and the records of runs are kept."""
    trajectory_days: Annotated[float, Field(ge=7, le=100_000)] | None = None
    """How long a trajectory is kept after its hour, unless it was chosen for training. Market rows
    go at the same age. By default both are kept for ever."""
    archive_days: Days | None = None
    """How long an archive is kept after the start of its window. By default it is kept for ever."""


class AlertSettings(Section):
    """These say when [alerts](operating.md#alerts) are posted to `webhook_url`."""

    rejections: PositiveInt = 3
    """An alert is sent each time that the gate has rejected this many more versions in a row."""
    stale_hours: PositiveFloat = 3
    """An alert is sent when the newest trajectory is older than this."""
