"""The flow, on a real Prefect server."""

import asyncio
import json
from datetime import UTC, datetime

import pytest
from prefect import get_client
from prefect.artifacts import Artifact
from prefect.testing.utilities import prefect_test_harness

from babylon_rl.errors import ModelError, TrainingError, UnavailableError
from babylon_rl.evaluation.players import Stable
from babylon_rl.evaluation.runner import yardstick
from babylon_rl.flows.evaluate import ab_test, benchmark
from babylon_rl.flows.train import train
from babylon_rl.market.recorder import Recording, generate
from babylon_rl.release.registry import list_versions
from babylon_rl.release.runs import last_run
from babylon_rl.tasks import data, models, release
from babylon_rl.trajectories import ingest as intake

STAGES = [
    data.ingest,
    data.score,
    data.select_batch,
    models.fit,
    release.archive,
    models.benchmark,
    models.gate,
    models.deploy,
]


@pytest.fixture(scope="module", autouse=True)
def _prefect():
    with prefect_test_harness(server_startup_timeout=180):
        yield


@pytest.fixture
def store_server():
    return None


@pytest.fixture
def run(settings, tiny_model, logs, in_process):
    generate(logs, Recording(hours=3, agents=4))
    small = {
        "home": str(settings.home),
        "training.base_model": tiny_model,
        "readiness.min_groups": 2,
        "benchmark.runs": 3,
        "benchmark.max_reply_tokens": 4,
    }
    return lambda overrides=None: train([str(logs)], "cpu", small | (overrides or {}))


def oracle_for_adapters(_, model):
    return yardstick("oracle" if model.adapter else "nothing")


async def artifacts_since(start):
    async with get_client() as client:
        return {one.key for one in await client.read_artifacts() if one.created > start}


async def test_a_model_that_talks_nonsense_is_rejected_and_a_second_run_trains_nothing(run, store):
    first, second = await run(), await run()
    assert (first.outcome, first.version, first.live_version) == ("rejected", "v1.0.0", None)
    assert "unreadable" in first.reason
    assert first.pnl["candidate"] == first.pnl["incumbent"] == 0 < first.pnl["oracle"]
    assert (second.outcome, second.version) == ("not_ready", None)
    assert (len(await list_versions(store)), (await last_run(store))["outcome"]) == (1, "not_ready")


async def test_a_winner_is_deployed_and_every_stage_leaves_an_artifact(run, monkeypatch):
    """A tiny model cannot learn to trade, so the oracle plays for it. test_demo has no stand-in."""
    started = datetime.now(UTC)
    monkeypatch.setattr(Stable, "player", oracle_for_adapters)
    result = await run()
    assert (result.outcome, result.live_version) == ("promoted", "v1.0.0")
    windows = {f"window-2025-01-01t0{hour}" for hour in range(3)}
    table = json.loads((await Artifact.aget(min(windows))).data)
    assert {("groups kept", ""), ("groups dropped", "alone"), ("rewards", "spread")} <= {
        (row["what"], row["detail"]) for row in table
    }
    assert await artifacts_since(started) == windows | {"fit-progress", "fit-curve", "report"} | {
        task.name.replace("_", "-") for task in STAGES
    }
    assert all(task.retries and task.timeout_seconds for task in STAGES)


async def test_a_run_that_failed_in_the_benchmark_does_not_train_again(run, store, monkeypatch):
    def broken(*_):
        raise ModelError("The model is away.")

    with monkeypatch.context() as patch:
        patch.setattr(Stable, "player", broken)
        with pytest.raises(ModelError):
            await run()
    assert (await last_run(store))["reason"] == "The model is away."
    started = datetime.now(UTC)
    assert (await run()).version == "v1.0.0"
    assert await artifacts_since(started) == {
        "ingest",
        "score",
        "archive",
        "benchmark",
        "gate",
        "report",
    }


async def test_a_passing_fault_is_retried_and_a_lasting_one_is_not(run, store, monkeypatch):
    calls = []

    def counted(work, fail_first=False):
        async def attempt(*arguments):
            calls.append(work.__name__)
            if fail_first and len(calls) == 1:
                raise UnavailableError("Not now.")
            return await work(*arguments)

        return attempt

    monkeypatch.setattr(intake, "ingest", counted(intake.ingest, fail_first=True))
    monkeypatch.setattr(models, "train_candidate", counted(models.train_candidate))
    with pytest.raises(TrainingError):
        await run({"training.max_sample_tokens": 16})
    assert calls == ["ingest", "ingest", "train_candidate"]
    assert await list_versions(store) == []


async def test_a_model_that_was_only_judged_is_deployed_by_no_later_run(run, monkeypatch):
    monkeypatch.setattr(Stable, "player", oracle_for_adapters)
    first, second = await run({"gate.judge_only": True}), await run()
    assert (first.outcome, second.outcome, second.live_version) == ("promoted", "not_ready", None)


async def test_an_online_run_needs_no_logs_and_says_when_it_has_no_signal(tiny_model, in_process):
    small = {"training.base_model": tiny_model, "online.max_reply_tokens": 1, "online.states": 1}
    with pytest.raises(TrainingError, match="no signal"):
        await train(overrides=small | {"training.mode": "online"})


async def test_benchmarks_are_flows_too(tiny_model):
    small, started = {"benchmark.runs": 1, "benchmark.max_reply_tokens": 1}, datetime.now(UTC)
    assert (await benchmark(tiny_model, small))["summary"]["model"]["readable"] == 0
    assert (await ab_test(tiny_model, tiny_model, small))["winner"] == "tie"
    assert await artifacts_since(started) == {"model-benchmark", "ab-test"}


async def test_with_no_source_it_is_not_ready():
    assert (await train()).outcome == "not_ready"


async def test_two_runs_at_once_train_once(run):
    results = await asyncio.gather(run(), run())
    assert sorted(result.outcome for result in results) == ["not_ready", "rejected"]
