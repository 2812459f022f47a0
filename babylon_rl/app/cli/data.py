"""Commands for taking logs in, looking at them, and finding whether there is an edge in them."""

import sys
from contextlib import aclosing
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from babylon_rl.app.cli.command import INGEST_FLAGS, WINDOW_FLAGS, Invocation, Output, command
from babylon_rl.errors import SettingsError
from babylon_rl.game.decision import describe, plural
from babylon_rl.ingestion.values import Window, storable
from babylon_rl.settings import WindowSettings, archetype_name, comma_separated
from babylon_rl.store.database import open_store, read_only_store
from babylon_rl.store.logs.records import compact_records
from babylon_rl.store.logs.trajectories import TrajectoryFilter
from babylon_rl.store.scores.edge import EdgeReport, Payoff, Record

if TYPE_CHECKING:
    from babylon_rl.ingestion.reports import IngestReport

Sources = Annotated[
    list[str] | None,
    Argument(
        help="Files, folders, s3:// or postgres:// URLs. Default: `sources`, or DATABASE_URL."
    ),
]
FirstWindow = Annotated[str | None, Option(help="No earlier window, such as 2025-01-15T10:00.")]
LastWindow = Annotated[str | None, Option(help="No later window.")]
Agent = Annotated[str | None, Option(help="Only the agent with this id.")]
Archetype = Annotated[str | None, Option(help="Only this archetype.")]
Limit = Annotated[int | None, Option(min=1, max=10**12, help="Stop after this many.")]


@command(INGEST_FLAGS)
async def ingest(call: Invocation, sources: Sources = None) -> None:
    """Take in agents' logs from files, a bucket or the game's database."""
    from babylon_rl.ingestion import ingest as intake
    from babylon_rl.ingestion.inputs import GAME_DATABASE

    settings = call.settings()
    # The database is named, so that having no source at all is an error.
    named = sources or comma_separated(settings.sources) or [GAME_DATABASE]
    async with open_store(settings) as store:
        report = await intake.ingest(store, settings, named)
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
    from babylon_rl.ingestion import ingest as merging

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
async def trajectories(
    call: Invocation,
    first_window: FirstWindow = None,
    last_window: LastWindow = None,
    agent: Agent = None,
    archetype: Archetype = None,
    limit: Limit = None,
) -> None:
    """List the trajectories that were taken in. Each is one agent's episode."""
    from babylon_rl.ingestion import catalogue

    settings = call.settings()
    wanted = _filter(settings.windows, first_window, last_window, agent, archetype, limit)
    async with read_only_store(settings) as store:
        rows = catalogue.list_trajectories(store, settings.windows, wanted)
        await call.out.long_listing(rows, _if_empty(wanted))


@command()
async def rejects(call: Invocation) -> None:
    """List the records that ingest set aside, and why."""
    from babylon_rl.ingestion import catalogue

    async with read_only_store(call.settings()) as store:
        await call.out.long_listing(catalogue.stream_rejects(store), "Nothing was set aside.")


@command(WINDOW_FLAGS)
async def export(
    call: Invocation,
    rejected: Annotated[
        bool, Option("--rejected", help="Print the rejected records instead.")
    ] = False,
    first_window: FirstWindow = None,
    last_window: LastWindow = None,
    agent: Agent = None,
    archetype: Archetype = None,
    limit: Limit = None,
) -> None:
    """Print the original records as JSON Lines, in order of arrival."""
    from babylon_rl.ingestion import catalogue

    settings = call.settings()
    wanted = _filter(settings.windows, first_window, last_window, agent, archetype, limit)
    if rejected and wanted != TrajectoryFilter(limit=limit):
        raise SettingsError("A rejected record may have no window or agent. Give only --limit.")
    async with (
        read_only_store(settings) as store,
        aclosing(catalogue.read_originals(store, wanted, rejected=rejected)) as originals,
    ):
        with call.out.writing():
            if call.out.as_json:
                await call.out.stream(record.decode(errors="replace") async for record in originals)
            else:
                async for record in originals:
                    sys.stdout.buffer.write(catalogue.as_line(record))


@command(WINDOW_FLAGS)
async def windows(
    call: Invocation,
    first_window: FirstWindow = None,
    last_window: LastWindow = None,
    limit: Limit = None,
) -> None:
    """Sum up each window of logs, by default an hour: its agents, actions and P&L."""
    from babylon_rl.ingestion.stages.group import window_statistics

    settings = call.settings()
    wanted = _filter(settings.windows, first_window, last_window, limit=limit)
    async with read_only_store(settings) as store:
        found = await window_statistics(store, settings.windows, wanted)
    with call.out.writing():
        call.out.listing([window.model_dump(by_alias=False) for window in found], _if_empty(wanted))


