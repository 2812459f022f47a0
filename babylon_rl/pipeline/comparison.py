"""Benchmarks and A/B tests that an operator asks for. They spend no error budget."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic_core import to_json

from babylon_rl.errors import SettingsError, SourceError
from babylon_rl.evaluation import history
from babylon_rl.evaluation.causes import unreadable_layout
from babylon_rl.evaluation.eval_run import EvalRun
from babylon_rl.evaluation.players import Model, open_model_pool
from babylon_rl.evaluation.report import write_comparison_report
from babylon_rl.evaluation.statistics import p_value
from babylon_rl.pipeline.evidence import gather_evidence
from babylon_rl.progress import in_thread
from babylon_rl.settings import Settings
from babylon_rl.store.database import Store
from babylon_rl.store.deployments import live_version
from babylon_rl.store.versions import list_versions

_LEVEL = 0.025
"""For each side."""


async def benchmark_model(
    store: Store, settings: Settings, model: str | None = None, output_dir: Path | None = None
) -> dict[str, Any]:
    """One model beside doing nothing and trading at random. By default, the live one."""
    live = await live_version(store, settings.training.archetype)
    name = model or live or settings.training.base_model
    folder = _folder(settings, output_dir)
    number, result = await _compare(store, settings, "benchmark", {"model": name}, "nothing")
    figures = result["summary"]["model"]
    result["reason"] = f"{name} made {figures['pnl']:.2f} per {result['unit']}."
    return await _keep(
        store, number, "benchmark", {"model": name} | result, f"{figures['pnl']:+.2f}", folder
    )


async def ab_test(
    store: Store, settings: Settings, model_a: str, model_b: str, output_dir: Path | None = None
) -> dict[str, Any]:
    """A is the baseline. A winner needs a paired gain in P&L that is unlikely to be luck."""
    names = {"model_b": model_b, "model_a": model_a}
    folder = _folder(settings, output_dir)
    number, result = await _compare(store, settings, "ab-test", names, "model_a")
    gains = {"model_b": result["differences"], "model_a": [-one for one in result["differences"]]}
    winner = next((side for side, own in gains.items() if p_value(own) <= _LEVEL), "tie")
    result |= names | {
        "num_scenarios": len(gains["model_b"]),
        "ties": gains["model_b"].count(0),
        "winner": winner,
        "reason": f"{names[winner]} wins." if winner in names else "Neither is shown to be better.",
        "archetype_results": {
            archetype: {
                "a_score": table["model_a"]["score"],
                "b_score": table["model_b"]["score"],
                "num_scenarios": table["model_a"]["episodes"],
            }
            for archetype, table in result["by_archetype"].items()
        },
    }
    for side, own in gains.items():
        figures = result["summary"][side]
        result |= {
            f"{side}_avg_score": figures["score"],
            f"{side}_format_rate": figures["readable"],
            f"{side}_wins": sum(gain > 0 for gain in own),
            f"{side}_pnl": figures["pnl"],
            f"{side}_pnl_margin": figures["margin"],
        }
    return await _keep(store, number, "ab-test", result, winner, folder)


async def _compare(
    store: Store, settings: Settings, kind: str, names: Mapping[str, str], rival: str
) -> tuple[int, dict[str, Any]]:
    versions = await list_versions(store)
    models = {seat: Model.named(name, versions) for seat, name in names.items()}
    tried = [
        one
        for model in models.values()
        for one in versions
        if one.adapter_path == model.adapter or one.served_name == model.base
    ]
    number, _ = await history.open_evaluation(store, kind, list(names.values())[::-1])
    evidence = await gather_evidence(store, settings, tried, f"{kind}/{number}")
    if not evidence.cases:
        raise SourceError(
            unreadable_layout(evidence.skipped, 0)
            or "No recorded decision that these models did not train on can be settled. Ingest "
            "logs with the game's market tables and run `babylon-rl score`, or give "
            "--evidence scenarios."
        )

    def run() -> dict[str, Any]:
        with open_model_pool(settings, evidence.form) as lineup:
            match = EvalRun(evidence, {seat: lineup.player(one) for seat, one in models.items()})
            match.play_until(len(evidence.cases))
        return match.result(next(iter(names)), rival)

    return number, await in_thread(run)


def _folder(settings: Settings, output_dir: Path | None) -> Path:
    try:
        (folder := (output_dir or settings.home / "reports").resolve()).mkdir(
            parents=True, exist_ok=True
        )
    except OSError as error:
        raise SettingsError(
            f"Cannot write to {output_dir}: {error.strerror}. Choose another --output-dir."
        ) from error
    return folder


async def _keep(
    store: Store, number: int, kind: str, result: dict[str, Any], outcome: str, folder: Path
) -> dict[str, Any]:
    path = folder / f"{kind}-{number}.json"
    result |= {"result_path": str(path), "report_path": str(path.with_suffix(".html"))}
    await history.close_evaluation(store, number, result=result, outcome=outcome)
    path.write_bytes(to_json(result, indent=2))
    write_comparison_report(path.with_suffix(".html"), result)
    return result
