"""One version in full, and two side by side, as `models show`, `models diff` and the console do."""

from datetime import datetime
from pathlib import Path
from typing import Any

from pydantic import BaseModel, Field

from babylon_rl.evaluation.report import differing_settings
from babylon_rl.store.database import Store
from babylon_rl.store.eval_results import GateCheck
from babylon_rl.store.evaluations import evaluation_result
from babylon_rl.store.lineage import Lineage, read_lineage
from babylon_rl.store.run_history import results_of
from babylon_rl.store.version_results import TrialSummary
from babylon_rl.store.versions import ModelVersion, get_version


class VersionFigures(BaseModel):
    """The facts by which versions are told apart. Those of a trial are None until it has one."""

    state: str = Field(title="State")
    verdict: str | None = Field(title="Verdict")
    archetype: str = Field(title="Archetype")
    parent: str = Field(title="Trained from")
    created_at: datetime = Field(title="Trained at")
    trajectories: int = Field(title="Trajectories")
    steps: int | None = Field(title="Steps")
    tokens: int | None = Field(title="Tokens")
    minutes: float | None = Field(title="Minutes of training")
    evidence: str | None = Field(title="Evidence")
    incumbent: str | None = Field(title="Judged against")
    pnl: float | None = Field(title="P&L per market or episode")
    gain: float | None = Field(title="Gain over the incumbent")
    gain_margin: float | None = Field(title="Its 95% margin")
    readable: float | None = Field(title="Share of replies readable")

    @classmethod
    def of(cls, model: ModelVersion) -> "VersionFigures":
        """Gather a version's figures from its metrics and its latest trial."""
        trial, seconds = model.benchmark or {}, model.metrics.get("seconds")
        played, gain = trial.get("summary", {}).get("candidate", {}), trial.get("gain", {})
        return cls(
            state=model.state.value,
            verdict=model.verdict,
            archetype=model.archetype,
            parent=model.parent or "base",
            created_at=model.created_at,
            trajectories=model.trajectories,
            steps=model.metrics.get("steps"),
            tokens=model.metrics.get("tokens"),
            minutes=seconds and seconds / 60,
            evidence=trial.get("evidence"),
            incumbent=_rival(trial) if trial else None,
            pnl=played.get("pnl"),
            gain=gain.get("mean"),
            gain_margin=gain.get("margin"),
            readable=played.get("readable"),
        )

    def titled(self) -> dict[str, Any]:
        """Return the figures under the titles that people see."""
        return {str(VersionFigures.model_fields[name].title): value for name, value in self}


def _rival(trial: TrialSummary) -> str:
    """Name whom a trial's gain is over. With no version live, replay uses the logs' own replies."""
    if trial["incumbent_version"]:
        return str(trial["incumbent_version"])
    return "the recorded replies" if trial["evidence"] == "replay" else "base"


class VersionDetails(Lineage, ModelVersion):
    """A version with its lineage, its figures and the gate's checks."""

    figures: VersionFigures
    checks: list[GateCheck]
    run_id: str | None
    """The run that last judged it, for as long as that run's record is kept."""
    report_path: Path | None
    """Its latest report, unless that has been pruned."""


class VersionDiff(BaseModel):
    """Two versions side by side. Each list has the first one's value and then the second's."""

    versions: list[str]
    figures: list[VersionFigures]
    settings: dict[str, list[Any]]
    """Those that differ, by their dotted names."""


async def version_details(store: Store, version: str) -> VersionDetails:
    """Return all that is known of a version, or raise RegistryError if there is none."""
    model = await get_version(store, version)
    async with store.read() as db:
        lineage = await read_lineage(db, version)
    ruling = None
    if model.benchmark:
        ruling = (await evaluation_result(store, model.benchmark["evaluation"])).ruling
    latest = next(reversed(await results_of(store, version)), None)
    report = store.home / "reports" / latest.report if latest and latest.report else None
    return VersionDetails(
        **dict(model),
        **dict(lineage),
        figures=VersionFigures.of(model),
        checks=ruling.checks if ruling else [],
        run_id=latest.run_id if latest else None,
        report_path=report if report and report.is_file() else None,
    )


def compare_versions(first: ModelVersion, second: ModelVersion) -> VersionDiff:
    """Put two versions side by side."""
    return VersionDiff(
        versions=[first.version, second.version],
        figures=[VersionFigures.of(first), VersionFigures.of(second)],
        settings=differing_settings([first, second]),
    )
