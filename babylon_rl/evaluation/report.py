"""One self-contained HTML page that says what a run decided, and why."""

from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from sqlalchemy import func, select

from babylon_rl.evaluation import charts
from babylon_rl.evaluation.history import evaluation_result
from babylon_rl.game.causes import describe
from babylon_rl.store.database import Store
from babylon_rl.store.runs import RunResult
from babylon_rl.store.tables import inputs, scores, trajectories
from babylon_rl.store.versions import ModelVersion, get_version, list_versions

_VERSIONS_SHOWN = 24
_CURVES = {
    "Expected reward: held out blue, trained red": ["validation_reward", "expected_reward"],
    "Loss": ["loss"],
    "Log-probability: good blue, bad red": ["logprob_good", "logprob_bad"],
    "Gradient norm": ["grad_norm"],
    "Entropy": ["entropy"],
    "Drift from the start": ["drift"],
    "Learning rate": ["learning_rate"],
    "Online reward": ["reward"],
}


def player_names(evidence: str, version: str | None, incumbent: str | None) -> dict[str, str]:
    """In the order in which they are shown. Until one of ours is live, the incumbent is a twin."""
    names = {
        "nothing": "Doing nothing",
        "random": "Trading at random",
        "base": "Base model",
        "incumbent": f"Live model {incumbent}" if incumbent else "Base model",
        "scripted": "Recorded replies" if evidence == "replay" else "Scripted agents",
        "candidate": f"Trained model {version}",
        "oracle": "Oracle",
    }
    if evidence == "replay" and not incumbent:
        names["incumbent"] = names.pop("scripted")
    return names


async def funnel(store: Store, model: ModelVersion | None) -> dict[str, int]:
    """The first four count everything in the store, and the last two this run's batch."""
    counts = {
        "Records found": select(func.coalesce(func.sum(inputs.c.records), 0)),
        "Trajectories accepted": select(func.count()).select_from(trajectories),
        "Given a reward": select(func.count(scores.c.reward)),
        "In groups with signal": select(func.count(scores.c.advantage)),
    }
    async with store.read() as db:
        found = {name: int(await db.scalar(query) or 0) for name, query in counts.items()}
    if model:
        found["Trajectories trained on"] = model.trajectories
        found["Samples trained on"] = model.metrics["samples"]["kept"]
    return found


async def write_run_report(store: Store, run: RunResult, name: str) -> dict[str, int]:
    """Notes the page's path in `run`, and returns the funnel."""
    run.report_path = str(path := store.home / "reports" / f"{name}.html")
    model = await get_version(store, run.version) if run.version else None
    lineage = []
    page = {}
    if model and model.benchmark:
        result = await evaluation_result(store, model.benchmark["evaluation"])
        names = player_names(result["evidence"], run.version, run.incumbent_version)
        page = _match(result, names, ["candidate", "incumbent"]) | {"curves": _curves(model)}
        page["warnings"] = model.warnings
        lineage = [model]
        while lineage[-1].parent and len(lineage) < _VERSIONS_SHOWN:
            lineage.append(await get_version(store, lineage[-1].parent))
    archetype = model.archetype if model else None
    history = [
        (one, one.benchmark["summary"]["candidate"])
        for one in await list_versions(store, archetype=archetype, last=_VERSIONS_SHOWN)
        if one.benchmark
    ]
    ends = [own["pnl"] + side * (own["margin"] or 0) for _, own in history for side in (-1, 1)]
    _write(
        path,
        title=" ".join(filter(None, [run.version, run.outcome.replace("_", " ")])),
        outcome=run.outcome,
        reason=f"{run.reason} {run.live_version or 'The base model'} is live.",
        funnel=(counts := await funnel(store, model)),
        lineage=lineage,
        history=history,
        history_x=charts.Scale.over([0, *ends], 400),
        **page,
    )
    return counts


def comparison_names(result: dict[str, Any]) -> dict[str, str]:
    own = {seat: result[seat] for seat in ("model", "model_a", "model_b") if seat in result}
    return player_names(result["evidence"], None, "absent") | own


def write_comparison_report(path: Path, result: dict[str, Any]) -> None:
    names = comparison_names(result)
    pair = ["model", "nothing"] if "model" in result else ["model_b", "model_a"]
    title = f"{names[pair[0]]} against {names[pair[1]]}"
    _write(path, title=title, outcome="", reason=result["reason"], **_match(result, names, pair))


def _match(result: dict[str, Any], names: dict[str, str], pair: list[str]) -> dict[str, Any]:
    mean = result["gain"]["mean"]
    margin = result["gain"]["margin"] or 0
    return {
        "result": result,
        "warnings": result.get("warnings", []),
        "names": {seat: name for seat, name in names.items() if seat in result["summary"]},
        "pair": pair,
        "histogram": charts.histogram(
            result["differences"], [0, mean - margin, mean + margin], 900
        ),
    }


def _curves(model: ModelVersion) -> dict[str, charts.Lines]:
    steps = model.metrics["curve"]
    drawn = {
        title: charts.lines(
            *(
                [(one["step"], one[key]) for one in steps if one.get(key) is not None]
                for key in keys
            )
        )
        for title, keys in _CURVES.items()
    }
    return {title: chart for title, chart in drawn.items() if chart}


def _write(path: Path, **page: Any) -> None:
    environment = Environment(
        loader=PackageLoader(__package__, "."), autoescape=True, undefined=StrictUndefined
    )
    environment.filters |= {
        "figure": lambda value: "-" if value is None else f"{value:,.2f}",
        "causes": describe,
        "share": lambda value: "-" if value is None else f"{value:.0%}",
    }
    absent = dict.fromkeys(("result", "funnel", "curves", "lineage", "history", "warnings"))
    html = environment.get_template("report.html").render(absent | page, written=datetime.now(UTC))
    path.parent.mkdir(exist_ok=True)
    path.write_text(html, encoding="utf-8", errors="replace")
