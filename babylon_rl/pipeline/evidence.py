"""Which evidence a model faces."""

from collections.abc import Sequence
from datetime import datetime

from babylon_rl.envs.loading import ReplayLoader
from babylon_rl.evaluation.episodes import scenario_evidence, snapshot_evidence
from babylon_rl.evaluation.runner import EvalSet
from babylon_rl.evaluation.selection import EarlierRuns, replay_evidence
from babylon_rl.game.chat import PromptForm
from babylon_rl.pipeline.holdout import choose_evidence
from babylon_rl.settings import DEFAULT_ARCHETYPE, Settings
from babylon_rl.settings.serve import Scope
from babylon_rl.store.database import Store
from babylon_rl.store.unseen import seen_in_training, unseen_amounts
from babylon_rl.store.versions import ModelVersion

_COMPACT_BELOW = 250


async def gather_evidence(
    store: Store,
    settings: Settings,
    tried: Sequence[ModelVersion],
    seed: str,
    earlier: EarlierRuns | None = None,
) -> EvalSet:
    """Return the evidence for a trial or a comparison.

    `tried` are the registry's versions among the players, with the one on trial first.
    """
    kind = (await choose_evidence(store, settings, tried)).kind
    persona = _persona(tried)
    if kind == "replay":
        loader = ReplayLoader(settings.rewards, settings.rules, settings.ingest)
        names = [model.version for model in tried]
        scope: Scope = "trades" if {model.scope for model in tried} == {"trades"} else "decisions"
        return await replay_evidence(
            store, loader, settings.benchmark, names, persona, earlier, scope
        )
    if kind == "snapshots":
        return snapshot_evidence(settings.benchmark, settings.rules, persona)
    seed = f"{settings.training.seed}/{seed}"
    return scenario_evidence(
        settings.benchmark, settings.rules, seed, _form(settings, tried), persona
    )


async def logs_to_replay(store: Store, tried: Sequence[ModelVersion]) -> dict[datetime, int]:
    """Return how much there is to replay in each hour. It reads only the hours' totals."""
    async with store.read() as db:
        seen = await seen_in_training(db, [model.version for model in tried])
        return await unseen_amounts(db, seen.last_hour, _persona(tried))


def _persona(tried: Sequence[ModelVersion]) -> str | None:
    return tried[0].archetype if tried and tried[0].archetype != DEFAULT_ARCHETYPE else None


def _form(settings: Settings, tried: Sequence[ModelVersion]) -> PromptForm:
    """Return the set form, or else the one nearer in length to the prompts trained on."""
    length = tried[0].metrics["prompt_tokens"] if tried else None
    if length:
        return settings.benchmark.prompts or ("compact" if length < _COMPACT_BELOW else "full")
    return settings.benchmark.prompts or settings.online.prompts
