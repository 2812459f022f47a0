"""The page Edge: the last edge report, in pictures."""

import math

from fastapi import APIRouter, Response

from babylon_rl.console.pages import PageSettings, PageStore, render
from babylon_rl.evaluation.charts import Plot, plot
from babylon_rl.store.edge import EdgeReport, last_edge

router = APIRouter()


@router.get("/edge")
async def edge(store: PageStore, settings: PageSettings) -> Response:
    """Show what `babylon-rl edge` last found."""
    async with store.read() as db:
        report = await last_edge(db)
    if report is None:
        return render("edge", settings, report=None)
    quotes = [(100 * band.quoted, 100 * band.came_true) for band in report.numbers.calibration]
    calibration = plot({"Ended on YES": quotes}, (0, 100), guide=[(0, 0), (100, 100)])
    charts = {"calibration": calibration, "capacity": _capacity(report)}
    return render("edge", settings, report=report.model_dump(), **charts)


def _capacity(report: EdgeReport) -> Plot | None:
    """Chart the profit against the logarithm of the money that follows each way of trading."""
    series = {
        payoff.name: [(math.log10(it.staked_per_market), it.profit) for it in payoff.capacity]
        for payoff in (*report.numbers.rules, report.text.paid)
        if payoff and payoff.capacity
    }
    if not series:
        return None
    across = [left for points in series.values() for left, _ in points]
    powers = range(math.floor(min(across)), math.ceil(max(across)) + 1)
    return plot(series, (powers[0], powers[-1]), {power: f"${10**power:,}" for power in powers})
