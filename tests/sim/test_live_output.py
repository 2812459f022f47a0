"""`generate --shape live`, to a folder and to PostgreSQL."""

import asyncio
import json
from datetime import UTC, datetime, timedelta

import pytest

from tests.game_database import connect, execute

SMALL = ("--shape", "live", "--prompts", "full", "--hours", 3, "--decisions", 60)
FILLED = {
    "trajectories",
    "Market",
    "Position",
    "PredictionPriceHistory",
    "StockPrice",
    "PerpMarketSnapshot",
    "Organization",
    "OrganizationState",
    "PerpPosition",
    "Question",
}


def read(folder, table):
    return [json.loads(line) for line in (folder / f"{table}.jsonl").read_text().splitlines()]


def ask(url, query):
    async def fetch():
        async with connect(url) as connection:
            return await connection.fetchval(query)

    return asyncio.run(fetch())


@pytest.fixture
def url(postgres):
    return asyncio.run(postgres.new_database())


def test_a_folder_gets_a_file_for_each_table(cli, tmp_path):
    result = cli("generate", tmp_path / "out", *SMALL)
    sizes = {path.stem: path.stat().st_size for path in (tmp_path / "out").iterdir()}
    assert {name for name, size in sizes.items() if size} == FILLED
    assert sizes["market_outcomes"] == 0
    assert result["trajectories"] == len(read(tmp_path / "out", "trajectories"))


def test_play_ends_at_the_present_hour(cli, tmp_path):
    cli("generate", tmp_path, *SMALL)
    last_price = max(row["timestamp"] for row in read(tmp_path, "StockPrice"))
    age = datetime.now(UTC) - datetime.fromisoformat(last_price)
    assert timedelta(0) <= age < timedelta(minutes=62)


def test_a_dump_in_the_folder_is_not_replaced(cli, tmp_path):
    (tmp_path / "Market.jsonl").write_text("a real game's")
    assert "Choose a new folder" in cli("generate", tmp_path, *SMALL, code=2)["error"]
    assert [path.read_text() for path in tmp_path.glob("*.jsonl")] == ["a real game's"]


def test_a_database_gets_what_a_folder_gets(cli, tmp_path, url):
    cli("generate", tmp_path, *SMALL)
    cli("generate", url, *SMALL)
    stored = {table: ask(url, f'SELECT count(*) FROM "{table}"') for table in FILLED}
    assert stored == {table: len(read(tmp_path, table)) for table in FILLED}


def test_times_are_stored_as_utc_whatever_the_servers_zone(cli, url):
    cli("generate", url, *SMALL)
    last_price = ask(url, 'SELECT max(timestamp) FROM "StockPrice"').replace(tzinfo=UTC)
    assert timedelta(0) <= datetime.now(UTC) - last_price < timedelta(minutes=62)


def test_the_urls_schema_is_the_one_written(cli, url):
    asyncio.run(execute(url, 'CREATE SCHEMA "Feed"'))
    cli("generate", f"{url}?schema=Feed", *SMALL)
    assert ask(url, 'SELECT count(*) FROM "Feed"."Organization"') == 8


@pytest.mark.parametrize(
    "game",
    [
        'CREATE TABLE "Market" AS SELECT 1 AS id',
        "CREATE TABLE trajectories AS SELECT 1 AS id",
        'CREATE TABLE "User" (id text)',
    ],
)
def test_what_may_be_a_real_game_is_left_alone(cli, url, game):
    asyncio.run(execute(url, game))
    assert "Create an empty database" in cli("generate", url, *SMALL, code=2)["error"]
    assert ask(url, "SELECT count(*) FROM pg_tables WHERE schemaname = 'public'") == 1


def test_the_password_is_never_shown(cli, url):
    password = url.partition("game:")[2].partition("@")[0]
    runs = [
        cli("generate", url, *SMALL, "--json", as_json=False),
        cli("generate", url, *SMALL, code=2, as_json=False),
        cli("generate", url, code=2, as_json=False),
    ]
    assert [password in run.output for run in runs] == [False] * 3


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (("--markets", 3), "--markets works only with --shape live"),
        (("--shape", "live", "--workers", 2), "Leave out --workers"),
        (("--shape", "live", "--markets", 13), "`markets` must be from 1 to the 12"),
        (("--shape", "live", "--markets", 1, "--second-headline"), "needs a second market"),
        (("--shape", "live", "--idle-share", 2), "`idle_share` must be from 0 to 1"),
        (("--shape", "live", "--decisions", 0), "`decisions` must be at least 1"),
    ],
)
def test_a_flag_that_cannot_be_obeyed_is_named(cli, tmp_path, flags, cause):
    assert cause in cli("generate", tmp_path / "out", *flags, code=2)["error"]
