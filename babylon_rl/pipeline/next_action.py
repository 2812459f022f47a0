"""What is outstanding for an archetype. Every flow and command that needs to know asks here."""

from collections.abc import Collection
from dataclasses import dataclass
from enum import StrEnum

from babylon_rl.pipeline.candidate import interrupted_batch
from babylon_rl.pipeline.readiness import Plan, plan_training
from babylon_rl.pipeline.trial import version_with_new_evidence
from babylon_rl.release.deployments import may_promote
from babylon_rl.settings import Settings
from babylon_rl.store.database import Store
from babylon_rl.store.states import AWAITING_VERDICT, VersionState
from babylon_rl.store.versions import list_versions


class ActionKind(StrEnum):
    """What a run can do for an archetype, from the most urgent."""

    DEPLOY = "deploy"
    JUDGE = "judge"
    RESUME = "resume"
    TRAIN = "train"
    WAIT = "wait"


@dataclass(frozen=True)
class NextAction:
    """The next thing to do for an archetype, and why."""

    archetype: str
    kind: ActionKind
    reason: str
    version: str | None = None
    """The version to deploy or judge."""
    batch_id: int | None = None
    """The batch whose training is to be resumed."""
    plan: Plan | None = None
    """What to train on or, when waiting, what is missing."""

    @property
    def is_due(self) -> bool:
        """Tell whether there is anything to do."""
        return self.kind is not ActionKind.WAIT


async def next_action(
    store: Store, settings: Settings, archetype: str, done: Collection[str] = ()
) -> NextAction:
    """Return what a run would do next for an archetype. It writes nothing and needs no GPU.

    `done` are the versions that the run has dealt with already, so that it ends.
    """
    settings = settings.for_archetype(archetype)
    if action := await unfinished_action(store, settings, archetype, done):
        return action
    version = await version_with_new_evidence(store, settings)
    if version and version not in done:
        reason = f"There is new evidence to judge {version} by."
        return NextAction(archetype, ActionKind.JUDGE, reason, version)
    if batch_id := await interrupted_batch(store, settings):
        reason = "An interrupted training can be resumed."
        return NextAction(archetype, ActionKind.RESUME, reason, batch_id=batch_id)
    plan = await plan_training(store, settings)
    kind = ActionKind.TRAIN if plan.ready else ActionKind.WAIT
    return NextAction(archetype, kind, plan.reason, plan=plan)


async def unfinished_action(
    store: Store,
    settings: Settings,
    archetype: str,
    done: Collection[str] = (),
    only: str | None = None,
) -> NextAction | None:
    """Return the part of `next_action` that the states of the versions alone decide.

    With `only`, it looks at that one version.
    A version that has passed and waits for a canary holds up nothing but its own deploy.
    """
    unfinished = await list_versions(
        store,
        archetype=archetype,
        states={*AWAITING_VERDICT, VersionState.PASSED},
        names=[only] if only else None,
    )
    for model in reversed(unfinished):
        version = model.version
        if version in done or not model.has_adapter:
            continue
        if model.state in AWAITING_VERDICT:
            reason = f"{version} is to be judged. {model.state_reason}"
            return NextAction(archetype, ActionKind.JUDGE, reason, version)
        async with store.read() as db:
            if await may_promote(db, version) and not settings.gate.judge_only:
                reason = f"{version} has passed the gate, and is to be deployed."
                return NextAction(archetype, ActionKind.DEPLOY, reason, version)
    return None
