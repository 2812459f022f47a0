"""Trials on logs shaped like the live game's. Rules play for the models, which are too small to."""

import json
from dataclasses import replace

import pytest

from babylon_rl import deploy
from babylon_rl.errors import ModelError, UnavailableError
from babylon_rl.evaluation.history import evaluation_result, list_evaluations, open_evaluation
from babylon_rl.evaluation.metrics import mean_drawdown
from babylon_rl.evaluation.players import ModelPool
from babylon_rl.evaluation.replay import replay_evidence
from babylon_rl.evaluation.report import write_run_report
from babylon_rl.evaluation.runner import play, yardstick
from babylon_rl.ingestion.ingest import ingest
from babylon_rl.pipeline import trial
from babylon_rl.pipeline.candidate import train_candidate
from babylon_rl.pipeline.next_action import next_action
from babylon_rl.pipeline.readiness import plan_training, save_batch
from babylon_rl.pipeline.results import result_for
from babylon_rl.rewards.scoring import score
from babylon_rl.settings import GateSettings
from babylon_rl.sim.recorder import Recording, generate
from tests.players import on_the_news, trade_reply

HOSTILE = '</pre><img src="x.png"><script>document.title = "owned"</script>'


@pytest.fixture
def store_server():
    return None


@pytest.fixture
def settings(configure, tiny_model):
    own = {"training.max_passes": 1, "readiness.min_groups": 1, "benchmark.max_reply_tokens": 1}
    return configure(own | {"training.base_model": tiny_model})


async def record(store, settings, logs, hours, for_evaluation=()):
    generate(logs, Recording(hours=hours, agents=2, shape="game", prompts="compact", skill=0))
    for path in logs.glob("trajectories/*.json"):
        row = json.loads(path.read_text())["trajectory"] | {"metadataJson": "{}"}
        path.write_text(json.dumps(row | {"isEvaluation": row["windowId"] in for_evaluation}))
    await ingest(store, settings, [logs])
    await score(store, settings)


async def train(store, settings):
    return await train_candidate(
        store, settings, await save_batch(store, await plan_training(store, settings))
    )


def follower(episodes):
    return [on_the_news(episode.prompt(), thought=HOSTILE) for episode in episodes]


@pytest.fixture
def adapters_follow_the_news(monkeypatch):
    monkeypatch.setattr(
        ModelPool, "player", lambda _, one: follower if one.adapter else yardstick("nothing")
    )


async def test_replay_waits_for_evidence_then_promotes_and_reports(
    store, settings, logs, in_process, adapters_follow_the_news, browser
):
    await record(store, settings, logs, 24)
    version = await train(store, settings)
    first = await trial.benchmark(store, settings, version)
    verdict, reason = await trial.gate(store, settings, version)
    assert (first["evidence"], verdict) == ("replay", "inconclusive")
    assert first["evidence_reason"] == "The store holds logs that the simulator did not write."
    assert 0 < first["available"] <= 4
    assert f"At least {first['lacking']} more" in reason
    assert await trial.version_with_new_evidence(store, settings) is None

    await record(store, settings, logs, 180)
    assert await trial.version_with_new_evidence(store, settings) == version
    training = settings.training.model_copy(update={"base_model": "another"})
    other = settings.model_copy(update={"training": training})
    assert await trial.version_with_new_evidence(store, other) is None
    await trial.benchmark(store, settings, version)
    verdict, reason = await trial.gate(store, settings, version)
    assert (verdict, "per market than the recorded replies" in reason) == ("promoted", True)
    assert [one["level"] for one in await list_evaluations(store)] == [0, 0.05 / 24]

    await write_run_report(store, run := await result_for(store, version), "run")
    sections = [
        "verdict",
        "results",
        "differences",
        "curves",
        "funnel",
        "by-scenario",
        "disagreements",
        "lineage",
        "versions",
    ]

    def read(page):
        texts = {name: page.inner_text(f"#{name}") for name in sections}
        return (
            texts,
            page.title(),
            page.locator("script, img").count(),
            page.locator("polyline").count(),
        )

    (texts, title, injected, curves), requests = browser(run.report_path, read)
    assert all(texts.values())
    assert json.dumps(HOSTILE) in texts["disagreements"]
    assert reason in texts["verdict"]
    assert (title, injected, curves, len(requests)) == ("v1.0.0 promoted · babylon-rl", 0, 6, 1)


