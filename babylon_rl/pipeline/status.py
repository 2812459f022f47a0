"""Where an archetype stands: what serves its agents, what is waiting, and what comes next."""

from pydantic import BaseModel

from babylon_rl.pipeline.holdout import EvidenceChoice, choose_evidence
from babylon_rl.pipeline.next_action import ActionKind, next_action
from babylon_rl.pipeline.readiness import StartingPoint, plan_training
from babylon_rl.settings import Settings
from babylon_rl.store.database import Store
from babylon_rl.store.deployments import live_version
from babylon_rl.store.states import WAITING, Standing, VersionState, read_standings
from babylon_rl.store.versions import newest_version


class ArchetypeStatus(BaseModel):
    """What `status` shows of one archetype."""

    archetype: str
    live_version: str | None
    versions: list[Standing]
    """Its canary, the versions that are waiting, and the newest unless that is live."""
    next_action: ActionKind
    next_reason: str
    ready: bool
    """Whether there is enough to train on. `reason`, `missing` and `start` go with it."""
    reason: str
    missing: dict[str, int]
    start: StartingPoint
    evidence: EvidenceChoice
    """What the gate would judge a new version by."""
    warnings: list[str]


async def archetype_status(store: Store, settings: Settings, archetype: str) -> ArchetypeStatus:
    """Return where an archetype stands, without writing anything."""
    settings = settings.for_archetype(archetype)
    action = await next_action(store, settings, archetype)
    plan = action.plan or await plan_training(store, settings)
    newest = await newest_version(store, archetype)
    async with store.read() as db:
        standings = await read_standings(db, archetype)
    shown = [
        standing
        for standing in standings
        if standing.state in {*WAITING, VersionState.CANARY}
        or (standing is standings[-1] and standing.state is not VersionState.LIVE)
    ]
    return ArchetypeStatus(
        archetype=archetype,
        live_version=await live_version(store, archetype),
        versions=shown,
        next_action=action.kind,
        next_reason=action.reason,
        ready=plan.ready,
        reason=plan.reason,
        missing=plan.missing,
        start=plan.start,
        evidence=await choose_evidence(store, settings),
        warnings=[f"{newest.version}: {text}" for text in newest.warnings] if newest else [],
    )
