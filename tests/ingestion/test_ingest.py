import asyncio
import json
import shutil
import sqlite3
import subprocess
import sys
import time
from contextlib import closing, suppress

import psutil
import pytest
from sqlalchemy import select

from babylon_rl.errors import SourceError
from babylon_rl.ingestion.catalogue import read_originals, read_trajectories, totals
from babylon_rl.store import tables
from tests.records import WINDOW, call, hugging_face, lines, native, put, recorded, row, steps
from tests.services import command_of, until

EARLY, LATE = "2025-03-14T11:00:00Z", "2025-03-14T12:00:00Z"


def counts(report):
    return report.accepted, report.duplicates, report.rejected


async def test_one_trajectory_however_it_is_wrapped(intake, logs):
    for number, record in enumerate(
        [recorded(row()), row(trajectoryId="other"), native(), hugging_face()]
    ):
        put(logs / f"batch_{number}/trajectories/t.json", record)
    assert counts(await intake()) == (1, 3, 0)
    assert await intake.listed("archetype") == ["trader"]


async def test_one_id_on_two_episodes_keeps_both_and_says_so(intake, logs):
    put(logs / "a.json", row(1, trajectoryId="same"))
    assert (await intake()).reused_ids == set()
    put(logs / "b.json", row(2, trajectoryId="same"))
    assert (await intake()).reused_ids == {"same"}
    assert sorted(await intake.listed("agent_id")) == ["agent-1", "agent-2"]


@pytest.mark.parametrize("order", [(0, 1, 2), (2, 1, 0), (1, 2, 0)])
async def test_the_latest_scores_win_in_any_order_and_every_original_is_kept(
    intake, logs, store, order
):
    rewritten = [step | {"reward": 0.9} for step in steps()]
    copies = [
        row(),
        row(aiJudgeReward=0.8, judgedAt=EARLY),
        row(episode=rewritten, aiJudgeReward=0, judgedAt=LATE),
    ]
    for number in order:
        await intake(put(logs / f"{number}.json", copies[number]))
    (kept,) = [one async for one in read_trajectories(store)]
    assert (kept.ai_judge_reward, kept.steps[0].reward) == (0, 0.9)
    assert await intake.listed("judge_score") == [0]
    assert [json.loads(one) async for one in read_originals(store)] == [copies[n] for n in order]


async def test_ingesting_again_changes_nothing(intake, logs, store, tmp_path):
    put(logs / "a.jsonl", lines(row(aiJudgeReward=0.1), row(aiJudgeReward=0.2), row(1)) + "{cut")
    assert counts(await intake()) == (2, 1, 1)
    before = await totals(store), [one async for one in read_originals(store)]
    again = await intake()
    assert (counts(again), again.unchanged_inputs) == ((0, 3, 1), 1)
    (logs / "a.jsonl").touch()
    again = await intake()
    assert (counts(again), again.unchanged_inputs) == ((0, 3, 1), 0)
    assert (await totals(store), [one async for one in read_originals(store)]) == before


@pytest.mark.parametrize(
    "early",
    [json.dumps(row())[:200], row(finalStatus="active", finalPnL=None)],
    ids=["half", "active"],
)
async def test_a_file_is_taken_once_it_is_finished(intake, logs, early):
    path = put(logs / "t.json", early)
    await intake()
    assert [one["source"] for one in await intake.rejects()] == [str(path)]
    put(path, row())
    assert counts(await intake()) == (1, 0, 0)
    assert (await intake.rejects(), await intake.listed("pnl")) == ([], [7.5])


async def test_neighbours_and_stray_files_are_passed_over(intake, logs):
    put(logs / "trajectories/t.json", row())
    for name in (
        "state.json",
        "ground-truth.json",
        "logs/w.json",
        "._t.json",
        "__MACOSX/t.json",
        "Thumbs.db",
    ):
        put(logs / name, {"something": "else"})
    (logs / "loop").symlink_to(logs)
    assert counts(await intake()) == (1, 0, 0)


async def test_a_broken_link_is_set_aside(intake, logs):
    (logs / "t.json").symlink_to(logs / "gone")
    assert (await intake()).reasons == {"unreadable_file": 1}


async def test_a_missing_source_is_an_error_before_anything_is_read(intake, logs):
    put(logs / "t.json", row())
    with pytest.raises(SourceError, match="no file or folder"):
        await intake(logs, logs / "typo")
    assert await intake.listed() == []


@pytest.mark.parametrize("source_stays", [True, False])
@pytest.mark.parametrize(
    "rule",
    [
        {"min_llm_steps": 3}, {"min_call_chars": 500}, {"min_actions": 3}, {"scored_only": True},
        {"min_judge_score": 0.5}, {"archetype": "degen"}, {"lookback_hours": 168},
    ],
    ids=str,
)  # fmt: skip
async def test_changing_a_setting_readmits_what_it_kept_out(intake, logs, rule, source_stays):
    path, setting = put(logs / "t.json", row()), f"ingest.{next(iter(rule))}"
    assert (await intake(**rule)).settings == {setting: 1}
    assert setting in (await intake.rejects())[0]["reason"]
    if not source_stays:
        path.unlink()
    assert counts(await intake()) == (1, 0, 0)
    assert await intake.rejects() == []


