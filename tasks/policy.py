"""What the tasks have in common.

No task uses Prefect's cache. Each reads or changes the store, which its arguments say nothing
about, so a cached result would be stale. Each asks the store instead what is left to do.
"""

import asyncio
from collections.abc import AsyncIterator, Iterable, Mapping
from contextlib import asynccontextmanager, suppress
from typing import Any

import httpx
from prefect import State, Task
from prefect.artifacts import (
    acreate_progress_artifact,
    acreate_table_artifact,
    aupdate_progress_artifact,
)
from prefect.client.schemas.objects import TaskRun

from babylon_rl.errors import BabylonError, UnavailableError
from babylon_rl.progress import reporting_to

MINUTE = 60
HOUR = 60 * MINUTE


def may_pass(task: Task[..., Any], task_run: TaskRun, state: State[Any]) -> bool:
    """Retry a passing fault. A wrong setting or a diverged run would only fail the same way."""
    error = state.data
    return isinstance(error, UnavailableError) or not isinstance(error, BabylonError | TimeoutError)


@asynccontextmanager
async def progress_artifact(key: str, label: str) -> AsyncIterator[None]:
    """Show how far the loop with this label has come. The work never waits for Prefect."""
    artifact, shares = await acreate_progress_artifact(0.0, key=key, description=label), [0.0]

    def note(reported: str, done: int, total: int) -> None:
        if reported == label:
            shares[0] = 100 * done / total

    async def show() -> None:
        with suppress(httpx.HTTPError):
            await aupdate_progress_artifact(artifact, shares[0])

    async def keep_showing() -> None:
        while True:
            await asyncio.sleep(5)
            await show()

    showing = asyncio.create_task(keep_showing())
    try:
        with reporting_to(note):
            yield
    finally:
        showing.cancel()
    await show()


async def publish(key: str, description: str, rows: Iterable[Mapping[str, Any]]) -> None:
    await acreate_table_artifact([dict(row) for row in rows], key=key, description=description)
