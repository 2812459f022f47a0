"""The page The week: each run and its outcome, and the agents' P&L by version."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from datetime import datetime, timedelta

from fastapi import APIRouter, HTTPException, Response

from babylon_rl.console.pages import PageStore, render
from babylon_rl.console.period import Until, Week, today
from babylon_rl.evaluation.charts import Plot, plot
from babylon_rl.ingestion.values import storable
from babylon_rl.ingestion.windows import Window
from babylon_rl.settings import dotted_settings
from babylon_rl.store.deployments import deployment_history
from babylon_rl.store.run_history import ListedRun, list_runs, run_settings, waits_during
from babylon_rl.store.runs import NOT_READY
from babylon_rl.store.training_pool import newest_start
from babylon_rl.store.versions import Verdict
from babylon_rl.store.window_stats import (
    CountedWindow,
    add_stats,
    counted_windows,
    uncounted_trajectories,
)

router = APIRouter()


@router.get("/week")
async def week(store: PageStore, until: Until = None) -> Response:
    """Show the seven days that end today, or on the day that is named."""
    period = Week(until or today())
    start, end = period.span
    runs = await list_runs(store, span=period.span)
    waits = await waits_during(store, period.span)
    changes = [
        event for event in await deployment_history(store) if start <= event.created_at < end
    ]
    async with store.read() as db:
        windows = await counted_windows(db, period.span)
        newest = await newest_start(db)
    return render(
        "week",
        week=period,
        runs=runs,
        outcomes=_count_outcomes(runs),
        calendar={day: [day + timedelta(hours=hour) for hour in range(24)] for day in period.days},
        run_at=_run_of_each_hour(runs),
        wait_at={Window.containing(wait.created_at).start: wait for wait in waits},
        changes=changes,
        stats=add_stats(windows),
        uncounted=uncounted_trajectories(windows),
        chart=_pnl_chart(windows, period),
        newest=newest,
    )


@router.get("/runs/{run_id}")
async def run(store: PageStore, run_id: str) -> Response:
    """Show one run. Prefect links here."""
    found = await list_runs(store, run_id=storable(run_id))
    if not found:
        raise HTTPException(404, "There is no such run. Runs are kept for retention.log_days.")
    settings = dotted_settings(await run_settings(store, found[0].id))
    return render("run", run=found[0], settings=settings)


def _count_outcomes(runs: Sequence[ListedRun]) -> Counter[str]:
    """Count the versions with each verdict, and the runs that failed.

    A run may judge several versions, and a version may pass in one run and go live in the next.
    """
    verdicts = {(found.version, found.outcome) for run in runs for found in run.results}
    others = [run.outcome for run in runs if run.outcome == "failed" or not run.results]
    return Counter([*(outcome for _, outcome in verdicts), *others])


def _run_of_each_hour(runs: Sequence[ListedRun]) -> dict[datetime, ListedRun]:
    """Choose for each hour its last run, preferring a promotion, and then any that had work."""
    news = {NOT_READY: 0, Verdict.PROMOTED.value: 2}
    least_first = sorted(runs, key=lambda run: (news.get(run.outcome, 1), run.created_at))
    return {Window.containing(run.created_at).start: run for run in least_first}


def _pnl_chart(windows: Sequence[CountedWindow], period: Week) -> Plot | None:
    """Chart each version's running total, from nothing when it began to serve."""
    totals = defaultdict[str, list[tuple[float, float]]](list)
    for window in reversed(windows):
        if not (window.stats and window.span):
            continue
        opens, closes = (min(time, period.span[1]).timestamp() for time in window.span)
        for version, pnl in window.stats.pnl.items():
            line = totals[version]
            before = line[-1][1] if line else 0.0
            if not line or line[-1][0] < opens:
                line.append((opens, before))
            line.append((closes, before + pnl))
    noons = {(day + timedelta(hours=12)).timestamp(): f"{day:%a}" for day in period.days}
    return plot(totals, (period.span[0].timestamp(), period.span[1].timestamp()), noons)
