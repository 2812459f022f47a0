"""The settings of running unattended."""

from typing import Annotated

from pydantic import Field

from babylon_rl.settings.fields import Section

Days = Annotated[float, Field(ge=0, le=100_000)]


class RetentionSettings(Section):
    checkpoint_days: Days = 3
    adapter_days: Days = 14
    log_days: Days = 30
