"""After `forget`, a search of the home, the store and the bucket finds nothing of the agent."""

import html
import json
import os
from datetime import UTC, datetime

import pytest
import zstandard
from sqlalchemy import select

from babylon_rl import deploy, ingest
from babylon_rl.evaluation.metrics import summarise
from babylon_rl.evaluation.report import write_comparison_report
from babylon_rl.ingestion.archive import Archiver
from babylon_rl.ingestion.archive_erasure import erase_from_archives
from babylon_rl.ingestion.archive_files import fetch_archive
from babylon_rl.ingestion.calls import call_digest
from babylon_rl.ingestion.catalogue import read_originals
from babylon_rl.ingestion.stages.read import read_sources
from babylon_rl.operations.forget import forget
from babylon_rl.rewards.scoring import score
from babylon_rl.store import originals, tables
from babylon_rl.store.archives import archive_storage
from babylon_rl.store.batches import create_batch
from babylon_rl.store.compaction import compact_records
from babylon_rl.store.deployments import current_routes
from babylon_rl.store.eval_results import Disagreement, EvalResult, Interval
from babylon_rl.store.evaluations import evaluation_result, open_evaluation, save_result
from babylon_rl.store.forgotten import Agent, pseudonym_of
from babylon_rl.store.judgments import JudgeScore, Judgment, save_judgment
from babylon_rl.store.originals import read_original
from babylon_rl.store.replies import StoredReply, load_replies, save_replies
from babylon_rl.store.served_calls import ServedCall, add_calls
from babylon_rl.store.training_pool import Signal
from babylon_rl.store.trajectories import TrajectoryFilter, stream_summaries
from babylon_rl.store.unseen import seen_in_training
from babylon_rl.store.versions import get_version
from babylon_rl.training.job import job_folder
from tests.records import WINDOW, call, lines, put, row, steps
from tests.versions import add_placeholder, judge

GONE, STAYS = "agent-quokka", "agent-quokka2"
SECRET = "My <secret> plan is to corner the marmalade market before anyone notices."
TRACE = b"corner the marmalade"
FILLER = " ".join(f"word{'abcdefghij'[n % 10] * (n % 7)}" for n in range(300))


def prompt_of(agent, number):
    return f"Tick {number}. {SECRET if agent == GONE else 'Nothing to hide.'} {FILLER}"


def record(agent, number, **changes):
    (step,) = steps(0, 1)
    step["llmCalls"] = [call(0, userPrompt=prompt_of(agent, number))]
    fields = {"agentId": agent, "trajectoryId": f"{agent}-{number}", "finalPnL": number}
    return row(0, [step], **fields | changes)


def position(agent):
    fields = {"marketId": "31", "side": False, "shares": 10, "avgPrice": 0.5}
    return {"id": f"31-{agent}", "userId": agent, **fields}


def served(agent, digest):
    fields = {"archetype": "default", "version": "base", "fate": "answered", "tokens": None}
    return ServedCall(digest=digest, agent=agent, created_at=datetime.now(UTC), **fields)


def reply(text, **link):
    return StoredReply(model="m", prompt=text, text=text, truncated=False, **link)


def quoting(*agents):
    quotes = [
        Disagreement(scenario="replay", prompt=prompt_of(agent, 0)[:200], replies=["\0"], gains=[])
        for agent in agents
    ]
    empty = {"summary": {}, "differences": [], "by_scenario": {}, "by_archetype": {}, "left_out": 0}
    gain = Interval(mean=0, margin=None)
    return EvalResult(evidence="replay", unit="market", gain=gain, disagreements=quotes, **empty)


async def keys_of(store, agent):
    async with store.read() as db:
        return [found.key async for found in stream_summaries(db, TrajectoryFilter(agent_id=agent))]


def names_it(data):
    return Agent(GONE).is_named_in(data.decode(errors="replace")) or TRACE in data


async def places_with_traces(store, bucket):
    """Search every value in the store, every file and every object, unpacking what is packed."""
    found = set()
    async with store.read() as db:
        for table in tables.metadata.sorted_tables:
            for values in (await db.execute(select(table))).all():
                for value in values:
                    is_packed = isinstance(value, bytes)
                    if names_it(
                        await read_original(db, value) if is_packed else repr(value).encode()
                    ):
                        found.add(table.name)
    for path in store.home.rglob("*"):
        if path.is_file() and names_it(path.read_bytes()):
            found.add(path.relative_to(store.home).parts[0].partition("-")[0])
    for item in bucket.objects.all():
        data = item.get()["Body"].read()
        if item.key.endswith(".zst"):
            data = zstandard.ZstdDecompressor().decompressobj().decompress(data)
        if names_it(data):
            found.add(item.key.rpartition("/")[2])
    return found


