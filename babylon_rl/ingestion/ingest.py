"""Ingest: read what has changed in the sources, dedupe it, validate it and group it by window."""

from collections.abc import Iterable, Sequence
from functools import partial
from pathlib import Path

from babylon_rl.ingestion.listing import choose_sources
from babylon_rl.ingestion.reports import DedupeReport, IngestReport, ValidationReport
from babylon_rl.ingestion.stages.dedupe import merge_and_dedupe
from babylon_rl.ingestion.stages.group import group_windows
from babylon_rl.ingestion.stages.read import read_sources
from babylon_rl.ingestion.stages.validate import accept_unstaged, validate_records
from babylon_rl.ingestion.writer import LaterStages
from babylon_rl.settings import Settings
from babylon_rl.store.database import Store


async def ingest(
    store: Store,
    settings: Settings,
    sources: Sequence[str | Path] = (),
    *,
    validate: bool = True,
    skip: Iterable[Path] = (),
    sample: int | None = None,
) -> IngestReport:
    """Take in files, folders, `s3://` and `postgres://` URLs, by running the four stages in turn.

    With no source it reads the setting `sources`, or else DATABASE_URL if that is set. A record
    that cannot be used is set aside with its reason, and only a whole source raises an error.

    Args:
        validate: If false, every trajectory that can be parsed is accepted.
        skip: Folders that are not to be read.
        sample: Read only this many trajectories from a database, for a store that is thrown away.
    """
    chosen = choose_sources(sources, settings.sources, settings.database_url)
    deduped: list[DedupeReport] = []
    validated = [ValidationReport()]
    accept = partial(
        accept_unstaged, settings=settings.ingest, accept_all=not validate, report=validated[0]
    )

    async def dedupe_and_validate() -> None:
        deduped.append(await merge_and_dedupe(store, settings.ingest))
        validated.append(await validate_records(store, settings.ingest, accept_all=not validate))

    read = await read_sources(
        store,
        settings.ingest,
        chosen,
        keep_unfinished=not validate,
        skip=skip,
        sample=sample,
        later=LaterStages(accept, catch_up=dedupe_and_validate),
    )
    await dedupe_and_validate()
    await group_windows(store, settings.windows)
    return IngestReport.of_stages(read, deduped, validated)
