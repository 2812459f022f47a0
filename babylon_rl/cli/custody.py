"""Commands for looking after the data: backing it up, restoring it, and erasing an agent."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument

from babylon_rl.cli.app import Invocation, command
from babylon_rl.cli.output import Output
from babylon_rl.cli.storage import Target
from babylon_rl.errors import SettingsError
from babylon_rl.settings import Settings
from babylon_rl.store.database import has_store, open_store

if TYPE_CHECKING:
    from babylon_rl.operations.backup import BackupReport


@command()
async def backup(call: Invocation, folder: Target) -> None:
    """Copy the store, the adapters and the reports to a folder. Runs may go on meanwhile."""
    from babylon_rl.operations.backup import back_up

    settings = _of_a_home_with_a_store(call)
    async with open_store(settings) as store:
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
        report = await backups.restore(store, settings, folder.absolute())
    _show_backup(report, f"Restored to {settings.home}", call.out)


@command()
async def forget(
    call: Invocation,
    agent: Annotated[str, Argument(help="Its id, as `trajectories` lists it.")],
) -> None:
    """Erase an agent for good, keep it out of later ingests, and list the versions it trained."""
    from babylon_rl.operations import forget as forgetting

    async with open_store(settings := _of_a_home_with_a_store(call)) as store:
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


def _of_a_home_with_a_store(call: Invocation) -> Settings:
    """Return the settings. A mistyped home must not pass for one that is backed up or erased."""
    settings = call.settings()
    if not has_store(settings):
        raise SettingsError(f"There is no store in {settings.home}. Check --home.")
    return settings


def _show_backup(report: "BackupReport", done: str, out: Output) -> None:
    out.say(f"{done}. Rows: {report.rows:,}. Versions: {report.versions:,}.")
    if report.without_adapter:
        out.say(f"These have no adapter in the home: {', '.join(report.without_adapter)}.")
    for warning in report.warnings:
        out.say(f"Warning: {warning}")
    out.result(report)
