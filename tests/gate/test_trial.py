"""Trials on logs shaped like the live game's. Rules play for the models, which are too small to."""

import json
import shutil
from datetime import UTC, datetime
from pathlib import Path
from random import Random

import pytest

from babylon_rl import deploy, open_store
from babylon_rl.errors import ModelError, UnavailableError
from babylon_rl.game.chat import Reply
from babylon_rl.gate import evidence as selection
from babylon_rl.gate import players, trial
from babylon_rl.gate.evidence import gather_evidence
from babylon_rl.gate.players import ModelPool
from babylon_rl.gate.report import write_run_report
from babylon_rl.gate.runner import baseline, play
from babylon_rl.gate.trial import result_for
from babylon_rl.ingestion.ingest import ingest
from babylon_rl.release import deployments
from babylon_rl.rewards.scoring import score
from babylon_rl.settings import GateSettings
from babylon_rl.sim.live.options import LiveOptions
from babylon_rl.sim.live.play import play as play_world
from babylon_rl.sim.live.play import write_folder
from babylon_rl.sim.recorder import Recording, generate
from babylon_rl.store.disk import prune_trajectories
from babylon_rl.store.registry.deployments import live_version
from babylon_rl.store.registry.evaluations import (
    evaluation_result,
    list_evaluations,
    open_evaluation,
)
from babylon_rl.store.registry.versions import get_version
from babylon_rl.tasks.next_action import next_action
from babylon_rl.training.launch.candidate import train_candidate
from babylon_rl.training.readiness import plan_training, save_batch
from tests.players import always, on_the_news, trade_reply
from tests.versions import add_placeholder, add_version

HOSTILE = '</pre><img src="x.png"><script>document.title = "owned"</script>'


@pytest.fixture
def store_server(request):
    is_postgres = getattr(request, "param", None) == "postgres"
    return request.getfixturevalue("postgres") if is_postgres else None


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
def adapters_play(monkeypatch):
    """Has a rule play for every adapter, and returns the batches of prompts that it is asked."""

    def use(player):
        batches = []

        def noting(episodes):
            batches.append([episode.prompt() for episode in episodes])
            return player(episodes)

        def choose(_, model):
            return noting if model.adapter else baseline("nothing")

        monkeypatch.setattr(ModelPool, "player", choose)
        return batches

    return use


@pytest.fixture
def adapters_follow_the_news(adapters_play):
    return adapters_play(follower)


async def judge(store, settings, version):
    summary = await trial.benchmark(store, settings, version)
    return summary, *await trial.gate(store, settings, version)


async def report_of(store, version):
    run = await result_for(store, version)
    counts = await write_run_report(store, run, "run")
    return run.report_path, counts


@pytest.mark.parametrize("store_server", ["sqlite", "postgres"], indirect=True)
async def test_replay_gathers_evidence_over_several_runs_and_then_promotes(
    store, settings, logs, in_process, adapters_follow_the_news
):
    settings = settings.model_copy(update={"gate": GateSettings(min_clusters=10)})
    await record(store, settings, logs, 24)
    version = await train(store, settings)
    first, verdict, reason = await judge(store, settings, version)
    assert (first["evidence"], verdict) == ("replay", "inconclusive")
    assert first["evidence_reason"] == "The store holds real logs, or a game's market tables."
    assert f"At least {first['lacking']} more" in reason
    assert await trial.version_with_new_evidence(store, settings) is None

    await record(store, settings, logs, 32)
    assert await trial.version_with_new_evidence(store, settings) == version
    training = settings.training.model_copy(update={"base_model": "another"})
    other = settings.model_copy(update={"training": training})
    assert await trial.version_with_new_evidence(store, other) is None
    _, verdict, reason = await judge(store, settings, version)
    assert verdict == "inconclusive"
    assert "more hours of logs" in reason
    assert (await get_version(store, version)).state_reason == reason

    await record(store, settings, logs, 150)
    _, verdict, reason = await judge(store, settings, version)
    assert verdict == "promoted"
    assert "for the recorded replies. Significant" in reason
    assert [line.level for line in await list_evaluations(store)] == [0.05 / 24]
    asked = [prompt for batch in adapters_follow_the_news[:-3] for prompt in batch]
    assert len(asked) == len(set(asked))  # The last three only timed it.

    path, counts = await report_of(store, version)
    assert reason in Path(path).read_text()
    assert list(counts.values()) == sorted(counts.values(), reverse=True)


