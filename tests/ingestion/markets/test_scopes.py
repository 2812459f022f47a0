"""Which folder's results apply to which logs."""

import pytest

from tests.ingestion.markets.world import AT_THE_QUOTE, BET, LOST, PERPETUAL, dump, outcome


@pytest.fixture
def store_server():
    return None


@pytest.mark.parametrize(
    ("logs_in", "results_in", "profit"),
    [
        ("run/trajectories", {"run": "YES"}, AT_THE_QUOTE),
        ("logs", {"outcomes": "YES"}, AT_THE_QUOTE),
        ("logs", {"logs/outcomes": "YES"}, AT_THE_QUOTE),
        ("logs/march/14", {"dumps/latest": "YES"}, AT_THE_QUOTE),
        ("run", {"run": "NO", "outcomes": "YES"}, LOST),
        ("logs", {"north": "YES", "south": "YES"}, AT_THE_QUOTE),
        ("logs", {"north": "YES", "south": "NO"}, None),
    ],
)
async def test_the_nearest_results_apply(settle, logs, logs_in, results_in, profit):
    dump(logs / logs_in, trajectories=[BET, PERPETUAL])
    for folder, result in results_in.items():
        dump(logs / folder, market_outcomes=[outcome(result)])
    assert await settle.bet() == profit


async def test_folders_of_one_name_go_together(settle, logs):
    dump(logs / "logs/a", trajectories=[BET])
    dump(logs / "logs/b", trajectories=[PERPETUAL])
    dump(logs / "outcomes/a", market_outcomes=[outcome("NO")])
    dump(logs / "outcomes/b", market_outcomes=[outcome("YES")])
    assert await settle.bet() == LOST


async def test_results_added_to_a_renamed_folder_apply(settle, logs):
    assert await settle.bet(dump(logs / "old", trajectories=[BET, PERPETUAL])) is None
    renamed = (logs / "old").rename(logs / "new")
    assert await settle.bet(dump(renamed, market_outcomes=[outcome()])) == AT_THE_QUOTE


async def test_a_correction_in_a_renamed_folder_applies(settle, logs):
    await settle(dump(logs / "old", trajectories=[BET, PERPETUAL], market_outcomes=[outcome()]))
    renamed = (logs / "old").rename(logs / "new")
    assert await settle.bet(dump(renamed, market_outcomes=[outcome("NO")])) == LOST