@command()
async def compact(call: Invocation) -> None:
    """Compress the stored records further. The hourly flow does this by itself."""
    async with open_store(call.settings()) as store:
        report = await compact_records(store)
    if report.records:
        call.out.say(
            f"Compacted {report.records:,} records from {report.bytes_before / 1e6:,.1f} MB to "
            f"{report.bytes_after / 1e6:,.1f} MB, which is "
            f"{report.bytes_after / report.raw_bytes:.1%} of their raw size."
        )
    else:
        call.out.say("No record is waiting, or there are still too few to learn a dictionary from.")
    call.out.result(report)


def _filter(
    settings: WindowSettings,
    first_window: str | None,
    last_window: str | None,
    agent: str | None = None,
    archetype: str | None = None,
    limit: int | None = None,
) -> TrajectoryFilter:
    start = Window.from_id(first_window, settings.hours).start if first_window else None
    end = Window.from_id(last_window, settings.hours).end if last_window else None
    if start and end and start >= end:
        raise SettingsError("--first-window is after --last-window. Swap them.")
    return TrajectoryFilter(
        start=start,
        end=end,
        agent_id=storable(agent) if agent else None,
        archetype=archetype_name(storable(archetype)) if archetype else None,
        limit=limit,
    )


def _if_empty(wanted: TrajectoryFilter) -> str:
    if wanted != TrajectoryFilter(limit=wanted.limit):
        return "No trajectory matches. Widen the filters, or leave them out."
    return "No trajectories yet. `babylon-rl ingest SOURCE` takes some in."


def _summarise(report: "IngestReport", out: Output) -> None:
    from babylon_rl.ingestion.inputs import SUFFIXES
    from babylon_rl.ingestion.markets.results import conflict_warning
    from babylon_rl.ingestion.reports import SETTING_BEHIND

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
            + (", or give them a --home of their own" if setting == "ingest.mix_simulated" else "")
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


_AGENTS_AT_EACH_END = 3


@command()
async def edge(
    call: Invocation,
    hours: Annotated[int, Option(min=1, help="Look at this many of the newest hours.")] = 168,
) -> None:
    """Find out whether the logs have anything to learn, and what it is worth. It needs no model."""
    from babylon_rl.gate.edge_report import find_edge

    settings = call.settings()
    async with open_store(settings) as store:
        report = await find_edge(store, settings, hours)
    call.out.result(report)
    if not call.out.as_json:
        _show(report, call.out)


def _show(report: EdgeReport, out: Output) -> None:
    agents, numbers, text = report.agents, report.numbers, report.text
    out.say(f"YOUR AGENTS. {agents.finding}")
    ends = agents.by_agent[:]
    del ends[_AGENTS_AT_EACH_END:-_AGENTS_AT_EACH_END]
    groups = {
        "": [*filter(None, [agents.total]), *agents.by_kind],
        "Bets at ": agents.by_price_band,
        "Served by ": agents.by_model,
        "Agent ": ends,
    }
    out.table(_record(label, record) for label, records in groups.items() for record in records)
    out.say(f"NUMBERS: {numbers.verdict}. {numbers.finding}")
    out.table(map(_rule, numbers.rules))
    out.table(
        {"Quoted": f"{it.quoted:.0%}", "YES": f"{it.came_true:.0%}", "Markets": it.markets}
        for it in numbers.calibration
    )
    out.say(f"TEXT: {text.verdict}. {text.finding}")
    out.table(
        {"Section": it.name, "Sentences": it.sentences}
        | ({} if it.share is None else {"Share of the gain": f"{it.share:.0%}"})
        for it in text.sections
    )
    if text.phrases:
        out.table(
            {
                "Phrase": it.phrase,
                "Markets": it.markets,
                "YES or up": f"{it.came_true:.0%}",
                "Example": it.example,
            }
            for it in text.phrases
        )
    out.say(f"WHAT NEXT. {report.next.finding}")
    out.say(
        f"\nRules and text were tried on {plural(report.prompts, 'prompt')}, drawn from "
        f"{plural(report.hours, 'hour')} of logs. ± is a 95% interval."
    )
    if report.skipped:
        out.say(f"Prompts that could not be used: {describe(report.skipped)}.")


def _record(label: str, record: Record) -> dict[str, Any]:
    return {
        "Trades of": label + record.name,
        "Count": record.trades,
        "Won": f"{record.hit_rate:.0%}",
        "Staked": record.staked,
        "Fees": record.fees,
        "Profit": record.profit,
        "±": record.margin,
        "Growth": f"{record.growth:+.1%}",
    }


def _rule(rule: Payoff) -> dict[str, Any]:
    return {
        "Rule": rule.name,
        "Markets": rule.markets,
        "Gain": f"{rule.gain:+.1%}",
        "±": None if rule.margin is None else f"{rule.margin:.1%}",
        "p": f"{rule.p_value:.2g}",
        "Edge": rule.verdict,
    }
