"""The benchmarks that are no stage of the loop."""

from typing import Any

from prefect import task
from prefect.cache_policies import NO_CACHE

from babylon_rl.evaluation.comparison import ab_test, benchmark_model
from babylon_rl.settings import Settings
from babylon_rl.storage.store import open_store
from babylon_rl.tasks.policy import HOUR, may_pass, publish

_evaluation = task(
    retries=2,
    retry_delay_seconds=[5, 30],
    retry_condition_fn=may_pass,
    timeout_seconds=6 * HOUR,
    cache_policy=NO_CACHE,
)


@_evaluation
async def measure(settings: Settings, model: str | None) -> dict[str, Any]:
    async with open_store(settings) as store:
        return await _published("model-benchmark", await benchmark_model(store, settings, model))


@_evaluation
async def compare(settings: Settings, model_a: str, model_b: str) -> dict[str, Any]:
    async with open_store(settings) as store:
        return await _published("ab-test", await ab_test(store, settings, model_a, model_b))


async def _published(key: str, result: dict[str, Any]) -> dict[str, Any]:
    rows = [{"player": player, **figures} for player, figures in result["summary"].items()]
    await publish(key, f"{result['reason']} The report is at {result['report_path']}.", rows)
    return result
