"""Which evidence a model faces."""

from collections.abc import Sequence

from babylon_rl.evaluation.episodes import scenario_evidence, snapshot_evidence
from babylon_rl.evaluation.runner import EvalSet
from babylon_rl.evaluation.selection import EarlierRuns, replay_evidence
from babylon_rl.game.chat import PromptForm
from babylon_rl.pipeline.holdout import choose_evidence
from babylon_rl.rewards.histories import SharingLoader
from babylon_rl.settings import DEFAULT_ARCHETYPE, Settings
from babylon_rl.store.database import Store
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
    archetype = tried[0].archetype if tried else DEFAULT_ARCHETYPE
    persona = None if archetype == DEFAULT_ARCHETYPE else archetype
    if kind == "replay":
        loader = SharingLoader(settings.rewards, settings.rules, settings.ingest)
        names = [model.version for model in tried]
        return await replay_evidence(store, loader, settings.benchmark, names, persona, earlier)
    if kind == "snapshots":
        return snapshot_evidence(settings.benchmark, settings.rules, persona)
    seed = f"{settings.training.seed}/{seed}"
    return scenario_evidence(
        settings.benchmark, settings.rules, seed, _form(settings, tried), persona
    )


def _form(settings: Settings, tried: Sequence[ModelVersion]) -> PromptForm:
    """Return the set form, or else the one nearer in length to the prompts trained on."""
    length = tried[0].metrics["prompt_tokens"] if tried else None
    if length:
        return settings.benchmark.prompts or ("compact" if length < _COMPACT_BELOW else "full")
    return settings.benchmark.prompts or settings.online.prompts
