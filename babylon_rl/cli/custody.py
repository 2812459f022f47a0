"""Commands for looking after the data: backing it up, restoring it, and erasing an agent."""

import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument

from babylon_rl.cli.app import Invocation, command
from babylon_rl.cli.output import Output
from babylon_rl.cli.storage import Target
from babylon_rl.store.database import open_store, store_in_use
from babylon_rl.store.deployments import current_routes

if TYPE_CHECKING:
    from babylon_rl.operations.backup import BackupReport


@command()
async def backup(call: Invocation, folder: Target) -> None:
    """Copy the store, the adapters and the reports to a folder. Runs may go on meanwhile."""
    from babylon_rl.operations.backup import back_up

    async with store_in_use(settings := call.settings()) as store:
        with _tidying_up_if_terminated():
            report = await back_up(store, settings, folder.absolute())
    _show_backup(report, f"Backed up to {report.path}", call.out)
    if settings.storage.url:
        call.out.say(f"What is in {settings.storage.url} was not copied.")


@command()
async def restore(
    call: Invocation, folder: Annotated[Path, Argument(help="A folder that `backup` wrote.")]
) -> None:
    """Fill a new home, or an empty PostgreSQL store, from a backup."""
    from babylon_rl.operations import backup as backups

    async with open_store(settings := call.settings()) as store:
        with _tidying_up_if_terminated():
            report = await backups.restore(store, settings, folder.absolute())
        routes = (await current_routes(store)).values()
    _show_backup(report, f"Restored to {settings.home}", call.out)
    serving = sorted(version for route in routes for version in route.serving)
    call.out.say(f"Versions that serve agents: {', '.join(serving) or 'none'}.")
    call.out.say("If the backup was moved or offline, repeat any later `rollback` and `forget`.")


@command()
async def forget(
    call: Invocation,
    agent: Annotated[str, Argument(help="Its id, as `trajectories` lists it.")],
) -> None:
    """Erase an agent for good, keep it out of later ingests, and list the versions it trained."""
    from babylon_rl.operations import forget as forgetting

    async with store_in_use(settings := call.settings()) as store:
        with _tidying_up_if_terminated():
            report = await forgetting.forget(store, settings, agent)
    counts = ", ".join(f"{kind} {count:,}" for kind, count in report.erased if count)
    call.out.say(f"Erased: {counts}." if counts else f"Nothing of {agent} was found.")
    call.out.say("Ingest and the gateway keep it out from now on.")
    if report.mentions:
        call.out.say(f"{report.mentions:,} records of other agents name it, and stay as they are.")
    if report.versions:
        call.out.say("These versions have learnt from it, and their weights are unchanged:")
    call.out.table((model.model_dump() for model in report.versions), "No version trained on it.")
    call.out.result(report)


@contextmanager
def _tidying_up_if_terminated() -> Iterator[None]:
    """Turn a signal to stop into an exit, on the way to which scratch copies are deleted."""
    stops = [
        one for one in (signal.SIGTERM, signal.SIGHUP) if signal.getsignal(one) is signal.SIG_DFL
    ]
    for stop in stops:
        signal.signal(stop, lambda number, _: sys.exit(128 + number))
    try:
        yield
    finally:
        for stop in stops:
            signal.signal(stop, signal.SIG_DFL)


def _show_backup(report: "BackupReport", done: str, out: Output) -> None:
    out.say(f"{done}. Rows: {report.rows:,}. Versions: {report.versions:,}.")
    if report.without_adapter:
        out.say(f"These have no adapter in the home: {', '.join(report.without_adapter)}.")
    for warning in report.warnings:
        out.say(f"Warning: {warning}")
    out.result(report)
