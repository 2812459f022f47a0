"""Which evidence a model faces."""

from collections.abc import Sequence

from babylon_rl.evaluation.episodes import EvalSet, scenario_evidence, snapshot_evidence
from babylon_rl.evaluation.replay import replay_evidence
from babylon_rl.game.chat import PromptForm
from babylon_rl.pipeline.holdout import choose_evidence
from babylon_rl.settings import DEFAULT_ARCHETYPE, Settings
from babylon_rl.store.database import Store
from babylon_rl.store.versions import ModelVersion

_COMPACT_BELOW = 250


async def gather_evidence(
    store: Store, settings: Settings, tried: Sequence[ModelVersion], seed: str
) -> EvalSet:
    """`tried` are the registry's versions among the players, the one on trial first."""
    kind = (await choose_evidence(store, settings, tried)).kind
    archetype = tried[0].archetype if tried else DEFAULT_ARCHETYPE
    persona = None if archetype == DEFAULT_ARCHETYPE else archetype
    if kind == "replay":
        return await replay_evidence(store, settings, [one.version for one in tried], archetype)
    if kind == "snapshots":
        return snapshot_evidence(settings.benchmark, settings.rules, persona)
    seed = f"{settings.training.seed}/{seed}"
    return scenario_evidence(
        settings.benchmark, settings.rules, seed, _form(settings, tried), persona
    )


def _form(settings: Settings, tried: Sequence[ModelVersion]) -> PromptForm:
    """Unless it is set, the form nearer in length to the prompts that the model was trained on."""
    if length := tried and tried[0].metrics["prompt_tokens"]:
        return settings.benchmark.prompts or ("compact" if length < _COMPACT_BELOW else "full")
    return settings.benchmark.prompts or settings.online.prompts