async def test_nothing_of_the_agent_is_left_and_nothing_else_is_lost(
    store, configure, logs, s3, tmp_path, monkeypatch
):
    settings = configure({"storage.url": f"s3://{s3.name}"})
    theirs = [record(STAYS, number) for number in range(34)]
    put(logs / GONE / "log.jsonl", lines(*(record(GONE, number) for number in range(20))))
    put(logs / "others/log.jsonl", lines(*theirs, record(STAYS, 90, stepsJson="[]")))
    broken = json.dumps(record(GONE, 91))[:-9] + "\n"
    put(logs / "bad.jsonl", lines(record(GONE, 90, finalStatus="active", endTime=None)) + broken)
    put(logs / "Position.jsonl", lines(position(GONE), position(STAYS)))
    put(logs / "Market.jsonl", lines({"id": "31", "resolved": True, "resolution": False}))
    logged = call(0, userPrompt=prompt_of(GONE, 0))
    digest = call_digest(logged["systemPrompt"], logged["userPrompt"], logged["response"])
    calls = [served("prompt-1", digest), served("prompt-1", "a"), served(GONE, "b")]
    await add_calls(store, [*calls, served(STAYS, "c")])
    await ingest(store, settings, [logs])
    await score(store, settings)
    await compact_records(store)
    storage = archive_storage(settings)
    await Archiver(store, storage, settings.windows, settings.rewards).archive_window(WINDOW)

    its_keys, their_keys = await keys_of(store, GONE), await keys_of(store, STAYS)
    batch_id = await create_batch(store, None, its_keys, Signal.REPLY)
    trained = await judge(store, await add_placeholder(store, batch_id=batch_id))
    child = await add_placeholder(store, parent=trained)
    await add_placeholder(store, batch_id=await create_batch(store, None, their_keys, Signal.REPLY))
    await deploy(store, trained, agents=[GONE, STAYS])
    interrupted = await create_batch(store, None, its_keys[:1], Signal.REPLY)
    put(job_folder(settings.for_job(), interrupted) / "data.json", SECRET)
    stored = [reply(SECRET, key=its_keys[0]), reply(f"{SECRET}!", call="b")]
    await save_replies(store, [*stored, reply("x", key=their_keys[0]), reply("y", call="c")])
    evaluation = await open_evaluation(store, "gate", [trained])
    await save_result(store, evaluation.id, quoting(GONE, STAYS))
    put(store.home / "reports/its.html", html.escape(prompt_of(GONE, 0)[:200]))
    put(store.home / "reports/its.json", quoting(GONE).model_dump_json())
    put(store.home / "reports/theirs.html", f"{prompt_of(STAYS, 0)} It serves {GONE}.")
    async with store.write() as db:
        answer = Judgment(scores=[JudgeScore(id="a", score=0.5, explanation=SECRET)])
        await save_judgment(db, "digest", answer)
        seen = await seen_in_training(db, [trained])
    await read_sources(store, settings.ingest, [str(put(logs / "late.json", record(GONE, 92)))])
    assert await places_with_traces(store, s3) >= {
        *("records", "dictionaries", "rejects", "staged_originals", "inputs", "folders"),
        *("positions", "calls", "replies", "evaluations", "judgments", "deployments"),
        *("reports", "checkpoints", "trajectories.jsonl.zst", "Position.jsonl.zst"),
    }

    report = await forget(store, settings, GONE)

    monkeypatch.setattr(originals, "_loaded", {})
    assert await places_with_traces(store, s3) == set()
    assert dict(report.erased) == {
        **{"trajectories": 21, "rejects": 2, "calls": 3, "replies": 2},
        **{"positions": 1, "reports": 2, "archives": 1},
    }
    assert [(model.version, model.inherited) for model in report.versions] == [
        (trained, False),
        (child, True),
    ]
    assert [json.loads(original) async for original in read_originals(store)] == theirs
    assert (await load_replies(store, "m")).keys() == {"x", "y"}
    assert len((await evaluation_result(store, evaluation.id)).disagreements) == 1
    assert (store.home / "reports/theirs.html").exists()
    assert (await get_version(store, trained)).trajectories == 20
    async with store.read() as db:
        assert await seen_in_training(db, [trained]) == seen
        assert len((await db.execute(select(tables.positions))).all()) == 2
        (counted,) = await db.scalars(select(tables.windows.c.stats))
        assert counted["scored"] == len(theirs)
    fetch_archive(storage, WINDOW, tmp_path / "back")
    groups = map(json.loads, (tmp_path / "back/groups.jsonl").read_text().splitlines())
    archived = [member for group in groups for member in group["trajectories"]]
    assert sorted(archived, key=lambda member: member["finalPnL"]) == theirs

    for path in logs.rglob("*.json*"):
        os.utime(path, (0, 0))
    again = await ingest(store, settings, [logs])
    await add_calls(store, [served(GONE, "d")])
    await score(store, settings)
    await Archiver(store, storage, settings.windows, settings.rewards).archive_window(WINDOW)
    assert (again.accepted, again.reasons["forgotten"]) == (0, 23)
    assert await places_with_traces(store, s3) == set()


