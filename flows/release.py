"""Changing what agents get, outside the hourly loop."""

from typing import Any

from prefect import flow

from babylon_rl.settings import load_settings
from babylon_rl.tasks.data import ingest, score
from babylon_rl.tasks.release import look_at_canaries


@flow(name="watch", persist_result=False)
async def watch(
    sources: list[str] | None = None, overrides: dict[str, Any] | None = None
) -> list[dict[str, object]]:
    """Compare each canary's agents with the others, and widen it, wait, or roll it back.

    Args:
        sources: Files, folders or `s3://` URLs of logs. With none, DATABASE_URL is read.
        overrides: Settings by dotted name. Secrets belong in the environment, not here.
    """
    settings = load_settings(overrides)
    await ingest(settings, sources or [])
    await score(settings)
    return await look_at_canaries(settings)
