"""Names for a run of `train` and for its final state, so that Prefect's list tells the story."""

import os
import re
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from prefect import Flow, State, get_client
from prefect.client.schemas import FlowRun
from prefect.runtime import flow_run
from prefect.states import Completed

from babylon_rl.settings import ENV_PREFIX, Settings
from babylon_rl.store.runs import RunResult


def run_name() -> str:
    """Return the name that a run starts with, such as `24gb 01-15 10:06`."""
    parameters = flow_run.parameters
    profile = (
        parameters.get("profile")
        or (parameters.get("overrides") or {}).get("profile")
        or os.getenv(f"{ENV_PREFIX}PROFILE")
        or Settings.model_fields["profile"].default
    )
    allowed = re.sub(r"[%&<>]", "-", Path(str(profile)).name)  # Prefect refuses these in a name.
    return f"{allowed} {datetime.now(UTC):%m-%d %H:%M}"


async def name_after_result(flow: Flow[..., Any], flow_run: FlowRun, state: State[Any]) -> None:
    """Add the version and the outcome to a completed run's name, and name its state likewise."""
    result: RunResult = await state.aresult()
    outcome = result.outcome.replace("_", " ")
    where = f"The report is at {result.report_path}."
    if result.console_url:
        where = f"See {result.console_url}"
    async with get_client() as client:
        started_as = (await client.read_flow_run(flow_run.id)).name
        name = " ".join(filter(None, [started_as, result.version, outcome]))
        named: State[None] = Completed(
            name=outcome.title().replace(" ", ""), message=f"{name}: {result.reason} {where}"
        )
        await client.update_flow_run(flow_run.id, name=name)
        await client.set_flow_run_state(flow_run.id, named, force=True)
