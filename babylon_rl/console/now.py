"""The page Now: what is live, what the loop waits for, and how fresh the data is."""

from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

from fastapi import APIRouter, Response

from babylon_rl.console.pages import PageSettings, PageStore, render
from babylon_rl.settings import Settings
from babylon_rl.store.database import Store
from babylon_rl.store.deployments import Deployment, current_routes, live_in
from babylon_rl.store.run_history import StoredResult, latest_results, list_runs
from babylon_rl.store.shadows import current_shadows
from babylon_rl.store.states import WAITING, Standing, read_standings
from babylon_rl.store.training_pool import newest_start
from babylon_rl.store.versions import ModelVersion, get_version
from babylon_rl.store.watches import Watch, read_watch
from babylon_rl.store.window_stats import add_stats, counted_windows, grouped_trajectories

router = APIRouter()
_HOURS_SHOWN = 24
_RUNS_SHOWN = 5


@dataclass(frozen=True)
class ArchetypeNow:
    """What serves an archetype's agents, and what is to come."""

    name: str
    live: ModelVersion | None
    route: Deployment | None
    live_watch: Watch | None
    canary_watch: Watch | None
    shadow: str | None
    waiting: list[Standing]
    latest: StoredResult | None
    """What the loop last concluded. Working that out afresh would read every score."""


@router.get("/")
async def now(store: PageStore, settings: PageSettings) -> Response:
    """Show where things stand."""
    present = datetime.now(UTC)
    this_hour = present.replace(minute=0, second=0, microsecond=0)
    hours = [this_hour - timedelta(hours=back) for back in reversed(range(_HOURS_SHOWN))]
    async with store.read() as db:
        newest = await newest_start(db)
        total = await grouped_trajectories(db)
        windows = await counted_windows(db, (hours[0], present))
    arrivals = {window.start: window.trajectories for window in windows}
    stale_after = timedelta(hours=settings.alerts.stale_hours)
    return render(
        "now",
        archetypes=await _archetypes(store, settings),
        runs=await list_runs(store, limit=_RUNS_SHOWN),
        newest=newest,
        is_stale=newest is not None and present - newest > stale_after,
        total=total,
        arrivals={hour: arrivals.get(hour, 0) for hour in hours},
        stats=add_stats(windows),
    )


async def _archetypes(store: Store, settings: Settings) -> list[ArchetypeNow]:
    """Describe the archetypes that the settings name, and any other that the store knows of."""
    routes, latest = await current_routes(store), await latest_results(store)
    shadows = {shadow.archetype: shadow.version for shadow in await current_shadows(store)}
    async with store.read() as db:
        waiting = await read_standings(db, states=WAITING)
    others = {*routes, *latest, *(standing.archetype for standing in waiting)}
    described = []
    for name in dict.fromkeys([*settings.training.archetypes_in_turn, *sorted(others)]):
        route, live = routes.get(name), live_in(routes, name)
        async with store.read() as db:
            live_watch = await read_watch(db, live) if live else None
            canary_watch = await read_watch(db, route.canary) if route and route.canary else None
        described.append(
            ArchetypeNow(
                name=name,
                live=await get_version(store, live) if live else None,
                route=route,
                live_watch=live_watch,
                canary_watch=canary_watch,
                shadow=shadows.get(name),
                waiting=[standing for standing in waiting if standing.archetype == name],
                latest=latest.get(name),
            )
        )
    return described
