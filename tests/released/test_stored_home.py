"""What a release stored opens whole. No test here changes what the others look at."""

import json
from dataclasses import replace
from pathlib import Path

import pytest

import babylon_rl
from tests.released.homes import LISTINGS, differences, records_in
from tests.released.tour import first_archive


def exported(home, *flags):
    return [record.encode() for record in home.cli("export", *flags)]


def trajectories_in(home, window):
    return [row for row in home.cli("trajectories") if row["window_id"] == window]


@pytest.mark.parametrize("command", LISTINGS)
def test_a_command_shows_what_the_release_showed(home, command):
    shown = home.relocated(json.dumps(home.cli(*command.split())))
    assert differences(home.recorded()["commands"][command], json.loads(shown)) == []


@pytest.mark.parametrize("name", ["calls", "batches", "evaluations"])
def test_what_no_command_shows_is_kept(home, name):
    home.use(babylon_rl.live_version)  # Opening the store migrates it.
    # A gateway that another test starts adds its calls after the released ones.
    released = home.recorded()["rows"][name]
    assert differences(released, home.rows(name)[: len(released)]) == []


def test_the_originals_are_kept_byte_for_byte(home):
    forgotten = home.recorded().get("forgotten", "nobody")
    kept = [record for record in records_in(home.logs) if forgotten.encode() not in record]
    assert sorted(exported(home)) == sorted(kept)


def test_the_rejected_originals_are_kept_byte_for_byte(home):
    lines = (home.logs / "other/rejected.jsonl").read_bytes().splitlines()
    assert exported(home, "--rejected") == lines


def test_the_library_reads_every_trajectory(home):
    async def read(store):
        return [trajectory async for trajectory in babylon_rl.read_trajectories(store)]

    released = home.recorded()["commands"]["trajectories"]
    assert [(each.trajectory_id, each.pnl, each.ai_judge_reward) for each in home.use(read)] == [
        (row["trajectory_id"], row["pnl"], row["judge_score"]) for row in released
    ]


def test_a_released_run_leads_to_its_version_and_its_report(home):
    runs = home.cli("runs")
    assert [result["version"] for run in runs for result in run["results"]] == ["v1.0.1", "v1.0.0"]
    report = Path(home.cli("models", "show", "v1.0.0")["report_path"])
    assert report.stem.endswith(runs[1]["id"][:8])


def test_the_live_version_is_still_live(home):
    assert home.use(babylon_rl.live_version) == "v1.0.0"


def test_the_gateway_answers_with_the_live_adapter(home):
    (reply,) = home.ask("ann")
    released = home.recorded()["replies"]["v1.0.0"]
    assert reply == released | {"logprobs": pytest.approx(released["logprobs"], abs=1e-3)}


def test_the_base_model_would_not_pass_for_the_adapter(home):
    replies = home.recorded()["replies"]
    assert replies["base"]["logprobs"] != pytest.approx(replies["v1.0.0"]["logprobs"], abs=1e-2)


def test_a_stored_model_downloads_as_the_adapter(home, tmp_path):
    home.cli("models", "download", "v1.0.0", tmp_path / "model")
    adapter, name = Path(home.cli("models")[0]["adapter_path"]), "adapter_model.safetensors"
    assert (tmp_path / "model" / name).read_bytes() == (adapter / name).read_bytes()


@pytest.fixture(scope="module")
def restored(home, tmp_path_factory):
    """A new home that has ingested one of the frozen home's archives."""
    root = tmp_path_factory.mktemp("restored")
    home.cli("archive", "fetch", first_archive(home), root / "logs")
    new = replace(home, root=root, database="sqlite", store_url=None)
    new.cli("ingest", new.logs)
    return new


def test_an_archive_ingests_to_the_same_trajectories(home, restored):
    assert restored.cli("trajectories") == trajectories_in(home, first_archive(home))


def test_an_archive_holds_the_original_records(home, restored):
    originals = [json.loads(record) for record in records_in(home.logs)]
    archived = [json.loads(record) for record in exported(restored)]
    assert archived
    assert [record for record in archived if record not in originals] == []


def test_an_archive_holds_the_outcomes_that_settle_its_trades(restored):
    restored.cli("score")
    assert restored.cli("status")["trades"]["settled"] > 0
