"""What trials, deploys and rollbacks do to versions' states, and each version's past.

It happens in the deployment's own transaction, so states never disagree with what is served.
A *tainted* version is one that was trained from a version that has been rolled back.

An operator may put any version on trial. One that has served agents, or is tainted, gets its
verdict and keeps its state, so that no run deploys it unasked.
"""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from pydantic import BaseModel
from sqlalchemy import select

from babylon_rl.errors import BabylonError
from babylon_rl.store.database import Connection, Store, fetch
from babylon_rl.store.registry.deployments import Deployment, delete_watch, live_in, read_routes
from babylon_rl.store.registry.states import (
    DISTRUSTED,
    SERVING,
    TRANSITIONS,
    WAITING,
    Standing,
    Transition,
    VersionState,
    move,
    read_standing,
    read_standings,
)
from babylon_rl.store.registry.versions import Verdict, list_versions, save_benchmark, save_verdict
from babylon_rl.store.tables import deployments, transitions, versions

_MOST_ANCESTORS = 24


async def follow_deployment(db: Connection, before: Deployment | None, after: Deployment) -> None:
    """Change the state of every version that the new deployment, `after`, affects."""
    why = f" {after.reason}" if after.reason else ""
    ended = before.serving - after.serving if before else set()
    for version in sorted(ended):
        await delete_watch(db, version)
        if after.is_rollback:
            await move(db, version, VersionState.ROLLED_BACK, f"It was rolled back.{why}")
        else:
            successor = after.canary or after.version
            await move(db, version, VersionState.RETIRED, f"{successor} replaced it.")
    if after.canary:
        await move(db, after.canary, VersionState.CANARY, f"It serves {after.audience}.{why}")
    if after.version and after.version != (before and before.version):
        reason = "A rollback returned to it." if after.is_rollback else f"It was deployed.{why}"
        await move(db, after.version, VersionState.LIVE, reason)
        await supersede_older(db, after.version)
    if after.is_rollback:
        standings = await read_standings(db, after.archetype)
        for version, ancestor in descendants_to_taint(standings, ended).items():
            reason = f"It descends from {ancestor}, which was rolled back."
            await move(db, version, VersionState.TAINTED, reason)
    await _reopen_stale_trials(db)


def descendants_to_taint(
    standings: Sequence[Standing], rolled_back: Collection[str]
) -> dict[str, str]:
    """Return the versions that a rollback taints, each with its rolled-back ancestor.

    A descendant that is serving agents has results of its own, so it and its heirs are spared.
    """
    ancestors = {version: version for version in rolled_back}
    tainted = {}
    for standing in standings:  # Parents come before their children.
        if standing.parent in ancestors and standing.state not in SERVING:
            ancestor = ancestors.setdefault(standing.version, ancestors[standing.parent])
            if standing.state not in DISTRUSTED:
                tainted[standing.version] = ancestor
    return tainted


async def supersede_older(db: Connection, version: str) -> None:
    """Mark the archetype's older waiting versions superseded, as this one passed or went live."""
    winner = await read_standing(db, version)
    for waiting in await read_standings(db, winner.archetype, WAITING):
        if waiting.batch_id < winner.batch_id:
            await move(db, waiting.version, VersionState.SUPERSEDED, f"{version} overtook it.")


async def judge_again(db: Connection, version: str, live: str | None) -> None:
    """Send a version back for a trial, because its last was against a model no longer live."""
    reason = f"The live model is now {live or 'the base model'}, so it is judged again."
    await move(db, version, VersionState.TRAINED, reason)


async def _reopen_stale_trials(db: Connection) -> None:
    """Send back for trial each version, of any archetype, whose incumbent is no longer live."""
    routes = await read_routes(db)
    for standing in await read_standings(db, states={VersionState.MEASURED, VersionState.PASSED}):
        live = live_in(routes, standing.archetype)
        if standing.incumbent != live:
            await judge_again(db, standing.version, live)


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
    """Note that a version could not be tried. It gets one more attempt, and keeps its evidence."""
    reason = f"Its trial failed. {error} Then run `babylon-rl gate {version}`."
    async with store.write() as db:
        state = (await read_standing(db, version)).state
        if state in (VersionState.TRAINED, VersionState.COLLECTING):
            await move(db, version, VersionState.RETRYING, reason)
        elif state is VersionState.RETRYING:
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
    """Of versions awaiting evidence, keep the newest and the best other. Each costs a trial."""
    *older, _ = await read_standings(db, archetype, {VersionState.COLLECTING})
    ranked = sorted(older, key=lambda standing: -(standing.promise or 0))
    for standing in ranked[1:]:
        why = f"{ranked[0].version} is more promising, and took its place in the wait for evidence."
        await move(db, standing.version, VersionState.SUPERSEDED, why)


class Lineage(BaseModel):
    """Where a version comes from, what came of it, and what happened to it."""

    ancestors: list[Standing]
    """Its nearest ancestors, up to 24, oldest first."""
    children: list[str]
    transitions: list[Transition]
    deployments: list[Deployment]
    """The deployments after which it was live or a canary."""


async def read_lineage(db: Connection, version: str) -> Lineage:
    """Return the lineage of a version that exists."""
    line = [await read_standing(db, version)]
    while (parent := line[0].parent) and len(line) <= _MOST_ANCESTORS:
        line.insert(0, await read_standing(db, parent))
    children = select(versions.c.version).where(versions.c.parent == version)
    moves = select(transitions).where(transitions.c.version == version).order_by(transitions.c.id)
    serves = (deployments.c.version == version) | (deployments.c.canary == version)
    served = select(deployments).where(serves).order_by(deployments.c.id)
    return Lineage(
        ancestors=line[:-1],
        children=list(await db.scalars(children.order_by(versions.c.batch_id))),
        transitions=await fetch(db, Transition, moves),
        deployments=await fetch(db, Deployment, served),
    )
