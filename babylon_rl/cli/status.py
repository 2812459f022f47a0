"""The command that says where things stand. It only reads."""

from typing import TYPE_CHECKING, Any

from babylon_rl.cli.app import TRAINING_FLAGS, WINDOW_FLAGS, Invocation, command
from babylon_rl.store.database import read_only_store

if TYPE_CHECKING:
    from babylon_rl.pipeline.status import ArchetypeStatus


@command({**WINDOW_FLAGS, **TRAINING_FLAGS})
async def status(call: Invocation) -> None:
    """Show totals, what is live, which versions are waiting, and what a run would do next."""
    from babylon_rl.ingestion.catalogue import totals
    from babylon_rl.ingestion.markets.books import read_books
    from babylon_rl.pipeline.status import archetype_status
    from babylon_rl.rewards.backlog import backlog_warnings, score_backlog
    from babylon_rl.rewards.lookup import reward_totals
    from babylon_rl.store.disk import disk_use
    from babylon_rl.store.edge import last_edge
    from babylon_rl.store.runs import last_run

    settings = call.settings()
    async with read_only_store(settings) as store:
        counts = await totals(store) | await reward_totals(store)
        backlog = await score_backlog(store, settings)
        counts["disk"] = await disk_use(store, counts["trajectories"])
        run = await last_run(store)
        async with store.read() as db:
            books, edge = await read_books(db, settings.rules), await last_edge(db)
        statuses = [
            await archetype_status(store, settings, archetype)
            for archetype in settings.training.archetypes_in_turn
        ]
    counts["warnings"] += backlog_warnings(backlog) + books.warnings
    lines = [*_data_lines(counts), ("Rules", settings.rules.summary()), ("Books", books.summary)]
    lines.append(("Edge", edge.summary if edge else "not looked for yet. `babylon-rl edge` does."))
    for found in statuses:
        if len(statuses) > 1:
            lines.append(("Archetype", found.archetype))
        lines += _archetype_lines(found)
        counts["warnings"] += found.warnings
    if run:
        ending = run.outcome or "not ended"
        lines.append(("Last run", f"{run.created_at:%Y-%m-%d %H:%M} UTC, {ending}"))
    lines += [("Warning", warning) for warning in counts["warnings"]]
    for name, text in lines:
        call.out.say(f"{name:15}{text}")

    first = statuses[0]
    call.out.result(
        counts
        | first.model_dump(include={"ready", "reason", "missing", "causes", "start"})
        | first.model_dump(include={"live_version", "canary", "shadow"})
        | {"pipelines": statuses, "score_backlog": backlog}
        | {"last_run": run, "rules": settings.rules, "books": books}
        | {"edge": edge and edge.summary}
    )


def _data_lines(counts: dict[str, Any]) -> list[tuple[str, str]]:
    kept = "{trajectories:,} from {agents:,} agents; {scored:,} scored"
    apart = "{for_evaluation:,} for evaluation, {rejected:,} rejected"
    lines = [("Trajectories", kept.format(**counts)), ("Kept apart", apart.format(**counts))]
    size, growth = counts["disk"].store_bytes / 1e6, counts["disk"].bytes_per_day / 1e6
    lines.append(("Store", f"{size:,.1f} MB, growing by about {growth:,.1f} MB a day"))
    if counts["trades"]["count"]:
        trades = "{settled:.0%} settled, {waiting:.0%} waiting, {unsettled:.0%} unsettled"
        lines.append(("Trades", trades.format(**counts["trades"])))
    if counts["judge_scores"]["scored"]:
        scores = "{scored:,}, from {min:.2f} to {max:.2f}, mean {mean:.2f}"
        lines.append(("Game's scores", scores.format(**counts["judge_scores"])))
    if counts["unjudged"]:
        lines.append(("Unjudged", f"{counts['unjudged']:,}"))
    return lines


def _archetype_lines(found: "ArchetypeStatus") -> list[tuple[str, str]]:
    start = found.start
    live = found.live_version or "no version of ours"
    lines = [("Live", f"{live}, for the agents outside the canary" if found.canary else live)]
    if found.canary:
        lines.append(("Canary", f"{found.canary.version}, for {found.canary.audience}"))
    lines += [("Watch", f"{version}: {finding}") for version, finding in found.watch.items()]
    if found.shadow:
        lines.append(("Shadow", f"{found.shadow}, whose replies no agent sees"))
    lines += [(shown.version, f"{shown.state}: {shown.state_reason}") for shown in found.versions]
    if found.next_action in ("judge", "deploy", "resume"):
        lines.append(("Next", f"{found.next_action}: {found.next_reason}"))
    return [
        *lines,
        ("Training", f"{'ready' if found.ready else 'not ready'}: {found.reason}"),
        ("Starts from", f"{start.parent or 'the base model'} ({start.strategy}): {start.reason}"),
        ("Evidence", f"{found.evidence.kind}: {found.evidence.reason}"),
    ]
