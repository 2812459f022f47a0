"""Benchmarks and A/B tests that an operator asks for. They spend no error budget."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic_core import to_json

from babylon_rl.errors import SettingsError, SourceError
from babylon_rl.evaluation.betting import bet_on, p_value, p_value_against
from babylon_rl.evaluation.causes import unreadable_layout
from babylon_rl.evaluation.eval_run import EvalRun
from babylon_rl.evaluation.players import Model, open_model_pool
from babylon_rl.evaluation.report import write_comparison_report
from babylon_rl.evaluation.results import build_result
from babylon_rl.pipeline.evidence import gather_evidence
from babylon_rl.progress import in_thread
from babylon_rl.settings import Settings
from babylon_rl.store.database import Store
from babylon_rl.store.deployments import live_version
from babylon_rl.store.eval_results import BettingRecord, EvalResult
from babylon_rl.store.evaluations import open_evaluation, save_result
from babylon_rl.store.versions import list_versions

_ALPHA_FOR_EACH_SIDE = 0.025


@dataclass(frozen=True)
class _Comparison:
    kind: str
    id: int
    models: Mapping[str, str]
    """Each model's name, by its key in the result."""
    result: EvalResult
    test: BettingRecord
    """The test of the first model against its rival."""
    folder: Path


async def benchmark_model(
    store: Store, settings: Settings, model: str | None = None, output_dir: Path | None = None
) -> dict[str, Any]:
    """Measure one model, by default the live one, beside doing nothing and trading at random."""
    live = await live_version(store, settings.training.archetype)
    name = model or live or settings.training.base_model
    comparison = await _compare(
        store, settings, "benchmark", {"model": name}, "nothing", output_dir
    )
    pnl = comparison.result.summary["model"].pnl
    reason = f"{name} made {pnl:.2f} per {comparison.result.unit}."
    return await _keep(store, comparison, f"{pnl:+.2f}", {"reason": reason})


async def ab_test(
    store: Store, settings: Settings, model_a: str, model_b: str, output_dir: Path | None = None
) -> dict[str, Any]:
    """Play B against the baseline A. A winner's bankroll must grow significantly more."""
    models = {"model_b": model_b, "model_a": model_a}
    comparison = await _compare(store, settings, "ab-test", models, "model_a", output_dir)
    result, winner = comparison.result, "tie"
    if p_value(comparison.test) <= _ALPHA_FOR_EACH_SIDE:
        winner = "model_b"
    elif p_value_against(comparison.test) <= _ALPHA_FOR_EACH_SIDE:
        winner = "model_a"
    reason = f"{models[winner]} wins." if winner in models else "Neither is shown to be better."
    findings = {
        "num_scenarios": len(result.differences),
        "model_a_wins": sum(difference < 0 for difference in result.differences),
        "model_b_wins": sum(difference > 0 for difference in result.differences),
        "ties": result.differences.count(0),
        "winner": winner,
        "reason": reason,
        "archetype_results": {
            archetype: {
                "a_score": table["model_a"].score,
                "b_score": table["model_b"].score,
                "num_scenarios": table["model_a"].episodes,
            }
            for archetype, table in result.by_archetype.items()
        },
    }
    for side in models:
        figures = result.summary[side]
        findings |= {
            f"{side}_avg_score": figures.score,
            f"{side}_format_rate": figures.readable,
            f"{side}_pnl": figures.pnl,
            f"{side}_pnl_margin": figures.margin,
        }
    return await _keep(store, comparison, winner, findings)


async def _compare(
    store: Store,
    settings: Settings,
    kind: str,
    names: Mapping[str, str],
    rival: str,
    output_dir: Path | None,
) -> _Comparison:
    folder = _output_folder(settings, output_dir)
    versions = await list_versions(store)
    models = {side: Model.named(name, versions) for side, name in names.items()}
    tried = [
        version
        for model in models.values()
        for version in versions
        if version.adapter_path == model.adapter or version.served_name == model.base
    ]
    evaluation = await open_evaluation(store, kind, list(names.values())[::-1])
    evidence = await gather_evidence(store, settings, tried, f"{kind}/{evaluation.id}")
    if not evidence.cases:
        raise SourceError(
            unreadable_layout(evidence.skipped, 0)
            or "No recorded decision that these models did not train on can be settled. Ingest "
            "logs with the game's market tables, or give --evidence scenarios."
        )
    first, test = next(iter(names)), BettingRecord()

    def play_all() -> EvalResult:
        with open_model_pool(settings) as pool:
            players = {side: model.as_served(pool.player(model)) for side, model in models.items()}
            run = EvalRun(evidence, players, risk_aversion=settings.training.risk_aversion)
            while not run.is_over:
                run.play_round()
        result = build_result(run, first, rival)
        for cluster in run.take_closed_clusters():
            bet_on(test, run.gain_in(cluster, first, rival))
        return result

    return _Comparison(kind, evaluation.id, names, await in_thread(play_all), test, folder)


def _output_folder(settings: Settings, output_dir: Path | None) -> Path:
    folder = (output_dir or settings.home / "reports").resolve()
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise SettingsError(
            f"Cannot write to {folder}: {error.strerror}. Choose another --output-dir."
        ) from error
    return folder


async def _keep(
    store: Store, comparison: _Comparison, outcome: str, findings: Mapping[str, Any]
) -> dict[str, Any]:
    """Store the result with its findings, write its two files, and return it as JSON."""
    result_path = comparison.folder / f"{comparison.kind}-{comparison.id}.json"
    report_path = result_path.with_suffix(".html")
    paths = {"result_path": str(result_path), "report_path": str(report_path)}
    result = comparison.result.model_copy(update={**comparison.models, **findings, **paths})
    await save_result(store, comparison.id, result, outcome)
    written = result.model_dump(mode="json", exclude={"trial", "ruling"})
    result_path.write_bytes(to_json(written, indent=2))
    write_comparison_report(report_path, result, comparison.models, findings["reason"])
    return written
