"""What a trial and its verdict do to a version's state.

An operator may put any version on trial. One that has served agents, or is tainted, gets its
verdict and keeps its state, so that no run deploys it unasked.
"""

from collections.abc import Mapping
from typing import Any

from babylon_rl.errors import BabylonError
from babylon_rl.release.lifecycle import judge_again, supersede_older
from babylon_rl.store.database import Connection, Store
from babylon_rl.store.deployments import live_in, read_routes
from babylon_rl.store.states import (
    TRANSITIONS,
    WAITING,
    VersionState,
    move,
    read_standing,
    read_standings,
)
from babylon_rl.store.versions import Verdict, list_versions, save_benchmark, save_verdict


async def record_trial(store: Store, version: str, benchmark: Mapping[str, Any]) -> None:
    """Store the summary of a version's trial, in place of its last trial and verdict."""
    async with store.write() as db:
        await save_benchmark(db, version, benchmark)
        await save_verdict(db, version, None, None)
        if VersionState.MEASURED in TRANSITIONS[(await read_standing(db, version)).state]:
            await move(db, version, VersionState.MEASURED, "It waits for its verdict.")


async def record_verdict(
    store: Store,
    version: str,
    verdict: Verdict,
    reason: str,
    *,
    judge_only: bool = False,
    awaits_evidence: bool = False,
) -> None:
    """Store the verdict on a version's recorded trial, and move the version on.

    With `judge_only` a version that passes is held for an operator. With `awaits_evidence` an
    inconclusive one is judged again as markets resolve.
    """
    async with store.write() as db:
        await save_verdict(db, version, verdict, reason)
        standing = await read_standing(db, version)
        if standing.state is not VersionState.MEASURED:
            return
        live = live_in(await read_routes(db), standing.archetype)
        if verdict is Verdict.REJECTED:
            await move(db, version, VersionState.REJECTED, reason)
        elif verdict is Verdict.INCONCLUSIVE and awaits_evidence:
            await move(db, version, VersionState.COLLECTING, reason)
            await _limit_collecting(db, standing.archetype)
        elif verdict is Verdict.INCONCLUSIVE:
            await move(db, version, VersionState.INCONCLUSIVE, reason)
        elif judge_only:
            await move(db, version, VersionState.HELD, reason)
        elif standing.incumbent != live:  # It changed during the trial.
            await judge_again(db, version, live)
        else:
            await move(db, version, VersionState.PASSED, reason)
            await supersede_older(db, version)


async def record_trial_failure(store: Store, version: str, error: BabylonError) -> None:
    """Note that a version could not be tried. After two failures the loop goes on without it."""
    reason = f"Its trial failed. {error} Then run `babylon-rl gate {version}`."
    async with store.write() as db:
        state = (await read_standing(db, version)).state
        if state is VersionState.TRAINED:
            await move(db, version, VersionState.RETRYING, reason)
        elif state in (VersionState.RETRYING, VersionState.COLLECTING):
            await save_verdict(db, version, Verdict.INCONCLUSIVE, reason)
            await move(db, version, VersionState.INCONCLUSIVE, reason)


async def record_lost_adapters(store: Store) -> None:
    """Give up on each waiting version whose adapter is no longer in the home."""
    for model in await list_versions(store, states=WAITING):
        if not model.has_adapter:
            reason = (
                f"Its adapter is missing from {model.adapter_path}. "
                f"Restore it, and run `babylon-rl gate {model.version}`."
            )
            async with store.write() as db:
                if (await read_standing(db, model.version)).state in WAITING:
                    await move(db, model.version, VersionState.LOST, reason)


async def _limit_collecting(db: Connection, archetype: str) -> None:
    """Keep the newest, and the most promising of the others. Each costs a trial an hour."""
    *older, _ = await read_standings(db, archetype, {VersionState.COLLECTING})
    for standing in older:
        best = max(older, key=lambda other: other.promise or 0)
        if standing is not best:
            reason = (
                f"{best.version} is more promising, and took its place in the wait for evidence."
            )
            await move(db, standing.version, VersionState.SUPERSEDED, reason)
