"""The hourly loop: from agents' logs to a better model, deployed only if shown to be better."""

from contextlib import suppress

from prefect import flow

from babylon_rl.errors import BabylonError
from babylon_rl.flows.parameters import Overrides, Source
from babylon_rl.store.runs import RunResult
from babylon_rl.store.versions import Verdict
from babylon_rl.tasks.data import ingest, score, select_batch
from babylon_rl.tasks.machine import check_machine, prune
from babylon_rl.tasks.models import benchmark, deploy, fit, gate
from babylon_rl.tasks.release import archive
from babylon_rl.tasks.runs import recorded_run
from babylon_rl.tasks.secrets import resolve_settings


@flow(name="train", persist_result=False)
async def train(
    sources: list[Source] | None = None,
    profile: str | None = None,
    overrides: Overrides | None = None,
) -> RunResult:
    """Do whatever is outstanding, so that a missed, late or repeated run is harmless.

    Args:
        sources: Files, folders or `s3://` URLs of logs. With none, DATABASE_URL is read.
        profile: The profile of settings to start from.
        overrides: Settings by dotted name. Secrets belong in the environment, not here.
    """
    settings = await resolve_settings(overrides, profile)
    await check_machine(settings)
    async with recorded_run(settings) as run:
        with suppress(BabylonError, OSError):  # Its failure shows, and stops nothing.
            await prune(settings)
        await ingest(settings, sources or [])
        await score(settings)

        version = await run.unfinished_version() or await run.version_with_new_evidence()
        if version is None:
            batch_id, reason = await select_batch(settings)
            if batch_id is None:
                return await run.not_ready(reason)
            version = await fit(settings, batch_id)

        await archive(settings, version)
        await benchmark(settings, version)
        if await gate(settings, version) is Verdict.PROMOTED and not settings.gate.judge_only:
            await deploy(settings, version)
        return await run.judged(version)
