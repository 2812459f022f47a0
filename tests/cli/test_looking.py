"""Commands that only look change nothing, whatever settings they are run under."""

import asyncio
import sqlite3
from contextlib import closing

import pytest

from babylon_rl import deploy
from babylon_rl.errors import StoreError
from babylon_rl.store.database import read_only_store
from tests.records import lines, put, row
from tests.versions import add_placeholder, judge

LOOKS = (
    "status",
    "doctor",
    "models",
    "models usage",
    "models stored",
    "evaluations",
    "trajectories",
    "rejects",
    "windows",
    "export",
    "archive list",
)


def contents(home):
    with closing(sqlite3.connect(home / "store.db")) as connection:
        rows = list(connection.iterdump())
    return rows, sorted(home.rglob("*"))


@pytest.fixture
def store_server():
    return None


@pytest.fixture
def scored_home(cli, logs, tmp_path):
    put(logs / "logs.jsonl", lines(row(1, finalPnL=1), row(2, finalPnL=9)))
    cli("ingest", logs, "--home", home := tmp_path / "scored")
    cli("score", "--home", home)
    return home


def test_under_other_settings_they_leave_the_home_as_it_was(cli, scored_home):
    before = contents(scored_home)
    for words in LOOKS:
        cli(*words.split(), "--home", scored_home, "--set=windows.hours=24", as_json=False)
        assert contents(scored_home) == before, words


def test_they_make_no_home(cli, tmp_path):
    for words in LOOKS:
        cli(*words.split(), "--home", tmp_path / "typo", as_json=False)
        assert not (tmp_path / "typo").exists(), words


def test_status_says_when_the_scores_were_made_under_other_settings(cli, scored_home):
    status = cli("status", "--home", scored_home, "--window-hours", 24)
    assert any("2 scores were made under other settings" in text for text in status["warnings"])


async def test_a_store_that_is_opened_for_looking_refuses_a_write(store, settings):
    with pytest.raises(StoreError, match="only reads"):
        async with read_only_store(settings) as looking, looking.write():
            pass


async def test_status_and_models_say_why_a_version_is_not_live(store, cli):
    canary = await judge(store, await add_placeholder(store))
    await deploy(store, canary, percent=50)
    await add_placeholder(store)
    for command in ("status", "models"):
        shown = await asyncio.to_thread(cli, command, "--home", store.home, as_json=False)
        assert "It serves 50% of agents." in shown.stdout
        assert "It waits for its trial." in shown.stdout
