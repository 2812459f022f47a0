"""Where the package's public names come from. Import them from `babylon_rl`."""

from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager

from babylon_rl.errors import BabylonError as BabylonError
from babylon_rl.ingestion.catalogue import read_trajectories as read_trajectories
from babylon_rl.ingestion.formats import parse_trajectory as parse_trajectory
from babylon_rl.ingestion.ingest import ingest as ingest
from babylon_rl.ingestion.refusals import RecordError as RecordError
from babylon_rl.ingestion.reports import IngestReport as IngestReport
from babylon_rl.ingestion.schema import Action as Action
from babylon_rl.ingestion.schema import EnvironmentState as EnvironmentState
from babylon_rl.ingestion.schema import LLMCall as LLMCall
from babylon_rl.ingestion.schema import MarketOutcome as MarketOutcome
from babylon_rl.ingestion.schema import ProviderAccess as ProviderAccess
from babylon_rl.ingestion.schema import Step as Step
from babylon_rl.ingestion.schema import Trajectory as Trajectory
from babylon_rl.ingestion.schema import WindowStatistics as WindowStatistics
from babylon_rl.ingestion.windows import Window as Window
from babylon_rl.release import deployments
from babylon_rl.settings import DEFAULT_ARCHETYPE
from babylon_rl.settings import Settings as Settings
from babylon_rl.settings import load_settings as load_settings
from babylon_rl.store.database import Store, connected
from babylon_rl.store.deployments import Deployment
from babylon_rl.store.deployments import live_version as live_version


class LibraryStore(Store):
    """A store that remembers its settings, because `deploy` and `rollback` are given none."""

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings.home, settings.store_url, settings.lease_seconds)
        self.opened_with = settings


@asynccontextmanager
async def open_store(settings: Settings) -> AsyncIterator[LibraryStore]:
    """Open the store that the settings name, and bring its schema up to date."""
    async with connected(LibraryStore(settings)) as store:
        yield store


async def deploy(
    store: LibraryStore,
    version: str,
    *,
    force: bool = False,
    reason: str | None = None,
    percent: int | None = None,
    agents: Sequence[str] = (),
) -> Deployment:
    """Make a version live or, given `percent` or `agents`, a canary for some agents.

    A version that did not pass the gate needs `force` and a reason.
    """
    settings = store.opened_with
    return await deployments.deploy(
        store, settings, version, force=force, reason=reason, percent=percent, agents=agents
    )


async def rollback(
    store: LibraryStore,
    reason: str | None = None,
    archetype: str = DEFAULT_ARCHETYPE,
    version: str | None = None,
) -> Deployment:
    """Withdraw the canary, or else undo the last deploy, or return to a `version` that was live."""
    return await deployments.rollback(store, store.opened_with, reason, archetype, version)
