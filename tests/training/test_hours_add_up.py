"""Each hour's version carries on from the last, and is judged on what comes after it."""

from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest
from sqlalchemy import update

from babylon_rl import deploy, ingest, rollback
from babylon_rl.envs.replay import perpetuals_of
from babylon_rl.gate import trial
from babylon_rl.gate.evidence import gather_evidence
from babylon_rl.gate.report import write_run_report
from babylon_rl.gate.trial import result_for
from babylon_rl.rewards.scoring import score
from babylon_rl.sim.live.options import LiveOptions
from babylon_rl.sim.live.play import Game, write_folder
from babylon_rl.store.registry.versions import get_version
from babylon_rl.store.scores.batches import seen_in_training
from babylon_rl.store.tables import versions
from babylon_rl.training.batch import load_training_data
from babylon_rl.training.calibration import load_results
from babylon_rl.training.launch.candidate import train_candidate
from babylon_rl.training.readiness import held_out_from, plan_training, save_batch
from tests import records, venues
from tests.training.test_unseen_markets import settled_probes
from tests.versions import add_placeholder, judge

START, HOUR = datetime(2026, 1, 2, tzinfo=UTC), timedelta(hours=1)
WORLD = {"hours": 8, "decisions": 120, "open_markets": 4, "market_minutes": (30, 120)}


@pytest.fixture
def store_server():
    return None


@pytest.fixture
def settings(configure, tiny_model):
    cheap = {"training.max_steps": 1, "training.stakes": "0.02", "benchmark.max_reply_tokens": 1}
    eager = {"readiness.min_groups": 1, "readiness.min_scored": 0, "readiness.continue_from": 0}
    own = {"training.base_model": tiny_model, "serve.scope": "trades"}
    return configure(cheap | eager | own | {"benchmark.holdout_share": 0.4})


@pytest.fixture
def play(store, settings, logs):
    game = Game(LiveOptions(**WORLD, perp_share=0.3, end=START + 8 * HOUR))

    async def more(hours):
        write_folder(played := game.play(hours), logs, replace=True)
        await ingest(store, settings, [logs])
        await score(store, settings)
        return played

    return more


async def trained_at(store, version, time):
    async with store.write() as db:
        await db.execute(update(versions).filter_by(version=version).values(created_at=time))


def name_of(cluster):
    return cluster.partition("/")[2]


async def test_it_carries_on_from_the_newest_version_that_has_shown_no_fault(store, settings):
    async def parent_after(verdict, **more):
        parent = (await plan_training(store, settings)).start.parent
        version = await add_placeholder(store, parent, **more)
        if verdict:
            await judge(store, version, verdict, awaits_evidence=True)
        return (await plan_training(store, settings)).start.parent

    assert await parent_after("inconclusive") == "v1.0.0"
    assert await parent_after("rejected") == "v1.0.0"
    assert await parent_after(None) == "v1.0.0"
    assert await parent_after("rejected", calibration={}) == "v1.0.3", "It only found no edge."
    assert await parent_after("promoted") == "v1.0.4"
    await deploy(store, "v1.0.4")
    assert await parent_after("inconclusive") == "v1.0.5"
    await rollback(store)
    assert (await plan_training(store, settings)).start.parent == "v1.0.3"


async def test_no_hour_is_held_out_once_logs_go_on_after_a_version(store, settings, play):
    await play(5)
    version = await add_placeholder(store)
    assert await held_out_from(store, settings) == START + 3 * HOUR
    await trained_at(store, version, START + 4 * HOUR)
    assert await held_out_from(store, settings) is None


