"""Commands that say where things stand: the data, the scores, the runs and the settings."""

from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from babylon_rl.app.cli.command import TRAINING_FLAGS, WINDOW_FLAGS, Invocation, Output, command
from babylon_rl.game.decision import describe
from babylon_rl.ingestion.values import Window
from babylon_rl.settings import Settings
from babylon_rl.store.database import Store, open_store, read_only_store
from babylon_rl.store.disk import disk_use
from babylon_rl.store.registry.runs import last_run, list_runs
from babylon_rl.store.scores.edge import last_edge
from babylon_rl.store.scores.scores import ListedGroup

if TYPE_CHECKING:
    from babylon_rl.tasks.next_action import ArchetypeStatus

_TRADES = "{settled:.0%} settled, {waiting:.0%} waiting, {unsettled:.0%} unsettled"


@command({**WINDOW_FLAGS, **TRAINING_FLAGS})
async def status(call: Invocation) -> None:
    """Say what data there is, what is live, and what a run would do next."""
    from babylon_rl.ingestion.catalogue import totals
    from babylon_rl.ingestion.markets.books import read_books
    from babylon_rl.rewards import report as lookup
    from babylon_rl.rewards import scoring
    from babylon_rl.tasks.next_action import archetype_status

    settings = call.settings()
    async with read_only_store(settings) as store:
        counts = await totals(store) | await lookup.reward_totals(store)
        backlog = await scoring.score_backlog(store, settings)
        counts["disk"] = await disk_use(store, counts["trajectories"])
        run = await last_run(store)
        async with store.read() as db:
            books, edge = await read_books(db, settings.rules), await last_edge(db)
        statuses = [
            await archetype_status(store, settings, archetype)
            for archetype in settings.training.archetypes_in_turn
        ]
    counts["warnings"] += scoring.backlog_warnings(backlog) + books.warnings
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
        | first.model_dump(include={"objective", "unreplayable"})
        | first.model_dump(include={"live_version", "canary", "shadow"})
        | {"pipelines": statuses, "score_backlog": backlog}
        | {"last_run": run, "rules": settings.rules, "books": books}
        | {"edge": edge and edge.summary}
    )


@command(WINDOW_FLAGS)
async def score(
    call: Invocation,
    explain: Annotated[
        str | None, Option(metavar="ID", help="Show one trajectory's reward.")
    ] = None,
    window: Annotated[str | None, Option(metavar="ID", help="List this window's groups.")] = None,
    limit: Annotated[int | None, Option(min=1, help="List the first this many groups.")] = None,
) -> None:
    """Work out what each logged decision earned, and say how much there is to learn from."""
    from babylon_rl.rewards import report as lookup
    from babylon_rl.rewards import scoring

    settings = call.settings()
    window_id = Window.from_id(window, settings.windows.hours).id if window else None
    async with open_store(settings) as store:
        report = await scoring.score(store, settings)
        if explain:
            explained = await lookup.explain(store, settings, explain)
            call.out.result(explained)
            if not call.out.as_json:
                for trajectory in explained:
                    _explain(trajectory, call.out)
        elif window or limit or call.out.as_json:
            async with aclosing(lookup.list_groups(store, window_id, limit)) as groups:
                if call.out.as_json:
                    await call.out.stream(groups)
                else:
                    await call.out.long_listing(_members(groups), "No group's rewards differ.")
        else:
            scored = sum(window.trajectories for window in report.windows)
            call.out.say(f"Scored {scored:,} trajectories." if scored else "No score was due.")
            await _summarise(store, settings, call.out)
    if report.judge:
        call.out.say(report.judge.describe())


@command()
async def runs(
    call: Invocation,
    limit: Annotated[int, Option(min=1, max=10**6, help="List at most this many.")] = 50,
) -> None:
    """List the runs, newest first, each with its outcome and the reason for it."""
    async with read_only_store(call.settings()) as store:
        listed = await list_runs(store, limit=limit)
    if call.out.as_json:
        return call.out.result(listed)
    rows = (
        {
            "started": run.created_at,
            "run": run.id[:8],
            "profile": run.profile,
            "minutes": run.seconds and run.seconds / 60,
            "version": ", ".join(run.versions) or None,
            "outcome": run.outcome.replace("_", " "),
            "why": run.reason,
        }
        for run in listed
    )
    return call.out.table(rows, "No run yet. `babylon-rl run SOURCE` starts one.", decimals=1)