@pytest.mark.parametrize("store_server", ["sqlite"], indirect=True)
async def test_a_report_goes_though_its_trial_has_other_examples_by_now(store, settings, logs):
    await ingest(store, settings, [put(logs / "a.jsonl", lines(record(GONE, 0), record(STAYS, 0)))])
    summary = dict.fromkeys(("model", "nothing"), summarise([], [], None))
    for agent in (GONE, STAYS):
        quote = Disagreement(
            scenario="replay", prompt=prompt_of(agent, 0)[:200], replies=["a", "b"], gains=[1, 0]
        )
        result = quoting().model_copy(update={"summary": summary, "disagreements": [quote]})
        write_comparison_report(store.home / f"reports/{agent}.html", result, {"model": "m"}, "")
    await forget(store, settings, GONE)
    assert [path.stem for path in store.home.glob("reports/*")] == [STAYS]


@pytest.mark.parametrize("store_server", ["sqlite"], indirect=True)
@pytest.mark.parametrize("gone", ["quokka", "q"])
async def test_an_agent_whose_id_contains_the_forgotten_one_loses_nothing(
    store, settings, logs, gone
):
    logged, deployed = f"{gone}-2", f"big_{gone}"
    refused = record(logged, 2, finalStatus="active", endTime=None)
    put(logs / logged / "log.jsonl", lines(record(logged, 1), refused))
    put(logs / "a.json", record(gone, 1))
    await ingest(store, settings, [logs])
    version = await judge(store, await add_placeholder(store))
    await deploy(store, version, agents=[gone, deployed], reason=f"{logged} and {deployed} asked.")

    report = await forget(store, settings, gone)

    (canary,) = (await current_routes(store)).values()
    assert set(canary.agents) == {pseudonym_of(gone), deployed}
    assert canary.reason == f"{logged} and {deployed} asked."
    assert report.mentions == 0
    async with store.read() as db:
        assert (await db.scalars(select(tables.rejects.c.trajectory_id))).all() == [f"{logged}-2"]


@pytest.mark.parametrize("store_server", ["sqlite"], indirect=True)
async def test_an_archive_in_the_released_form_is_rewritten_or_deleted(settings, tmp_path):
    storage, both = archive_storage(settings), [record(GONE, 1), record(STAYS, 2)]
    for name, members in {"both": both, "alone": both[:1]}.items():
        put(tmp_path / name / "trajectories.jsonl", lines(*members))
        put(tmp_path / name / "groups.jsonl", lines({"groupId": "g", "trajectories": members}))
        put(tmp_path / name / "ruler_scores.json", [{"trajectoryId": f"{GONE}-1"}])
        storage.upload(name, tmp_path / name, {})
    storage.blobs.put("training-data/half/trajectories.jsonl", tmp_path / "both/trajectories.jsonl")

    assert erase_from_archives(storage, Agent(GONE)) == 2
    files = [path for path in settings.home.rglob("*") if path.is_file()]
    assert {path.parent.name for path in files} == {"both"}
    assert not any(names_it(path.read_bytes()) for path in files)
    storage.download("both", tmp_path / "back")
    assert json.loads((tmp_path / "back/groups.jsonl").read_text())["trajectories"] == both[1:]


def test_the_command_counts_others_mentions_and_can_be_run_again(cli, logs):
    mention = record(STAYS, 2, metadataJson=json.dumps({"follows": GONE}))
    cli("ingest", put(logs / "a.jsonl", lines(record(GONE, 1), mention)))
    first, second = cli("forget", GONE), cli("forget", GONE, as_json=False)
    assert (first["erased"]["trajectories"], first["mentions"]) == (1, 1)
    assert f"Nothing of {GONE} was found" in second.stdout
    assert cli("windows")[0]["agents"] == 1


@pytest.mark.parametrize("words", [("forget", GONE), ("backup", "out")])
def test_a_mistyped_home_is_an_error(cli, words):
    assert "no store" in cli(*words, "--home", "typo", code=2)["error"]