async def test_filters_admit_what_meets_them(intake, logs):
    put(logs / "t.json", row(aiJudgeReward=0))
    rules = {"min_judge_score": 0, "scored_only": True, "archetype": "Trader", "min_actions": 2}
    assert counts(await intake(**rules, lookback_hours=1_000_000)) == (1, 0, 0)


async def test_half_an_emoji_and_a_nul_are_stored_and_exported_as_they_came(intake, logs, store):
    episode = [steps()[0] | {"llmCalls": [call(userPrompt="To the moon and back 🚀 a\0b \ud83d")]}]
    records = [row(1, episode, agentId="a\0b\ud83d"), row(2, archetype="x\0", finalPnL="a\0\ud83d")]
    put(logs / "caf\udce9.json", records)
    assert counts(await intake()) == (1, 0, 1)
    (kept,) = [one async for one in read_trajectories(store)]
    assert kept.steps[0].llm_calls[0].user_prompt.endswith("🚀 a\0b \ufffd")
    assert [json.loads(one) async for one in read_originals(store)] == records[:1]
    assert [json.loads(one) async for one in read_originals(store, rejected=True)] == records[1:]


async def test_market_outcomes_beside_the_logs_are_not_rejects(intake, logs):
    for name in ("outcomes.json", "copy.json"):
        put(logs / name, [{"windowId": WINDOW, "predictionMarketId": "31", "outcome": "NO"}])
    report = await intake()
    assert (report.found, report.market_outcomes) == (0, 1)


async def test_a_large_file_is_streamed_and_counted_as_one_input(intake, logs):
    put(logs / "big.jsonl", lines(*(row(n, metadataJson="x" * 4000) for n in range(1100))) + "{cut")
    assert counts(await intake()) == (1100, 0, 1)
    assert counts(await intake()) == (0, 1100, 1)
    assert [one["position"] for one in await intake.rejects()] == ["line 1101"]


async def test_two_ingests_at_once_store_each_trajectory_once(intake, logs, tmp_path):
    for number in range(30):
        put(logs / f"{number}.json", row(number))
    reports = await asyncio.gather(
        intake(), intake(), intake(shutil.copytree(logs, tmp_path / "copy"))
    )
    assert sum(report.accepted for report in reports) == len(await intake.listed()) == 30


def test_a_kill_loses_and_doubles_nothing_and_leaves_no_worker(cli, logs, tmp_path):
    def count(table):
        with suppress(sqlite3.Error), closing(sqlite3.connect(tmp_path / "h/store.db")) as db:
            return db.execute(f"SELECT count(*) FROM {table}").fetchone()[0]

    total = 4000
    for number in range(total):
        put(logs / f"{number}.json", row(number))
    process = psutil.Popen(
        [sys.executable, "-m", "babylon_rl", "ingest", logs, "--home", "h"],
        stdout=subprocess.DEVNULL,
    )
    while not count("records") and process.poll() is None:
        time.sleep(0.005)
    workers = process.children()
    process.kill()
    process.wait()
    before = count("records")
    assert 0 < before + count("staged_records") < total
    assert workers
    assert until(lambda: not any(map(command_of, workers)))
    report = cli("ingest", logs, "--home", "h")
    assert (report["accepted"], report["duplicates"], count("records")) == (
        total - before,
        before,
        total,
    )


@pytest.mark.parametrize("names", ["ab", "ba"])
@pytest.mark.parametrize(
    "mark",
    [{"isEvaluation": True}, {"isTrainingData": False}, {"windowId": "benchmark-1"}],
    ids=str,
)
async def test_a_copy_without_the_flags_does_not_make_it_trainable(
    intake, logs, store, names, mark
):
    put(logs / f"{names[0]}.json", row(**mark))
    put(logs / f"{names[1]}.json", hugging_face() | {"ai_judge_reward": 0.8})
    await intake(scored_only=True)
    async with store.read() as db:
        assert (await db.scalars(select(tables.trajectories.c.trainable))).all() == [False]


async def test_a_score_can_be_changed_back_and_an_export_can_replace_a_prefilled_one(intake, logs):
    for score in (0.2, 0.95, 0.2):
        await intake(put(logs / "t.json", row(aiJudgeReward=score, updatedAt=EARLY)))
        assert await intake.listed("judge_score") == [score]
    await intake(put(logs / "export.json", hugging_face() | {"ai_judge_reward": 0.8}))
    assert await intake.listed("judge_score") == [0.8]


async def test_a_fuller_copy_turns_lifetime_pnl_into_the_episodes(intake, logs):
    bare = [step | {"environmentState": None} for step in steps()]
    full = [step | {"environmentState": {"agentPnL": 5}} for step in steps()]
    await intake(put(logs / "a.jsonl", lines(row(episode=bare), row(episode=full))))
    assert await intake.listed("pnl") == [2.5]
