"""Taking turns between the processes of one machine."""

import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

from filelock import AsyncFileLock, Timeout

logger = logging.getLogger(__name__)


@asynccontextmanager
async def turn(path: Path) -> AsyncIterator[None]:
    """Wait for the lock. The system frees it when its holder ends, however that happens."""
    lock = AsyncFileLock(path, run_in_executor=False)
    try:
        await lock.acquire(timeout=0)
    except Timeout:
        logger.warning("Waiting for another command in this home to let go of %s.", path.name)
        await lock.acquire()
    try:
        yield
    finally:
        await lock.release()
