"""Where an archetype stands: what serves its agents, what became of its data, and what is next."""

from collections import Counter

from pydantic import BaseModel

from babylon_rl.envs.loading import ReplayLoader
from babylon_rl.game.causes import describe
from babylon_rl.ingestion.catalogue import load_trajectories
from babylon_rl.ingestion.windows import Window
from babylon_rl.pipeline.holdout import EvidenceChoice, choose_evidence
from babylon_rl.pipeline.next_action import ActionKind, next_action
from babylon_rl.pipeline.readiness import (
    _SIGNALS,
    _WHY_NOT_NEW,
    StartingPoint,
    _pool,
    plan_training,
)
from babylon_rl.settings import DEFAULT_ARCHETYPE, Settings
from babylon_rl.store.database import Store
from babylon_rl.store.deployments import Routes, current_routes, live_in
from babylon_rl.store.funnel import NOT_REACHED, Stage, funnel_counts
from babylon_rl.store.score_listings import newest_scored
from babylon_rl.store.shadows import current_shadows
from babylon_rl.store.states import WAITING, Standing, VersionState, read_standings
from babylon_rl.store.training_pool import count_not_new, past_batches
from babylon_rl.store.versions import list_versions, newest_version
from babylon_rl.store.watches import read_watch

_TRAJECTORIES_TRIED = 30
_KEPT_FROM_TRAINING = ("not_for_training", "other_archetype", "other_window", "held_out", "pruned")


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
    objective: str
    start: StartingPoint
    evidence: EvidenceChoice
    """What the gate would judge a new version by."""
    unreplayable: str | None
    """If that is replay and none of the newest prompts can be replayed, why not."""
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
    evidence = await choose_evidence(store, settings)
    unreplayable = await _why_unreplayable(store, settings) if evidence.kind == "replay" else None
    warnings = [f"{newest.version}: {text}" for text in newest.warnings] if newest else []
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
        objective=plan.objective,
        start=plan.start,
        evidence=evidence,
        unreplayable=unreplayable,
        warnings=[unreplayable, *warnings] if unreplayable else warnings,
    )


async def training_funnel(store: Store, settings: Settings) -> list[Stage]:
    """Follow the store's trajectories to those that the archetype's newest version trained on.

    The counts and their words are those with which the loop says why it waits.
    """
    pool, objective = await _pool(store, settings), (await plan_training(store, settings)).objective
    async with store.read() as db:
        past = await past_batches(db, pool.archetype, parent=None)
        causes = await count_not_new(db, pool, _SIGNALS[objective], past)
    stages = [Stage("Accepted", (await funnel_counts(store)).accepted)]

    def narrow(name: str, lost: dict[str, int]) -> None:
        stages.append(Stage(name, stages[-1].reached - sum(lost.values()), lost))

    def take(*names: str) -> dict[str, int]:
        return {_WHY_NOT_NEW[name]: causes.pop(name) for name in names if name in causes}

    in_batches = sum(take("tried").values())
    narrow("Open to training", take(*_KEPT_FROM_TRAINING))
    narrow("With something to learn from", take(*causes))
    narrow("In a batch", {"new, and left for a later run": stages[-1].reached - in_batches})
    for model in await list_versions(store, archetype=pool.archetype, last=1):
        batch = min(model.trajectories, in_batches)  # Some may have been pruned or held out since.
        trained = min(model.metrics.get("trained", {}).get("trajectories", batch), batch)
        lost = {
            "only in earlier versions' batches": in_batches - batch,
            NOT_REACHED: batch - trained,
        }
        narrow(f"Trained on by {model.version}", lost)
    return stages


async def _why_unreplayable(store: Store, settings: Settings) -> str | None:
    loader = ReplayLoader(settings.rewards, settings.rules, settings.ingest)
    async with store.read() as db:
        hour, keys = await newest_scored(db, _TRAJECTORIES_TRIED)
        logs = await load_trajectories(db, keys)
        loaded = await loader.load(db, logs, Window.containing(hour) if hour else None)
    envs = [env for found in loaded.values() for env in found]
    if not envs or any(env.has_quotes and env.history.source for env in envs):
        return None
    why = "They have no market tables. Ingest the game's with the logs."
    if not any(env.has_quotes for env in envs):
        causes = describe(Counter(str(env.unpriced) for env in envs))
        why = f"There are {causes}. `babylon-rl doctor SOURCE` says more."
    return f"None of the newest {len(envs)} prompts can be replayed, as the gate must. {why}"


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
