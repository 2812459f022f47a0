"""The page Now: what is live, what the loop waits for, and how fresh the data is."""

from collections import Counter
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

from fastapi import APIRouter, Response

from babylon_rl.console.pages import PageSettings, PageStore, render
from babylon_rl.console.versions import Serving, serving
from babylon_rl.console.week import read_changes, undone_versions
from babylon_rl.pipeline.status import training_funnel
from babylon_rl.settings import Settings
from babylon_rl.store.database import Store
from babylon_rl.store.deployments import Deployment, current_routes, live_in
from babylon_rl.store.hour_totals import hourly_counts
from babylon_rl.store.run_history import StoredResult, latest_results, list_runs
from babylon_rl.store.shadows import current_shadows
from babylon_rl.store.states import WAITING, Standing, read_standings
from babylon_rl.store.training_pool import newest_start

router = APIRouter()
_HOURS_SHOWN = 24
_LATEST_SHOWN = 5


@dataclass(frozen=True)
class ArchetypeNow:
    """What serves an archetype's agents, and what is to come."""

    name: str
    route: Deployment | None
    live: Serving | None
    canary: Serving | None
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
        counts = await hourly_counts(db, hours[0])
    arrivals = {hour: counts.get(hour, Counter()) for hour in hours}
    first = settings.for_archetype(settings.training.archetypes_in_turn[0])
    stale_after = timedelta(hours=settings.alerts.stale_hours)
    return render(
        "now",
        settings,
        archetypes=await _archetypes(store, settings),
        runs=await list_runs(store, limit=_LATEST_SHOWN),
        newest=newest,
        is_stale=newest is not None and present - newest > stale_after,
        changes=(await read_changes(store))[:_LATEST_SHOWN],
        undone=await undone_versions(store),
        funnel=await training_funnel(store, first),
        arrivals={hour: counted["trajectories"] for hour, counted in arrivals.items()},
        day=sum(arrivals.values(), Counter[str]()),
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
        described.append(
            ArchetypeNow(
                name=name,
                route=route,
                live=await serving(store, live) if live else None,
                canary=await serving(store, route.canary) if route and route.canary else None,
                shadow=shadows.get(name),
                waiting=[standing for standing in waiting if standing.archetype == name],
                latest=latest.get(name),
            )
        )
    return described
