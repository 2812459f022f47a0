"""A sample of the game's logs, taken through the real ingest into a store that is thrown away."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from babylon_rl.envs.loading import ReplayLoader
from babylon_rl.envs.replay import ReplayEnv
from babylon_rl.errors import BabylonError
from babylon_rl.ingestion.catalogue import load_trajectories
from babylon_rl.ingestion.ingest import ingest
from babylon_rl.ingestion.listing import is_database
from babylon_rl.ingestion.markets.books import Books, read_books
from babylon_rl.ingestion.reports import IngestReport
from babylon_rl.ingestion.schema import Trajectory
from babylon_rl.ingestion.windows import Window
from babylon_rl.settings import Settings, comma_separated
from babylon_rl.store.database import Store, has_store, open_store
from babylon_rl.store.rejects import example_reasons
from babylon_rl.store.trajectories import holds_any, sample_keys

_TRAJECTORIES = 100


@dataclass(frozen=True)
class LogSample:
    """What ingest and replay made of a sample of the logs."""

    accepted: int
    rejected: Counter[str]
    """By code."""
    reasons: dict[str, str]
    """For each code, the reason that one record was given, with its remedy."""
    trajectories: list[Trajectory]
    decisions: list[ReplayEnv]
    books: Books
    of_another_kind: int
    """How many of the trajectories are real in a home of simulated ones, or the reverse."""
    venues: list[str]
    """The user's own."""


async def sample_logs(settings: Settings, sources: Sequence[str]) -> LogSample:
    """Read what `ingest` would. The sources are only read, and so is the user's store."""
    # Databases go last, so that their market rows are read for the hours of the files too.
    sources = sorted(sources or comma_separated(settings.sources), key=is_database)
    with TemporaryDirectory() as scratch:
        apart = settings.model_copy(update={"home": Path(scratch), "store_url": None})
        async with open_store(apart) as store:
            report = await ingest(store, apart, sources, skip=[settings.home], sample=_TRAJECTORIES)
            return await _read_back(store, apart, report, await _kinds_held(settings))


async def _kinds_held(settings: Settings) -> list[bool]:
    """List the values of `is_simulated` to which the user's home keeps, if it keeps to any."""
    if settings.ingest.mix_simulated or not has_store(settings):
        return []
    store = Store(settings.home, settings.store_url, settings.lease_seconds)
    try:
        async with store.read() as db:
            return [kind for kind in (False, True) if await holds_any(db, simulated=kind)]
    except BabylonError:  # It has no tables yet, or the check of the store says what is wrong.
        return []
    finally:
        await store.close()


async def _read_back(
    store: Store, settings: Settings, report: IngestReport, kinds: list[bool]
) -> LogSample:
    windows = defaultdict[Window | None, dict[str, Trajectory]](dict)
    loader = ReplayLoader(settings.rewards, settings.rules, settings.ingest)
    decisions = []
    async with store.read() as db:
        books = await read_books(db, settings.rules)
        by_code = await example_reasons(db)
        loaded = await load_trajectories(db, await sample_keys(db, _TRAJECTORIES))
        for key, trajectory in loaded.items():
            window = Window.containing(trajectory.hour) if trajectory.hour else None
            windows[window][key] = trajectory
        for window, members in windows.items():
            for envs in (await loader.load(db, members, window)).values():
                decisions += envs
    sampled = list(loaded.values())
    others = sum(one.is_simulated not in kinds for one in sampled) if kinds else 0
    found = (sampled, decisions, books, others, comma_separated(settings.rules.venues))
    return LogSample(report.accepted, report.reasons, by_code, *found)