async def test_a_trial_works_through_more_logs_than_one_run_replays(
    store, configure, settings, logs, in_process, adapters_play
):
    await record(store, settings, logs, 24)
    version = await train(store, settings)
    await record(store, settings, logs, 32)
    changes = {"training.base_model": settings.training.base_model, "benchmark.replay_decisions": 8}
    thrifty = configure(changes)

    adapters_play(always(None))  # No prompt fits, so another run would get no further.
    await judge(store, thrifty, version)
    assert await trial.version_with_new_evidence(store, thrifty) is None

    adapters_play(follower)
    await judge(store, thrifty, version)
    assert await trial.version_with_new_evidence(store, thrifty) == version
    await judge(store, configure(changes | {"benchmark.replay_decisions": 100}), version)
    assert await trial.version_with_new_evidence(store, thrifty) is None


async def test_pruning_does_not_stall_an_open_trial_and_asking_reads_no_logs(
    store, settings, logs, in_process, adapters_follow_the_news, monkeypatch
):
    await record(store, settings, logs, 12)
    version = await train(store, settings)
    await record(store, settings, logs, 30)
    assert (await judge(store, settings, version))[1] == "inconclusive"
    await record(store, settings, logs, 36)
    assert await prune_trajectories(store, datetime(2025, 1, 2, tzinfo=UTC))
    monkeypatch.delattr(selection, "load_trajectories")
    assert await trial.version_with_new_evidence(store, settings) == version


async def test_a_trial_whose_gains_were_paid_in_another_way_starts_again(
    store, settings, logs, in_process, adapters_follow_the_news, monkeypatch
):
    await record(store, settings, logs, 24)
    version = await train(store, settings)
    first, *_ = await judge(store, settings, version)
    monkeypatch.setattr(trial, "_REVISION", -1)
    assert await trial.version_with_new_evidence(store, settings) == version
    second, *_ = await judge(store, settings, version)
    assert first["evaluation"] != second["evaluation"]
    assert first["lacking"] == second["lacking"]


async def test_a_version_of_trades_is_replayed_only_where_the_agents_traded(store, configure, logs):
    settings = configure({"benchmark.evidence": "replay"})
    write_folder(play_world(LiveOptions.headlines(hours=6, decisions=60)), logs)
    await ingest(store, settings, [logs])
    trades, whole = [
        await get_version(store, await add_placeholder(store, scope=scope))
        for scope in ("trades", "decisions")
    ]
    for tried, were_trades in [([trades], {True}), ([trades, whole], {True, False})]:
        evidence = await gather_evidence(store, settings, tried, seed="")
        assert {case().was_trade for case in evidence.cases} == were_trades


@pytest.mark.parametrize(("scope", "verdict"), [("trades", "promoted"), ("decisions", "rejected")])
async def test_a_version_is_judged_at_the_temperature_that_it_is_served_at(
    store, configure, scope, verdict, monkeypatch
):
    class SloppyWhenWarm:
        def load(self, *_): ...
        def unload(self, _): ...
        def answer(self, name, prompts, sampling):
            luck = [sampling.temperature * Random(prompt.user).random() for prompt in prompts]
            return [
                Reply("Hm.") if slip > 0.45 or not name else on_the_news(prompt)
                for prompt, slip in zip(prompts, luck, strict=True)
            ]

    monkeypatch.setattr(ModelPool, "_host", lambda *_: (SloppyWhenWarm(), None))
    monkeypatch.setattr(players, "prove_effect", lambda *_: None)
    version = await add_placeholder(store, scope=scope, prompt_tokens=100)
    _, found, reason = await judge(store, configure({"benchmark.evidence": "scenarios"}), version)
    assert (found, "unreadable" in reason) == (verdict, scope == "decisions")


