"""Commands for taking logs in and looking at them."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from babylon_rl.cli.app import INGEST_FLAGS, WINDOW_FLAGS, Invocation, command
from babylon_rl.cli.output import Output
from babylon_rl.ingestion import catalogue
from babylon_rl.ingestion.stages.group import window_statistics
from babylon_rl.store.database import open_store, read_only_store

if TYPE_CHECKING:
    from babylon_rl.ingestion.reports import IngestReport

Sources = Annotated[
    list[str] | None,
    Argument(
        help="Files, folders, s3:// or postgres:// URLs. Default: `sources`, or DATABASE_URL."
    ),
]
_NOTHING_YET = "No trajectories yet. `babylon-rl ingest SOURCE` takes some in."


@command(INGEST_FLAGS)
async def ingest(call: Invocation, sources: Sources = None) -> None:
    """Read, dedupe, validate and store trajectories."""
    from babylon_rl.ingestion import ingest as intake
    from babylon_rl.ingestion.listing import GAME_DATABASE

    settings = call.settings()
    async with open_store(settings) as store:
        report = await intake.ingest(store, settings, sources or [GAME_DATABASE])
    _summarise(report, call.out)
    if report.rejected:
        call.out.say("`babylon-rl rejects` says why each was set aside.")
    call.out.result(report)


@command(INGEST_FLAGS)
async def merge(
    call: Invocation,
    source: Annotated[Path, Argument(help="The folder that holds the workers' output.")],
    output: Annotated[
        Path | None, Option(help="Files go in its trajectories/. Default: SOURCE/merged.")
    ] = None,
    validate: Annotated[
        bool, Option("--validate", help="Apply ingest's checks and filters.")
    ] = False,
    dry_run: Annotated[bool, Option("--dry-run", help="Write nothing.")] = False,
) -> int:
    """Merge logs into one folder without duplicates. Exits 1 when over 10% are invalid."""
    from babylon_rl.ingestion import merge as merging

    report = await merging.merge(
        call.settings(), source, output, validate=validate, dry_run=dry_run
    )
    ingested = report.ingested
    for reject in report.rejects[:20]:
        call.out.say(f"{reject['source']} {reject['position']}".strip() + f": {reject['reason']}")
    _summarise(ingested, call.out)
    call.out.table(
        {"archetype": name, "trajectories": count, "share": f"{count / ingested.accepted:.1%}"}
        for name, count in report.archetypes.most_common()
    )
    call.out.say(
        f"{'Would write' if dry_run else 'Wrote'} {ingested.accepted:,} files to {report.output}."
    )
    if report.too_many_invalid:
        call.out.say(f"Over {merging.MAX_INVALID_SHARE:.0%} of the records are invalid.")
    extra = {"archetypes": report.archetypes, "output": report.output, "rejects": report.rejects}
    call.out.result(ingested.model_dump() | extra)
    return int(report.too_many_invalid)


@command(WINDOW_FLAGS)
async def trajectories(call: Invocation) -> None:
    """List the accepted trajectories."""
    async with read_only_store(settings := call.settings()) as store:
        call.out.listing(await catalogue.list_trajectories(store, settings.windows), _NOTHING_YET)


@command()
async def rejects(call: Invocation) -> None:
    """List what was set aside, and why."""
    async with read_only_store(call.settings()) as store:
        call.out.listing(await catalogue.list_rejects(store), "Nothing was set aside.")


@command()
async def export(
    call: Invocation,
    rejected: Annotated[
        bool, Option("--rejected", help="Print the rejected records instead.")
    ] = False,
) -> None:
    """Print the original records as JSON Lines."""
    async with read_only_store(call.settings()) as store:
        originals = catalogue.read_originals(store, rejected=rejected)
        if call.out.as_json:
            call.out.result([record.decode(errors="replace") async for record in originals])
            return
        async for record in originals:
            # In valid JSON a line end can only stand between tokens.
            sys.stdout.buffer.write(record.translate(None, b"\r\n") + b"\n")


@command(WINDOW_FLAGS)
async def windows(call: Invocation) -> None:
    """Show each window's agents, trajectories, actions and range of P&L."""
    async with read_only_store(settings := call.settings()) as store:
        found = await window_statistics(store, settings.windows)
    call.out.listing([window.model_dump(by_alias=False) for window in found], _NOTHING_YET)


def _summarise(report: "IngestReport", out: Output) -> None:
    from babylon_rl.ingestion.inputs import SUFFIXES
    from babylon_rl.ingestion.markets.results import conflict_warning
    from babylon_rl.ingestion.refusals import SETTING_BEHIND

    out.say(
        f"Found {report.found:,} records: {report.accepted:,} accepted, "
        f"{report.duplicates:,} duplicates, {report.rejected:,} rejected."
    )
    market_rows = report.market_outcomes or report.market_rows or report.skipped_rows
    if not (report.found or report.unchanged_inputs or market_rows):
        out.say(
            f"In a folder or bucket, the files read are {', '.join(SUFFIXES)}, or those gzipped."
        )
    for code, count in report.reasons.most_common():
        setting = SETTING_BEHIND.get(code, "")
        flag = "--" + setting.partition(".")[2].replace("_", "-")
        out.say(
            f"  {count:,} {code}"
            + (f": change {flag} ({setting}) to admit them" if setting else "")
        )
    if report.rescored:
        out.say(f"{report.rescored:,} duplicates brought other scores. The latest are kept.")
    if report.market_outcomes:
        out.say(f"Read {report.market_outcomes:,} market outcomes.")
    for table, count in report.market_rows.items():
        out.say(f"Read {count:,} new or changed {table.replace('_', ' ')}.")
    for table, count in report.skipped_rows.items():
        out.say(f"Skipped {count:,} rows of {table}, which settle nothing.")
    if warning := conflict_warning(report.conflicts):
        out.say(warning)
    if ids := sorted(report.reused_ids):
        out.say(f"{len(ids):,} ids name more than one episode; all were kept: {', '.join(ids[:5])}")