async def test_a_result_after_the_cut_is_left_to_the_gate(store, settings, play):
    played = await play(5)
    cut = await held_out_from(store, settings)
    batch_id = await save_batch(store, await plan_training(store, settings))
    data = await load_training_data(store, settings, batch_id)
    learnt = {name_of(market) for listed in data.action_lists for market in listed.markets}
    ends = {
        name.upper(): market.ends_at
        for truth in played.truths
        if truth.time < cut
        for name, market in truth.markets.items()
    }
    late = {name for name, end in ends.items() if end > cut} | {perpetuals_of(cut - HOUR)}
    assert perpetuals_of(cut - 2 * HOUR) in learnt
    assert learnt & ends.keys()
    assert learnt.isdisjoint(late)

    model = await get_version(store, await add_placeholder(store, batch_id=batch_id))
    evidence = await gather_evidence(store, settings, [model], seed="")
    assert late & {name_of(step.cluster) for _, step in settled_probes(evidence)}


async def test_a_child_is_fitted_on_every_market_and_judged_on_none_of_them(
    store, settings, play, in_process
):
    async def train(hour):
        batch_id = await save_batch(store, await plan_training(store, settings))
        await trained_at(store, version := await train_candidate(store, settings, batch_id), hour)
        model = await get_version(store, await judge(store, version, "inconclusive"))
        return model, {name_of(result.cluster) for result in load_results(model.adapter_path)}

    await play(3)
    parent, inherited = await train(START + 3 * HOUR)
    played = await play(2)
    child, fitted = await train(START + 5 * HOUR)
    shown = (market for truth in played.truths for market in truth.markets.values())
    resolved = {market.id.upper() for market in shown if market.resolution in ("yes", "no")}
    assert child.parent == parent.version
    assert inherited < fitted
    assert fitted >= resolved | {perpetuals_of(START + hours * HOUR) for hours in range(4)}

    await play(3)
    evidence = await gather_evidence(store, settings, [child], seed="")
    judged = {name_of(step.cluster).rstrip("/") for _, step in settled_probes(evidence)}
    assert judged
    assert judged.isdisjoint(fitted)

    await deploy(store, parent.version, force=True, reason="Its trial must start afresh.")
    found = (await trial.benchmark(store, settings, child.version))["forecasts"]
    assert 0 < found["markets"] <= len(judged)
    assert found["quote_log_loss"] == pytest.approx(0.69, abs=0.05)
    assert sum(row["markets"] for row in found["calibration"]) == pytest.approx(found["markets"])
    await trial.gate(store, settings, child.version)
    await write_run_report(store, result := await result_for(store, child.version), "run")
    assert f"log loss is {found['log_loss']:.3f}" in Path(result.report_path).read_text()


async def test_markets_that_outlast_a_batch_are_all_learnt_and_never_before_they_resolve(
    store, settings, logs
):
    """Each day has one market, which is traded once. It ends that day, and resolves in three."""

    def day(number, last):
        time = START + 24 * number * HOUR
        listed = {"id": f"M{number}", "quote": 0.5, "ends_at": (time + 2 * HOUR).isoformat()}
        if number + 3 <= last:
            listed |= {"result": number % 2, "result_at": (time + 72.5 * HOUR).isoformat()}
        order = {"market": f"M{number}", "side": "yes", "stake": 10}
        return venues.record([listed], [order]) | {"time": time.isoformat()}

    learnt = set()
    for last in (14, 21, 22):
        for number in range(last + 1):
            records.put(logs / f"{number}.json", day(number, last))
        await ingest(store, settings, [logs])
        await score(store, settings)
        batch_id = await save_batch(store, await plan_training(store, settings))
        lists = (await load_training_data(store, settings, batch_id)).action_lists
        days = {int(it.quote.label[1:]) for listed in lists for it in listed.results}
        version = await add_placeholder(store, batch_id=batch_id, seconds=1, mode="none")
        await trained_at(store, await judge(store, version, "inconclusive"), START)
        async with store.read() as db:
            last_hour = (await seen_in_training(db, [version])).last_hour
        assert START + (24 * max(days) + 72.5) * HOUR <= last_hour + 24 * HOUR
        learnt |= days
    assert learnt == set(range(len(learnt)))
    assert len(learnt) == 20
