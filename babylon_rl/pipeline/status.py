"""Where an archetype stands: what serves its agents, what is waiting, and what comes next."""

from pydantic import BaseModel

from babylon_rl.pipeline.holdout import EvidenceChoice, choose_evidence
from babylon_rl.pipeline.next_action import ActionKind, next_action
from babylon_rl.pipeline.readiness import StartingPoint, plan_training
from babylon_rl.settings import DEFAULT_ARCHETYPE, Settings
from babylon_rl.store.database import Store
from babylon_rl.store.deployments import Routes, current_routes, live_in
from babylon_rl.store.shadows import current_shadows
from babylon_rl.store.states import WAITING, Standing, VersionState, read_standings
from babylon_rl.store.versions import newest_version
from babylon_rl.store.watches import read_watch


class Canary(BaseModel):
    """A version that some of an archetype's agents get in place of the live one."""

    version: str
    percent: int
    agents: list[str]
    audience: str
    """The two above, in words."""


class ArchetypeStatus(BaseModel):
    """What `status` shows of one archetype."""

    archetype: str
    live_version: str | None
    canary: Canary | None
    watch: dict[str, str]
    """What the watch last concluded of the live version and of the canary, by version."""
    shadow: str | None
    """The version that the gateway also asks, without showing its replies to any agent."""
    versions: list[Standing]
    """Its canary, the versions that are waiting, and the newest unless that is live."""
    next_action: ActionKind
    next_reason: str
    ready: bool
    """Whether there is enough to train on. `reason`, `missing` and `start` go with it."""
    reason: str
    missing: dict[str, int]
    causes: dict[str, int]
    """If groups are missing, the trajectories that bring nothing new, counted by cause."""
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
    routes = await current_routes(store)
    live, canary = live_in(routes, archetype), _canary(routes, archetype)
    async with store.read() as db:
        standings = await read_standings(db, archetype)
        watches = [await read_watch(db, name) for name in (live, canary and canary.version) if name]
    shown = [
        standing
        for standing in standings
        if standing.state in {*WAITING, VersionState.CANARY}
        or (standing is standings[-1] and standing.state is not VersionState.LIVE)
    ]
    shadows = {shadow.archetype: shadow.version for shadow in await current_shadows(store)}
    return ArchetypeStatus(
        archetype=archetype,
        live_version=live,
        canary=canary,
        watch={watch.version: watch.finding for watch in watches if watch and watch.finding},
        shadow=shadows.get(archetype),
        versions=shown,
        next_action=action.kind,
        next_reason=action.reason,
        ready=plan.ready,
        reason=plan.reason,
        missing=plan.missing,
        causes=plan.causes,
        start=plan.start,
        evidence=await choose_evidence(store, settings),
        warnings=[f"{newest.version}: {text}" for text in newest.warnings] if newest else [],
    )


def _canary(routes: Routes, archetype: str) -> Canary | None:
    """Return the archetype's canary or, while it has no live version of its own, the default's."""
    for route in filter(None, map(routes.get, (archetype, DEFAULT_ARCHETYPE))):
        if route.canary:
            return Canary(
                version=route.canary,
                percent=route.percent,
                agents=route.agents,
                audience=route.audience,
            )
        if route.version:
            break
    return None
