"""The pages Versions: the list, one version, two side by side, and the reports."""

from typing import Annotated

from fastapi import APIRouter, HTTPException, Path, Response

from babylon_rl.console.pages import HEADERS, PageStore, render
from babylon_rl.evaluation.charts import training_curves
from babylon_rl.evaluation.report import trial_players
from babylon_rl.ingestion.values import storable
from babylon_rl.pipeline.inspection import (
    VersionFigures,
    compare_versions,
    differing_settings,
    version_details,
)
from babylon_rl.settings import dotted_settings
from babylon_rl.store.versions import get_version, list_versions

router = APIRouter()
_PAGE_SIZE = 30
_SETTINGS_AS_COLUMNS = 2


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
    return render(
        "version",
        model=model,
        players=trial_players(model),
        curves=training_curves([model]),
        settings=dotted_settings(model.settings),
    )


@router.get("/compare")
async def compare(store: PageStore, a: str, b: str) -> Response:
    """Show two versions side by side."""
    models = [await get_version(store, storable(name)) for name in (a, b)]
    return render(
        "compare", models=models, diff=compare_versions(*models), curves=training_curves(models)
    )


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
