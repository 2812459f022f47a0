import pytest

from babylon_rl.ingestion.catalogue import list_rejects, list_trajectories
from babylon_rl.ingestion.ingest import ingest


class Intake:
    def __init__(self, store, configure, logs):
        self.store, self.configure, self.logs = store, configure, logs

    async def __call__(self, *sources, **rules):
        settings = self.configure({f"ingest.{name}": value for name, value in rules.items()})
        return await ingest(self.store, settings, sources or [self.logs])

    async def listed(self, field="trajectory_id"):
        rows = list_trajectories(self.store, self.configure().windows)
        return [row[field] async for row in rows]

    async def rejects(self):
        return await list_rejects(self.store)


@pytest.fixture
def intake(store, configure, logs):
    return Intake(store, configure, logs)
