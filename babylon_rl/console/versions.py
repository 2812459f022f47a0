"""The pages Versions: the list, one version, two side by side, and the reports."""

from collections.abc import Mapping, Sequence
from typing import Annotated

from fastapi import APIRouter, HTTPException, Path, Response

from babylon_rl.console.pages import HEADERS, PageStore, render
from babylon_rl.console.plots import Plot, Points, plot
from babylon_rl.evaluation.report import player_names
from babylon_rl.ingestion.values import storable
from babylon_rl.pipeline.inspection import (
    VersionFigures,
    compare_versions,
    differing_settings,
    version_details,
)
from babylon_rl.settings import dotted_settings
from babylon_rl.store.versions import ModelVersion, get_version, list_versions

router = APIRouter()
_PAGE_SIZE = 30
_SETTINGS_AS_COLUMNS = 2
_CURVES = {
    "validation_reward": "Reward on held-out markets",
    "expected_reward": "Reward on trained markets",
    "reward": "Reward of fresh replies",
    "loss": "Loss",
    "entropy": "Entropy",
    "grad_norm": "Gradient norm",
    "drift": "Drift from the start",
    "learning_rate": "Learning rate",
}


@router.get("/versions")
async def versions(store: PageStore, up_to: str = "") -> Response:
    """List the newest versions, or those up to the one that is named."""
    time = (await get_version(store, storable(up_to))).created_at if up_to else None
    found = (await list_versions(store, up_to=time, last=_PAGE_SIZE + 1))[::-1]
    models = found[:_PAGE_SIZE]
    varied = [
        (name.removeprefix("training."), values)
        for name, values in differing_settings(models).items()
        if name.startswith("training.") and not name.startswith("training.archetype")
    ]
    varied.sort(key=lambda setting: -len(set(map(str, setting[1]))))
    return render(
        "versions",
        rows=[(model, VersionFigures.of(model)) for model in models],
        varied=dict(varied[:_SETTINGS_AS_COLUMNS]),
        older=found[-1].version if len(found) > _PAGE_SIZE else None,
        up_to=up_to,
    )


@router.get("/versions/{name}")
async def version(store: PageStore, name: str) -> Response:
    """Show one version."""
    model = await version_details(store, storable(name))
    trial, players = model.benchmark, {}
    if trial:
        names = player_names(trial["evidence"], model.version, trial["incumbent_version"])
        summary = trial["summary"]
        players = {label: summary[player] for player, label in names.items() if player in summary}
    return render(
        "version",
        model=model,
        players=players,
        curves=_curves([model]),
        settings=dotted_settings(model.settings),
    )


@router.get("/compare")
async def compare(store: PageStore, a: str, b: str) -> Response:
    """Show two versions side by side."""
    models = [await get_version(store, storable(name)) for name in (a, b)]
    return render("compare", models=models, diff=compare_versions(*models), curves=_curves(models))


@router.get("/reports/{name}")
async def report(
    store: PageStore, name: Annotated[str, Path(pattern=r"^[\w.-]+\.html$")]
) -> Response:
    """Serve a report from the home, as the run wrote it."""
    try:
        page = (store.home / "reports" / name).read_bytes()
    except OSError:
        raise HTTPException(
            404, "That report is not in this home. Reports are kept for retention.log_days."
        ) from None
    return Response(page, media_type="text/html", headers=HEADERS)


def _curves(models: Sequence[ModelVersion]) -> Mapping[str, Plot]:
    """Chart each metric that was recorded, with a line for each version."""
    plots = {
        title: plot({model.version: _points(model, metric) for model in models})
        for metric, title in _CURVES.items()
    }
    return {title: chart for title, chart in plots.items() if chart}


def _points(model: ModelVersion, metric: str) -> Points:
    steps = enumerate(model.metrics.get("curve", []), 1)
    return [(number, step[metric]) for number, step in steps if step.get(metric) is not None]
