"""Today's code carries on from a released home, and its commands print what the manual says."""

import json
import re

import httpx
import pytest

from tests.manual import pages
from tests.released import tour
from tests.released.homes import RELEASES, prefect_server, records_in, thaw
from tests.released.internals import models_playing, training_in_process

TOTALS = ("trajectories", "agents", "llm_calls", "rejected", "market_outcomes")
NEW = "v1.0.2"


@pytest.fixture(scope="module")
def api_url():
    with prefect_server() as url:
        yield url


@pytest.fixture(scope="module")
def steps(home, api_url):
    # The tiny model would take minutes over the longer prompts, and never trade.
    with training_in_process(), models_playing(lambda *_: "No."):
        return tour.carry_on(home)


@pytest.fixture(scope="module")
def outputs(api_url, tmp_path_factory):
    """What every command prints, by its name, in the newest release's home."""
    home = thaw(list(RELEASES)[-1], tmp_path_factory.mktemp("released"))
    with training_in_process(), models_playing(lambda *_: "No."):
        printed = tour.carry_on(home) | tour.other_commands(home)
    return {name.partition(" (")[0]: output for name, output in printed.items()}


def totals(status):
    return {name: status[name] for name in TOTALS}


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


def test_new_logs_are_ingested(home, steps):
    report, forgotten = steps["ingest (new logs)"], home.recorded().get("forgotten")
    later = [json.loads(record) for record in records_in(home.root / "later")]
    assert report["accepted"] == sum(row.get("agentId", "") != forgotten for row in later) > 3


def test_a_new_log_is_joined_to_its_released_call(home, steps):
    (call,) = [row for row in home.rows("calls") if row["agent"] == "cat"]
    assert call["key"] is not None


def test_old_and_new_logs_are_scored(home, steps):
    scored = {member["trajectory_id"] for group in steps["score"] for member in group["members"]}
    old = {row["trajectory_id"] for row in home.recorded()["commands"]["trajectories"]}
    assert scored & old
    assert scored - old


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
    trials = [row["models"] for row in steps["evaluations"] if row["kind"] == "gate"]
    assert trials[:2] == [["v1.0.0", "base"], ["v1.0.1", "v1.0.0"]]
    assert trials[-2:] == [[NEW, "v1.0.0"]] * 2  # An open trial is taken up before these.


def test_the_new_version_is_served_once_deployed(steps):
    assert steps["gateway (after the deploy)"]["version"] == NEW


def test_a_rollback_returns_to_the_released_version(steps):
    assert steps["rollback"]["version"] == "v1.0.0"


def test_the_released_adapter_answers_after_the_rollback(home, steps):
    released = home.recorded()["replies"]["v1.0.0"]
    assert steps["gateway (after the rollback)"]["text"] == released["text"]


def test_the_commands_print_the_keys_that_the_manual_lists(outputs):
    missing = []
    for place, names, _, keys in pages.command_rows():
        commands = [re.match(r"[a-z -]*?(?= [^a-z]|$)", name)[0] for name in names]
        if printed := [outputs[command] for command in commands if command in outputs]:
            unseen = set(keys) - tour.keys_in(printed) - outputs.keys()  # As in "As `run`".
            missing += [f"{place}: {commands} print no {key}" for key in unseen]
    assert missing == []


@pytest.mark.usefixtures("outputs")
def test_up_applies_the_deployments_that_the_manual_names(api_url):
    named = {span.text for span in pages.spans(r"[a-z-]+/default")}
    with httpx.Client(base_url=api_url, trust_env=False) as prefect:
        found = {name: prefect.get(f"deployments/name/{name}").status_code for name in named}
    assert "hourly/default" in named
    assert found == dict.fromkeys(named, 200)
