"""Commands for running unattended."""

import asyncio
import os
import signal
import sys
from contextlib import AbstractAsyncContextManager, AsyncExitStack, suppress
from dataclasses import asdict
from typing import Annotated

from typer import Option

from babylon_rl.cli.app import Invocation, command
from babylon_rl.cli.data import Sources
from babylon_rl.cli.loop import storable_sources
from babylon_rl.cli.servers import claim_console_port, console_process
from babylon_rl.errors import SettingsError
from babylon_rl.operations import plan
from babylon_rl.processes import kept_running
from babylon_rl.settings import Settings, as_environment
from babylon_rl.store.database import open_store

_SECONDS_TO_STOP = 150
"""A training that is told to stop has two minutes to save."""


@command()
async def up(
    call: Invocation,
    sources: Sources = None,
    port: Annotated[int, Option(min=1, max=65535, help="Of Prefect's UI and API.")] = 4200,
    pools: Annotated[
        plan.PoolKind | None, Option(help="The type of new pools. Default: process.")
    ] = None,
    worker: Annotated[
        list[str] | None, Option(metavar="POOL", help="Start a worker for this pool only.")
    ] = None,
    apply_only: Annotated[
        bool, Option("--apply-only", help="Set the server up, start no worker, and end.")
    ] = False,
    console_port: Annotated[
        int | None, Option(min=1, max=65535, help="Of the console. Default: 4300, if it is free.")
    ] = None,
) -> None:
    """Run the loop every hour, with Prefect and the console."""
    from babylon_rl.operations.server import prefect_server, server_url

    if unknown := set(worker or ()) - set(plan.POOLS):
        raise SettingsError(f"There is no pool {min(unknown)}. Name {' or '.join(plan.POOLS)}.")
    stored = storable_sources(call, sources)
    has_console = not apply_only and plan.CPU_POOL in (worker or plan.POOLS)
    console_port = claim_console_port(call, console_port) if has_console else None
    settings = call.settings()
    async with open_store(settings):
        pass  # A store that cannot be opened should say so now, and not in an hour.
    running = asyncio.current_task()
    assert running
    for stop in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if stop != signal.SIGHUP or signal.getsignal(stop) != signal.SIG_IGN:  # Under nohup.
            asyncio.get_running_loop().add_signal_handler(stop, running.cancel)

    with suppress(asyncio.CancelledError):
        async with AsyncExitStack() as stack:
            call.out.say("Setting Prefect up...")
            own_port = None if (apply_only or worker) and server_url(settings.home) else port
            server = prefect_server(settings.home, own_port, settings.retention.log_days)
            url = await stack.enter_async_context(server)
            if console_port:
                await stack.enter_async_context(console_process(call, console_port))
            from babylon_rl.operations.apply import apply

            types = await apply(settings, stored, pools)
            local = [name for name in worker or types if types[name] == "process"]
            for pool in (workers := [] if apply_only else local):
                await stack.enter_async_context(_worker(call, pool))
            _announce(call, settings, url, workers)
            if not apply_only:
                await asyncio.Event().wait()


def _worker(call: Invocation, pool: str) -> AbstractAsyncContextManager[object]:
    from babylon_rl.operations.server import PREFECT

    path = os.pathsep.join([os.path.dirname(sys.executable), *os.get_exec_path()])
    env = as_environment(call.overrides, call.config) | {"PATH": path}
    command = [*PREFECT, "worker", "start", f"--pool={pool}", "--install-policy=never"]
    log = call.settings().home / f"prefect/{pool}.log"
    # A worker that is told to stop would abandon its runs.
    return kept_running(command, log, env, drain=_SECONDS_TO_STOP)


def _announce(call: Invocation, settings: Settings, url: str, workers: list[str]) -> None:
    from prefect.settings import get_current_settings

    ui = get_current_settings().ui_url
    training = plan.training_deployment(settings.profile)
    call.out.say(
        f"Prefect's UI is at {ui}\n"
        f"At {plan.hourly_minute(settings)} minutes past each hour, UTC, it takes in new logs, and "
        f"starts {training} if there is enough. To train now:\n"
        f"  PREFECT_API_URL={url} prefect deployment run {training} --watch\n"
        f"Workers here: {', '.join(workers) or 'none'}. Logs are in {settings.home / 'prefect'}."
    )
    if settings.console_url:
        call.out.say(f"The console is at {settings.console_url}")
    addresses = {"ui_url": ui, "api_url": url, "console_url": settings.console_url}
    call.out.result(addresses | {"deployment": training, "workers": workers})
    sys.stdout.flush()


@command()
async def doctor(
    call: Invocation,
    sources: Sources = None,
    train: Annotated[
        bool, Option("--train", help="Also take one real step of the profile, on this machine.")
    ] = False,
) -> int:
    """Check each service, the GPUs, the disk and a sample of the logs. Exits 1 if any fails."""
    from babylon_rl.operations.doctor import examine

    findings = await examine(call.settings(), sources or (), train=train)
    call.out.listing([asdict(finding) for finding in findings], "")
    return int(any(finding.status == "failed" for finding in findings))
