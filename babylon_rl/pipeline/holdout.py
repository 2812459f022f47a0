"""Which kind of evidence the gate judges by, and what is kept from training to supply it."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime

from babylon_rl.settings import Settings
from babylon_rl.store.database import Store
from babylon_rl.store.training_pool import has_logs_to_replay, newest_start, settled_hours
from babylon_rl.store.unseen import unseen_amounts
from babylon_rl.store.versions import ModelVersion, list_versions


@dataclass(frozen=True)
class EvidenceChoice:
    """A kind of evidence, which is `replay`, `scenarios` or `snapshots`, and why it was chosen."""

    kind: str
    reason: str


async def choose_evidence(
    store: Store, settings: Settings, tried: Sequence[ModelVersion] = ()
) -> EvidenceChoice:
    """Return the evidence that `benchmark.evidence` names or, for `auto`, that suits the models.

    The scenarios speak only for models that have learnt from nothing but episodes. `tried` are the
    versions to be measured; without any, the choice is for the one that these settings would train.
    """
    benchmark = settings.benchmark
    if benchmark.evidence != "auto":
        return EvidenceChoice(benchmark.evidence, "benchmark.evidence names it.")
    if benchmark.snapshots:
        return EvidenceChoice("snapshots", "benchmark.snapshots is set.")
    if benchmark.archetypes:
        return EvidenceChoice("scenarios", "benchmark.archetypes is set.")
    for trained_under in [model.settings for model in tried] or [settings.public()]:
        if trained_under["training"]["mode"] != "offline" and trained_under["online"]["bridge_url"]:
            return EvidenceChoice("replay", "The model learns from the game's bridge.")
    async with store.read() as db:
        if await has_logs_to_replay(db):
            return EvidenceChoice("replay", "The store holds real logs, or a game's market tables.")
    return EvidenceChoice("scenarios", "The store holds no real logs, and no market tables.")


async def held_out_from(store: Store, settings: Settings) -> datetime | None:
    """Return the first hour that is kept from training for replay, if any is.

    Logs that all came before the first version give it their newest hours to be judged on. Once
    logs have gone on after a version, each is judged on those that follow it, and none is held out.
    """
    if (await choose_evidence(store, settings)).kind != "replay":
        return None
    async with store.read() as db:
        hours, newest = await settled_hours(db), await newest_start(db)
    if await list_versions(store, archetype=settings.training.archetype, up_to=newest, last=1):
        return None
    benchmark = settings.benchmark
    count = min(benchmark.holdout_hours, int(benchmark.holdout_share * len(hours)))
    return hours[count - 1] if count else None


async def cut_after(store: Store, settings: Settings, last_hour: datetime) -> datetime | None:
    """Return when the logs begin that would judge a version trained up to this hour, if any have.

    No agent that decided then could have known a later result, so training is shown none.
    """
    if (await choose_evidence(store, settings)).kind != "replay":
        return None
    async with store.read() as db:
        hours = await unseen_amounts(db, last_hour, None)
    return min((hour for hour in hours if hour > last_hour), default=None)
