"""The page Data: what became of the trajectories, and what a week's decisions were like."""

from collections import Counter
from dataclasses import dataclass
from datetime import date, datetime

from fastapi import APIRouter, Response

from babylon_rl.console.pages import PageSettings, PageStore, Until, Week, render, today
from babylon_rl.ingestion.refusals import SETTING_BEHIND
from babylon_rl.pipeline.status import training_funnel
from babylon_rl.store.database import Connection
from babylon_rl.store.rejects import rejects_by_code
from babylon_rl.store.training_pool import newest_start
from babylon_rl.store.window_stats import (
    CountedWindow,
    add_stats,
    counted_windows,
    uncounted_trajectories,
)

router = APIRouter()
_BINS = 20


@dataclass(frozen=True)
class Lengths:
    """The lengths of some prompts, in characters."""

    quantiles: dict[str, int]
    bins: dict[int, int]
    """How many prompts fall in each bin, by its lower edge."""


@router.get("/data")
async def data(store: PageStore, settings: PageSettings, until: Until = None) -> Response:
    """Show what became of the data."""
    async with store.read() as db:
        week, windows = await week_of_data(db, until, await newest_start(db))
        rejects = await rejects_by_code(db)
    stats, archetypes = add_stats(windows), settings.training.archetypes_in_turn
    return render(
        "data",
        settings,
        week=week,
        until=until,
        stats=stats,
        uncounted=uncounted_trajectories(windows),
        accepted=sum(window.trajectories for window in windows),
        funnels={
            name: await training_funnel(store, settings.for_archetype(name)) for name in archetypes
        },
        rejects=rejects,
        setting_behind=SETTING_BEHIND,
        lengths=_lengths(stats.prompt_chars),
    )


async def week_of_data(
    db: Connection, until: date | None, newest: datetime | None
) -> tuple[Week, list[CountedWindow]]:
    """Return the week that is named, or else that of the newest data, with its windows.

    Trajectories that have no time are counted with the newest week.
    """
    newest_day = min(newest.date(), today()) if newest else today()
    week = Week(until or newest_day)
    return week, await counted_windows(db, week.span, with_timeless=week.last_day >= newest_day)


def _lengths(counts: Counter[int]) -> Lengths | None:
    if not counts:
        return None
    shares = {"Shortest": 0, "Median": 0.5, "95th percentile": 0.95, "Longest": 1}
    quantiles: dict[str, int] = {}
    seen = 0
    for length, count in sorted(counts.items()):
        seen += count
        for name, share in shares.items():
            if seen >= share * counts.total():
                quantiles.setdefault(name, length)
    # Lengths are rounded to two figures, so a bin is a whole number of the coarsest of those steps.
    shortest, longest = min(counts), max(counts)
    step = 10 ** max(len(str(longest)) - 2, 0)
    width = step * ((longest - shortest) // (step * _BINS) + 1)
    bins = dict.fromkeys(range(shortest // width * width, longest + 1, width), 0)
    for length, count in counts.items():
        bins[length // width * width] += count
    return Lengths(quantiles, bins)
