"""What the tasks have in common.

No task uses Prefect's cache. Each reads or changes the store, which its arguments say nothing
about, so a cached result would be stale. Each asks the store instead what is left to do.
"""

from collections.abc import Iterable, Mapping
from typing import Any

from prefect import State, Task
from prefect.artifacts import acreate_table_artifact
from prefect.client.schemas.objects import TaskRun

from babylon_rl.errors import BabylonError, UnavailableError

MINUTE = 60
HOUR = 60 * MINUTE


def may_pass(task: Task[..., Any], task_run: TaskRun, state: State[Any]) -> bool:
    """Retry a passing fault. A wrong setting or a diverged run would only fail the same way."""
    error = state.data
    return isinstance(error, UnavailableError) or not isinstance(error, BabylonError | TimeoutError)


async def publish(key: str, description: str, rows: Iterable[Mapping[str, Any]]) -> None:
    await acreate_table_artifact([dict(row) for row in rows], key=key, description=description)
