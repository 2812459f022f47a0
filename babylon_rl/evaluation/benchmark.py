"""The benchmark: a candidate and the live model play the same fresh worlds."""

from pathlib import Path
from typing import Any

from pydantic import BaseModel, computed_field

from babylon_rl.evaluation.play import Play, model_policy, oracle_policy, play, scripted_policy
from babylon_rl.evaluation.statistics import Estimate
from babylon_rl.market.world import World, make_world
from babylon_rl.progress import in_thread
from babylon_rl.release.deployments import live_version
from babylon_rl.release.registry import ModelVersion, get_version, update_version
from babylon_rl.settings import BenchmarkSettings, Settings
from babylon_rl.storage.store import Store


class Benchmark(BaseModel):
    seed: str
    incumbent_version: str | None
    """None is the base model."""
    candidate: Play
    incumbent: Play
    scripted: Play
    oracle: Play

    @computed_field  # type: ignore[prop-decorator]
    @property
    def summary(self) -> dict[str, dict[str, Any]]:
        """For each player, the mean P&L per episode with the half-width of its 95% interval."""
        return {
            name: {
                "pnl": (estimate := Estimate.of(played.pnl)).mean,
                "margin": estimate.margin(0.025),
                "episodes": estimate.count,
                "decisions": played.decisions,
                "readable": 1 - played.unreadable / played.decisions,
                "staked": played.staked / estimate.count,
                "refused": played.refused,
            }
            for name, played in self
            if isinstance(played, Play)
        }


async def benchmark(store: Store, settings: Settings, version: str) -> Benchmark:
    """Play and store a version's benchmark, unless it has one against the model now live."""
    candidate = await get_version(store, version)
    live = await live_version(store, candidate.archetype)
    if candidate.benchmark and candidate.benchmark["incumbent_version"] == live:
        return Benchmark.model_validate(candidate.benchmark)
    incumbent = await get_version(store, live) if live else None

    # Logs are drawn from seeds that begin "logs/", so no model has trained on these worlds.
    seed = f"benchmark/{settings.training.seed}/{version}"
    worlds = [make_world(f"{seed}/{number}") for number in range(settings.benchmark.episodes)]

    chosen = _suited(settings.benchmark, candidate)

    async def play_model(label: str, base_model: str, adapter: Path | None) -> Play:
        return await in_thread(_play_model, label, base_model, adapter, worlds, chosen)

    result = Benchmark(
        seed=seed,
        incumbent_version=live,
        candidate=await play_model(version, candidate.base_model, candidate.adapter_path),
        incumbent=await play_model(
            live or "the base model",
            (incumbent or candidate).base_model,
            incumbent.adapter_path if incumbent else None,
        ),
        scripted=play(scripted_policy(seed), worlds, "Playing the scripted agents"),
        oracle=play(oracle_policy, worlds, "Playing the oracle"),
    )
    await update_version(store, version, benchmark=result.model_dump(), verdict=None, reason=None)
    return result


def _suited(settings: BenchmarkSettings, candidate: ModelVersion) -> BenchmarkSettings:
    """Unless they are set, prompts are in the form nearer in length to those it was trained on."""
    form = settings.prompts or ("compact" if candidate.metrics["prompt_tokens"] < 250 else "full")
    reply_tokens = settings.max_reply_tokens or {"compact": 64, "full": 192}[form]
    return settings.model_copy(update={"prompts": form, "max_reply_tokens": reply_tokens})


def _play_model(
    name: str,
    base_model: str,
    adapter: Path | None,
    worlds: list[World],
    settings: BenchmarkSettings,
) -> Play:
    from babylon_rl.inference.local import LocalModel  # A run with nothing to do needs no torch.

    model, reply_tokens = LocalModel(base_model, adapter), settings.max_reply_tokens
    assert settings.prompts and reply_tokens  # noqa: PT018
    policy = model_policy(
        lambda prompts: model.answer(prompts, reply_tokens, settings.batch_size),
        settings.prompts,
    )
    return play(policy, worlds, f"Playing {name}")
