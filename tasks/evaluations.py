"""The benchmarks that are no stage of the loop."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, nullcontext
from typing import Any

from babylon_rl.pipeline.comparison import ab_test, benchmark_model
from babylon_rl.settings import Settings
from babylon_rl.store.database import Store, open_store
from babylon_rl.store.leases import TRAINING, lease
from babylon_rl.tasks.policy import HOUR, publish, stage


@stage(6 * HOUR)
async def measure(settings: Settings, model: str | None) -> dict[str, Any]:
    """Benchmark one model, and publish its figures."""
    async with _store_and_cards(settings) as store:
        return await _published("model-benchmark", await benchmark_model(store, settings, model))


@stage(6 * HOUR)
async def compare(settings: Settings, model_a: str, model_b: str) -> dict[str, Any]:
    """Run an A/B test of two models, and publish their figures."""
    async with _store_and_cards(settings) as store:
        return await _published("ab-test", await ab_test(store, settings, model_a, model_b))


@asynccontextmanager
async def _store_and_cards(settings: Settings) -> AsyncIterator[Store]:
    """Models that run on the worker's own cards take turns with training."""
    shares_cards = settings.hardware.gpus and not settings.vllm.url
    async with (
        open_store(settings) as store,
        lease(store, TRAINING) if shares_cards else nullcontext(),
    ):
        yield store


async def _published(key: str, result: dict[str, Any]) -> dict[str, Any]:
    rows = [{"player": player, **figures} for player, figures in result["summary"].items()]
    await publish(key, f"{result['reason']} The report is at {result['report_path']}.", rows)
    return result