async def test_held_out_hours_and_evaluation_rows_are_replayed_and_never_trained_on(
    store, settings, logs, in_process
):
    await record(store, settings, logs, 24, for_evaluation=["2025-01-01T02:00"])
    everything = await plan_training(
        store,
        settings.model_copy(
            update={"benchmark": settings.benchmark.model_copy(update={"evidence": "scenarios"})}
        ),
    )
    trained = set((await plan_training(store, settings)).keys)
    evidence = await replay_evidence(store, settings, [await train(store, settings)])
    episodes = [case() for case in evidence.cases]
    assert set() < set(everything.keys) - trained <= {one.key for one in episodes}
    assert trained.isdisjoint(one.key for one in episodes)
    assert {one.env.call.hour.hour for one in episodes} - set(range(18, 24)) == {2}

    moves = play(follower, evidence.cases)
    assert len({move.cluster for move in moves}) == len(moves) / 2  # Two agents saw each market.
    episodes[0].trained_on = {moves[0].cluster.partition("/")[2]}
    assert episodes[0].step(moves[0].decision.reply).left_out == "trained_on"
    assert episodes[1].step(trade_reply("404", "buy_yes", 5)).decision.refusal == "unknown_market"
    bet = next(n for n, move in enumerate(moves) if move.decision.trade.side.is_prediction)
    sale = trade_reply(moves[bet].decision.trade.market, "sell_yes", 1e6)
    assert episodes[bet].step(sale).left_out == "no_holding"
    loss = replace(moves[0], pnl=-moves[0].decision.bankroll / 10)
    assert mean_drawdown([loss] * 9) == pytest.approx(0.1)


async def test_each_trial_has_fresh_worlds_and_a_spent_budget_promotes_nothing(
    store, configure, settings, logs, in_process, adapters_follow_the_news
):
    await record(store, settings, logs, 12)
    version, results = await train(store, settings), []
    twice = configure({"benchmark.evidence": "scenarios", "gate.tests_per_day": 2})
    for _ in range(3):
        stored = await trial.benchmark(store, twice, version, afresh=True)
        verdict, reason = await trial.gate(store, twice, version)
        results.append((await evaluation_result(store, stored["evaluation"]))["differences"][0])
    assert len(set(results)) == 3
    assert [one["outcome"] for one in await list_evaluations(store)] == [
        "promoted",
        "promoted",
        verdict,
    ]
    assert (verdict, "budget is spent" in reason) == ("inconclusive", True)
    assert (await open_evaluation(store, "gate", [], GateSettings(daily_error_rate=0.051)))[
        1
    ] == pytest.approx(0.001)


async def test_a_failed_request_or_an_ignored_adapter_is_an_error(
    store, configure, settings, logs, in_process, vllm
):
    await record(store, settings, logs, 12)
    await deploy(store, await train(store, settings), force=True, reason="To have an incumbent.")
    await record(store, settings, logs, 24)
    forced = settings.model_copy(
        update={"readiness": settings.readiness.model_copy(update={"force": True})}
    )
    version, remote = (
        await train(store, forced),
        configure({"vllm.url": vllm.url, "benchmark.max_reply_tokens": 1}),
    )
    vllm.ignores_adapters = True
    for holds_up_the_loop in (version, None):
        with pytest.raises(ModelError, match="did not take effect"):
            await trial.benchmark(store, remote, version)
        assert (await next_action(store, settings, "default")).version == holds_up_the_loop
    vllm.ignores_adapters, vllm.is_down = False, True
    with pytest.raises(UnavailableError):
        await trial.benchmark(store, remote, version)
    vllm.is_down = False
    assert {"candidate", "incumbent", "base"} < (await trial.benchmark(store, remote, version))[
        "summary"
    ].keys()
    assert ([one["outcome"] for one in await list_evaluations(store)], vllm.roots) == (
        ["failed"] * 3 + [None],
        {},
    )
