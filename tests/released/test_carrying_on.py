"""Today's code carries on from a released home, and its commands print the released JSON keys."""

import json

import pytest

from tests.released import surface, tour
from tests.released.homes import DATA, prefect_server, thaw
from tests.released.internals import training_in_process

TOTALS = ("trajectories", "agents", "llm_calls", "rejected", "market_outcomes")
NEW = "v1.0.2"


@pytest.fixture(scope="module")
def api_url():
    with prefect_server() as url:
        yield url


@pytest.fixture(scope="module")
def steps(home, api_url):
    with training_in_process():
        return tour.carry_on(home)


@pytest.fixture(scope="module")
def other_outputs(release, api_url, tmp_path_factory):
    return tour.other_commands(thaw(release, tmp_path_factory.mktemp("released")))


@pytest.fixture(scope="module")
def promised(release):
    return json.loads((DATA / release / "surface.json").read_text())


def totals(status):
    return {name: status[name] for name in TOTALS}


def missing_keys(promised, outputs):
    return [
        f"{command}: {key}"
        for command, keys in tour.json_keys(outputs).items()
        for key in promised["json"].get(command, [])
        if key not in keys
    ]


@pytest.mark.parametrize("when", ["at first", "after the same logs"])
def test_status_has_the_released_totals(home, steps, when):
    assert totals(steps[f"status ({when})"]) == totals(home.recorded()["commands"]["status"])


def test_status_knows_the_last_run(home, steps):
    released = home.recorded()["commands"]["status"]["last_run"]
    assert released.items() <= steps["status (at first)"]["last_run"].items()


@pytest.mark.parametrize("count", ["accepted", "rescored", "market_outcomes"])
def test_the_same_logs_add_nothing(steps, count):
    assert steps["ingest (the same logs)"][count] == 0


def test_the_same_logs_are_not_stored_twice(steps):
    records = steps["export (after the same logs)"]
    assert len(records) == len(set(records))


def test_new_logs_are_ingested(steps):
    assert steps["ingest (new logs)"]["accepted"] == 4


def test_a_new_log_is_joined_to_its_released_call(home, steps):
    (call,) = [row for row in home.rows("calls") if row["agent"] == "cat"]
    assert call["key"] is not None


@pytest.mark.parametrize("logs", ["sim-episodes-0-", "sim-game-0-", "sim-episodes-1-"])
def test_old_and_new_logs_are_scored(steps, logs):
    scored = [member["trajectory_id"] for group in steps["score"] for member in group["members"]]
    assert any(name.startswith(logs) for name in scored)


def test_whatever_had_a_score_still_has_one(home, steps):
    scores = home.rows("scores")
    assert [row for row in home.recorded()["rows"]["scores"] if row not in scores] == []


def test_a_released_trajectorys_reward_is_explained(steps):
    (explained,) = steps["score --explain"]
    assert isinstance(explained["reward"], float)


def test_a_new_version_is_trained_from_the_released_one(steps):
    assert [(row["version"], row["parent"]) for row in steps["models"][2:]] == [(NEW, "v1.0.0")]


@pytest.mark.parametrize("command", ["run", "gate"])
def test_the_new_version_is_gated_against_the_released_one(steps, command):
    assert steps[command]["incumbent_version"] == "v1.0.0"


def test_its_trials_follow_the_released_ones(steps):
    assert [row["models"] for row in steps["evaluations"] if row["kind"] == "gate"] == [
        ["v1.0.0", "base"],
        ["v1.0.1", "v1.0.0"],
        [NEW, "v1.0.0"],
        [NEW, "v1.0.0"],
    ]


def test_the_new_version_is_served_once_deployed(steps):
    assert steps["gateway (after the deploy)"]["version"] == NEW


def test_a_rollback_returns_to_the_released_version(steps):
    assert steps["rollback"]["version"] == "v1.0.0"


def test_the_released_adapter_answers_after_the_rollback(home, steps):
    released = home.recorded()["replies"]["v1.0.0"]
    assert steps["gateway (after the rollback)"]["text"] == released["text"]


def test_the_loops_commands_keep_their_json_keys(promised, steps):
    missing = missing_keys(promised, steps)
    assert not missing, "\n".join(["These keys are no longer printed:", *missing])


def test_the_other_commands_keep_their_json_keys(promised, other_outputs):
    missing = missing_keys(promised, other_outputs)
    assert not missing, "\n".join(["These keys are no longer printed:", *missing])


def test_every_command_with_released_keys_is_run(promised, steps, other_outputs):
    assert promised["json"].keys() - (steps | other_outputs).keys() == set()


@pytest.mark.usefixtures("other_outputs")
def test_up_applies_the_released_deployments(promised, api_url):
    missing = set(promised["deployments"]) - set(surface.deployments(api_url))
    assert not missing, f"These deployments are missing: {sorted(missing)}"


def test_a_lost_key_is_named():
    promised = {"json": tour.json_keys({"score": [{"members": [{"id": 1, "reward": 1}]}]})}
    outputs = {"score": [{"members": [{"id": 1, "return": 1}]}]}
    assert missing_keys(promised, outputs) == ["score: [].members[].reward"]
