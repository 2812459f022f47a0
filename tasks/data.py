"""The stages that turn logs into a batch."""

from collections.abc import Mapping

from prefect import get_run_logger

from babylon_rl.ingestion.listing import choose_sources
from babylon_rl.ingestion.stages import dedupe, group, read, validate
from babylon_rl.rewards import scoring
from babylon_rl.settings import Settings
from babylon_rl.store.compaction import compact_records
from babylon_rl.store.database import open_store
from babylon_rl.tasks.policy import HOUR, MINUTE, publish, stage


async def ingest_through_windows(settings: Settings, sources: list[str]) -> None:
    """Run the four tasks that take logs in, each on what the one before left in the store."""
    await ingest(settings, sources)
    await merge_and_dedupe(settings)
    await validate_llm_calls(settings)
    await group_windows(settings)


@stage(2 * HOUR)
async def ingest(settings: Settings, sources: list[str]) -> None:
    """Parse what is new in the sources, and stage each trajectory with the facts about it."""
    chosen = choose_sources(sources, settings.sources, settings.database_url)
    if not chosen:
        get_run_logger().warning(
            "There is no source to read, so only the logs already stored are used. "
            "Name a folder of logs, or set DATABASE_URL to the game's PostgreSQL URL."
        )
    async with open_store(settings) as store:
        report = await read.read_sources(store, settings.ingest, chosen)
    rows = [
        *_counts("records", {"staged": report.staged, "unchanged": report.unchanged_records}),
        *_counts("rejected records", report.reasons),
        *_counts("market rows", report.market_rows),
        *_counts("skipped rows", report.skipped_rows),
    ]
    await publish("ingest", f"Read {report.staged} new or changed trajectory records.", rows)


@stage(HOUR)
async def merge_and_dedupe(settings: Settings) -> None:
    """Find the staged records that are copies, and merge them into their trajectories."""
    async with open_store(settings) as store:
        report = await dedupe.merge_and_dedupe(store, settings.ingest)
    copies = {"of stored trajectories": report.duplicates, "of new ones": report.copies_of_new}
    rows = [
        *_counts("trajectories", {"new": report.distinct, "rescored": report.rescored}),
        *_counts("copies", copies),
    ]
    summary = f"Found {report.distinct} new trajectories and {sum(copies.values())} copies."
    await publish("merge-and-dedupe", summary, rows)


@stage(HOUR)
async def validate_llm_calls(settings: Settings) -> None:
    """Accept or reject each new trajectory, by its LLM calls and by the filters."""
    async with open_store(settings) as store:
        report = await validate.validate_records(store, settings.ingest)
    rows = [
        *_counts("records", {"accepted": report.accepted, "merged": report.duplicates}),
        *_counts("rejected records", report.reasons),
        *_counts("LLM calls", {"usable": report.usable_calls, **report.unusable_calls}),
    ]
    summary = f"Accepted {report.accepted} trajectories and rejected {report.reasons.total()}."
    await publish("validate-llm-calls", summary, rows)


@stage(30 * MINUTE)
async def group_windows(settings: Settings) -> None:
    """Group the accepted trajectories by window, and close the windows that have ended."""
    async with open_store(settings) as store:
        windows = await group.group_windows(store, settings.windows)
    closed = sum(window.complete for window in windows)
    rows = [window.model_dump(by_alias=False) for window in windows]
    await publish(
        "group-windows", f"Grouped {len(windows)} windows, {closed} of them closed.", rows
    )


@stage(HOUR)
async def compact(settings: Settings) -> None:
    """Compress the new records further. A large backlog is spread over several runs."""
    async with open_store(settings) as store:
        report = await compact_records(store, seconds=20 * MINUTE)
    await publish("compact", f"Compacted {report.records} records.", [report.model_dump()])


def _counts(what: str, counts: Mapping[str, int]) -> list[dict[str, str | int]]:
    return [{"what": what, "detail": detail, "count": count} for detail, count in counts.items()]


@stage(HOUR)
async def score(settings: Settings) -> None:
    """Give each decision in the closed windows its reward and advantage."""
    async with open_store(settings) as store:
        report = await scoring.score(store, settings)
    description = f"Scored {len(report.windows)} windows."
    if report.judge:
        description += f" {report.judge.describe()}"
    await publish("score", description, [window.as_row() for window in report.windows])
