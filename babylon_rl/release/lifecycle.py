"""What a deploy or a rollback does to the states of versions.

It happens in the deployment's own transaction, so states and routes can never disagree.
"""

from collections.abc import Collection, Sequence

from babylon_rl.store.database import Connection
from babylon_rl.store.deployments import Deployment, live_in, read_routes
from babylon_rl.store.states import (
    DISTRUSTED,
    SERVING,
    WAITING,
    Standing,
    VersionState,
    move,
    read_standing,
    read_standings,
)
from babylon_rl.store.watches import delete_watch


async def follow_deployment(db: Connection, before: Deployment | None, after: Deployment) -> None:
    """Move every version that a new deployment affects."""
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

    A descendant that is serving agents has a record of its own, so it and its line are spared.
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
    """End the wait of the archetype's older versions, as this one has passed or gone live."""
    winner = await read_standing(db, version)
    for waiting in await read_standings(db, winner.archetype, WAITING):
        if waiting.batch_id < winner.batch_id:
            await move(db, waiting.version, VersionState.SUPERSEDED, f"{version} overtook it.")


async def judge_again(db: Connection, version: str, live: str | None) -> None:
    """Send a version back for a trial, because its last was against a model no longer live."""
    reason = f"The live model is now {live or 'the base model'}, so it is judged again."
    await move(db, version, VersionState.TRAINED, reason)


async def _reopen_stale_trials(db: Connection) -> None:
    """Look at every archetype, since one with no adapter of its own faces the default's."""
    routes = await read_routes(db)
    for standing in await read_standings(db, states={VersionState.MEASURED, VersionState.PASSED}):
        live = live_in(routes, standing.archetype)
        if standing.incumbent != live:
            await judge_again(db, standing.version, live)