@command()
async def settings(call: Invocation) -> None:
    """Show the settings as a run would resolve them, without secrets."""
    resolved = call.settings()
    if call.out.as_json:
        call.out.result(resolved.public())
    else:
        call.out.table(
            {"setting": key, "value": str(value)} for key, value in resolved.dotted().items()
        )


async def _summarise(store: Store, settings: Settings, out: Output) -> None:
    from babylon_rl.rewards import report as lookup
    from babylon_rl.tasks.next_action import training_funnel

    first = settings.for_archetype(settings.training.archetypes_in_turn[0])
    out.table(
        {"stage": name, "trajectories": reached, "the others": describe(lost, {})}
        for name, reached, lost in await training_funnel(store, first)
    )
    counts = await lookup.reward_totals(store)
    if counts["trades"]["count"]:
        out.say(f"Trades: {_TRADES.format(**counts['trades'])}.")
    for warning in counts["warnings"]:
        out.say(f"Warning: {warning}")
    out.say("--limit N or --window ID lists the rewards, and --explain ID shows the parts of one.")


async def _members(groups: AsyncIterator[ListedGroup]) -> AsyncGenerator[dict[str, Any], None]:
    number = 0
    async for group in groups:
        number += 1
        shared = {"group": number, "window_id": group.window_id, "basis": group.basis}
        for member in group.members:
            yield shared | dict(member)


def _explain(score: dict[str, Any], out: Output) -> None:
    heading = "{trajectory_id} by {agent_id} ({archetype}) is rewarded on the {basis} basis."
    out.say(heading.format(**score))
    if score["basis"] in ("hindsight", "episode"):
        weights = (f"{part} {weight:g}" for part, weight in score["weights"].items())
        out.say(f"Weights: {', '.join(weights)}")
    rows = (
        {
            "step": decision["place"][0],
            "trade": decision["state"],
            "profit": decision["profit"],
            **decision["parts"],
            "why": decision["refusal"] or decision["unknown"],
            "reward": decision["reward"],
            "advantage": decision["advantage"],
        }
        for decision in score["decisions"]
    )
    out.table(rows, decimals=3)
    facts = score["opinions"] | {
        name: score[name] for name in ("unjudged", "dropped", "reward", "advantage")
    }
    for name, value in facts.items():
        if value is not None:
            shown = round(value, 4) if isinstance(value, float) else value
            out.say(f"{name.capitalize()}: {shown}")


def _data_lines(counts: dict[str, Any]) -> list[tuple[str, str]]:
    kept = "{trajectories:,} from {agents:,} agents; {scored:,} scored"
    apart = "{for_evaluation:,} for evaluation, {rejected:,} rejected"
    lines = [("Trajectories", kept.format(**counts)), ("Kept apart", apart.format(**counts))]
    size, growth = counts["disk"].store_bytes / 1e6, counts["disk"].bytes_per_day / 1e6
    lines.append(("Store", f"{size:,.1f} MB, growing by about {growth:,.1f} MB a day"))
    if counts["trades"]["count"]:
        lines.append(("Trades", _TRADES.format(**counts["trades"])))
    if counts["judge_scores"]["scored"]:
        scores = "{scored:,}, from {min:.2f} to {max:.2f}, mean {mean:.2f}"
        lines.append(("Game's scores", scores.format(**counts["judge_scores"])))
    if counts["unjudged"]:
        lines.append(("Unjudged", f"{counts['unjudged']:,}"))
    return lines


def _archetype_lines(found: "ArchetypeStatus") -> list[tuple[str, str]]:
    from babylon_rl.training.objectives import find_objective

    start, learns_from = found.start, find_objective(found.objective).learns_from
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
    verdict = "ready" if found.ready else "not ready"
    if found.ready and found.unreplayable:
        verdict = "a run would train, but no version could pass the gate"
    return [
        *lines,
        ("Training", f"{verdict}: {found.reason}"),
        ("Objective", f"{found.objective}: it learns from {learns_from}"),
        ("Starts from", f"{start.parent or 'the base model'}: {start.reason}"),
        ("Evidence", f"{found.evidence.kind}: {found.evidence.reason}"),
    ]
