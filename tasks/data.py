"""The stages that turn logs into a batch."""

from babylon_rl.ingestion import ingest as intake
from babylon_rl.rewards import scoring
from babylon_rl.settings import Settings
from babylon_rl.store.database import open_store
from babylon_rl.tasks.policy import HOUR, publish, stage


@stage(2 * HOUR)
async def ingest(settings: Settings, sources: list[str]) -> None:
    """Read, dedupe and validate. They are one pass, so that each record is parsed once."""
    async with open_store(settings) as store:
        report = await intake.ingest(store, settings, sources)
    counts = {"accepted": report.accepted, "duplicates": report.duplicates, **report.reasons}
    rows = [{"fate": fate, "records": count} for fate, count in counts.items()]
    await publish("ingest", f"Found {report.found} records and accepted {report.accepted}.", rows)


@stage(HOUR)
async def score(settings: Settings) -> None:
    """Group the closed windows, and give each decision its reward and advantage."""
    async with open_store(settings) as store:
        report = await scoring.score(store, settings)
    for window in report.windows:
        rows = [
            {"what": what.replace("_", " "), "detail": detail, "value": value}
            for what, figures in vars(window).items()
            if what != "window_id"
            for detail, value in (figures.items() if isinstance(figures, dict) else [("", figures)])
        ]
        key = (window.window_id or "none").lower().removesuffix(":00")
        await publish(f"window-{key}", f"Window {window.window_id or 'with no time'}.", rows)
    totals = {"groups_kept": sum(window.groups_kept for window in report.windows)}
    judge = {f"judge_{name}": n for name, n in vars(report.judge).items()} if report.judge else {}
    await publish("score", f"Scored {len(report.windows)} windows.", [totals | judge])