async def test_archetypes_share_the_days_error_budget(store):
    gate = GateSettings(tests_per_day=2)
    for archetype in ["default", "degen", "whale"] * 3:
        version = await add_placeholder(store, archetype=archetype)
        await open_evaluation(store, "gate", [version, "base"], gate, archetype)
    levels = [line.level for line in await list_evaluations(store)]
    assert sum(levels) == pytest.approx(gate.daily_error_rate)
    assert all(levels[:3])


async def test_an_interrupted_trial_keeps_the_replies_that_it_got(
    store, settings, logs, in_process, adapters_play
):
    await record(store, settings, logs, 24)
    version = await train(store, settings)
    await record(store, settings, logs, 40)

    def fails_on_its_second_batch(episodes):
        if len(before) == 2:
            raise UnavailableError("The server has gone.")
        return follower(episodes)

    before = adapters_play(fails_on_its_second_batch)
    with pytest.raises(UnavailableError):
        await trial.benchmark(store, settings, version)
    after = adapters_play(follower)
    await trial.benchmark(store, settings, version)
    assert after[0] == before[1]


async def test_a_rejected_models_report_says_why_and_what_to_try(
    store, configure, settings, logs, in_process, adapters_play, browser, tiny_model
):
    await record(store, settings, logs, 24)
    await train(store, settings)
    changes = {"training.base_model": tiny_model, "training.max_steps": 2, "readiness.force": True}
    version = await train(store, configure(changes))
    faults = [
        Reply(HOSTILE, truncated=True),
        Reply("Buy the dip."),
        trade_reply("404", "buy_yes", 5),
    ]
    adapters_play(lambda episodes: [faults[number % 3] for number in range(len(episodes))])
    assert (await judge(store, settings, version))[1] == "rejected"
    sections = ["verdict", "advice", "checks", "examples", "results", "actions", "settings"]
    sections += ["by-market-type", "by-archetype", "curves", "funnel", "lineage", "versions"]
    sections += ["too-little"]

    def read(page):
        texts = {name: page.inner_text(f"#{name}") for name in sections}
        return texts, page.title(), page.locator("script, img").count()

    (texts, title, injected), requests = browser((await report_of(store, version))[0], read)
    assert (title, injected, len(requests)) == ("v1.0.1 rejected · babylon-rl", 0, 1)
    assert all(texts.values())
    assert "unreadable to the game" in texts["verdict"]
    assert "What to try." in texts["advice"]
    for shown in ("Cut off", HOSTILE, "Malformed", "Buy the dip.", "Refused", "404"):
        assert shown in texts["examples"]
    assert "benchmark.max_reply_tokens" in texts["advice"]
    assert "training.max_steps" in texts["settings"]
    assert "not set" in texts["settings"]
    assert "too few markets" in texts["too-little"]


async def test_a_report_does_not_say_that_two_idle_models_made_the_same_trades(
    store, configure, settings, logs, in_process, adapters_play
):
    await record(store, settings, logs, 12)
    version = await train(store, settings)
    adapters_play(always(Reply("Hm.")))
    await judge(store, configure({"benchmark.evidence": "scenarios"}), version)
    assert "Neither of them made a trade." in Path((await report_of(store, version))[0]).read_text()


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
    model = await get_version(store, await train(store, settings))
    evidence = await gather_evidence(store, settings, [model], seed="")
    episodes = [case() for case in evidence.cases]
    assert set() < set(everything.keys) - trained <= {episode.key for episode in episodes}
    assert trained.isdisjoint(episode.key for episode in episodes)
    assert {episode.hour.hour for episode in episodes} - set(range(18, 24)) == {2}
    steps = play(follower, evidence.cases)
    assert len({step.cluster for step in steps}) == len(steps) / 2  # Two agents saw each market.


