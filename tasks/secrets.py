"""A run's settings, with the secrets that its environment lacks taken from Prefect's blocks."""

import json
import os
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from prefect.blocks.system import Secret
from prefect.runtime import deployment

from babylon_rl.settings import ENV_PREFIX, SECRETS, Settings, load_settings

_OF_LIBRARIES = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "HF_TOKEN", "WANDB_API_KEY")


async def resolve_settings(
    overrides: Mapping[str, Any] | None, profile: str | None = None
) -> Settings:
    """Return a run's settings, with any missing secrets taken from Prefect's blocks.

    Only a deployment's run reads blocks, so that a trial or a demo cannot reach production.
    """
    chosen = {**(overrides or {}), **({"profile": profile} if profile else {})}
    if deployment.id:
        known = load_settings(chosen)
        lacking = {ENV_PREFIX + name.upper() for name in SECRETS if not getattr(known, name)}
        for variable in lacking | {name for name in _OF_LIBRARIES if not os.getenv(name)}:
            name = "babylon-rl-" + variable.removeprefix(ENV_PREFIX).lower().replace("_", "-")
            with suppress(ValueError):  # There is no such block.
                block: Secret[Any] = await Secret.aload(name)
                value = block.get()  # It decodes whatever reads as JSON.
                os.environ[variable] = value if isinstance(value, str) else json.dumps(value)
    return load_settings(chosen)