async def test_each_trial_has_fresh_worlds_and_a_spent_budget_promotes_nothing(
    store, configure, settings, logs, in_process, adapters_follow_the_news
):
    await record(store, settings, logs, 12)
    version, results = await train(store, settings), []
    twice = configure({"benchmark.evidence": "scenarios", "gate.tests_per_day": 2})
    for _ in range(3):
        stored = await trial.benchmark(store, twice, version, afresh=True)
        verdict, reason = await trial.gate(store, twice, version)
        results.append((await evaluation_result(store, stored["evaluation"])).differences[0])
    assert len(set(results)) == 3
    assert [line.outcome for line in await list_evaluations(store)] == [
        "promoted",
        "promoted",
        verdict,
    ]
    assert (verdict, "budget is spent" in reason) == ("inconclusive", True)
    last = await open_evaluation(store, "gate", [], GateSettings(daily_error_rate=0.051))
    assert last.level == pytest.approx(0.001)


async def test_a_trial_that_was_killed_is_taken_up_with_its_seed_and_its_alpha(store):
    killed = await open_evaluation(store, "gate", ["v1.0.0", "base"], GateSettings())
    other = await open_evaluation(store, "gate", ["v1.0.1", "base"], GateSettings())
    again = await open_evaluation(store, "gate", ["v1.0.0", "base"], GateSettings())
    assert again == killed
    assert await list_evaluations(store) == [killed, other]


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
    assert ([line.outcome for line in await list_evaluations(store)], vllm.roots) == (
        ["failed"] * 3 + [None],
        {},
    )


async def replace_the_base_model(store, configure, tiny_model, tmp_path, serving, monkeypatch):
    """vLLM has the new base model. Both versions answer, and then rules play for them."""
    old_base = str(shutil.copytree(tiny_model, tmp_path / "old"))
    async with open_store(configure({"training.base_model": old_base})) as earlier:
        old = await add_version(earlier, prompt_tokens=100)
        await deploy(earlier, old.version)
    new = await add_version(store, verdict=None, prompt_tokens=100)
    assert (await live_version(store, "default"), old.base_model) == (old.version, old_base)

    real, answered = ModelPool.player, set()

    def player(pool, model):
        own = real(pool, model)

        def answer(episodes):
            if model not in answered and all(own(episodes[:1])):
                answered.add(model)
            return baseline("oracle" if model.adapter == new.adapter_path else "random")(episodes)

        return answer

    monkeypatch.setattr(ModelPool, "player", player)
    changes = {
        "training.base_model": tiny_model,
        "benchmark.max_reply_tokens": 1,
        "benchmark.runs": 16,
    }
    settings = configure(changes | serving | {"benchmark.evidence": "scenarios"})
    summary, verdict, reason = await judge(store, settings, new.version)
    assert (summary["incumbent_version"], verdict) == (old.version, "promoted"), reason
    assert {model.base for model in answered} == {old_base, tiny_model}

    await deployments.deploy(store, settings, new.version)
    assert await live_version(store, "default") == new.version
    return new


async def test_a_version_on_a_new_base_model_is_judged_against_the_live_one_and_replaces_it(
    store, configure, tiny_model, tmp_path, vllm, monkeypatch
):
    serving = {"vllm.url": vllm.url}
    new = await replace_the_base_model(store, configure, tiny_model, tmp_path, serving, monkeypatch)
    loaded = [body["lora_path"] for path, body in vllm.requests if "lora_path" in body]
    assert loaded == [str(new.adapter_path)] * 2, "Once for the trial, and once for the deploy."
