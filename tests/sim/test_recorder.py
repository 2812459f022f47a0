import json

import pytest

from babylon_rl.ingestion.schema import SIMULATOR_MARK


def contents(folder):
    return {path.relative_to(folder): path.read_text() for path in folder.rglob("*.json")}


def test_one_seed_gives_the_same_files(cli, tmp_path):
    for name, seed in [("a", 1), ("b", 1), ("c", 2)]:
        cli("generate", name, "--hours", 2, "--agents", 3, "--workers", 2, "--seed", seed)
    assert contents(tmp_path / "a") == contents(tmp_path / "b") != contents(tmp_path / "c")


def test_logs_are_the_recorders_and_are_marked_as_simulated(cli, tmp_path):
    written = cli("generate", "out", "--hours", 2, "--agents", 6, "--workers", 2)
    files = list(tmp_path.glob("out/batch_[12]/trajectories/*.json"))
    assert written["trajectories"] == len(files) == cli("ingest", "out")["accepted"] == 24
    record = json.loads(files[0].read_text())
    assert json.loads(record["trajectory"]["metadataJson"]) == SIMULATOR_MARK
    assert {call["model"] for call in record["llmCalls"]} == {"simulated-agent"}
    assert len({row["archetype"] for row in cli("trajectories")}) == 2


def test_game_shaped_logs_are_single_ticks_that_only_hindsight_can_credit(cli, tmp_path):
    cli("generate", "out", "--shape", "game", "--hours", 26, "--agents", 3, "--skill", 0)
    rows = [
        json.loads(path.read_text())["trajectory"] for path in tmp_path.glob("out/trajectories/*")
    ]
    assert {(row["episodeLength"], row["scenarioId"] == row["windowId"]) for row in rows} == {
        (1, True)
    }
    cli("ingest", "out")
    own = [one["pnl"] for one in cli("trajectories") if one["agent_id"].endswith("-0")]
    lifetime = max(
        (row["startTime"], row["finalPnL"]) for row in rows if row["agentId"].endswith("-0")
    )
    assert sum(own) == pytest.approx(lifetime[1])
    assert "UNRESOLVED" in (tmp_path / "out/market_outcomes.jsonl").read_text()
    assert {group["basis"] for group in cli("score")} == {"hindsight"}
    assert cli("status")["trades"]["settled"] > 0.9


def test_outcomes_alone_pay_nearly_what_the_books_did_with_several_seeds_in_one_folder(cli):
    for seed in range(3):
        cli("generate", "out", "--hours", 4, "--agents", 2, "--seed", seed)
    cli("ingest", "out")
    for row in cli("trajectories"):
        (sheet,) = cli("score", "--explain", row["trajectory_id"])
        profits = [one["profit"] for one in sheet["decisions"]]
        # `market_outcomes` has no pools and no curves, so it misses dilution and slippage.
        assert sum(profits) == pytest.approx(row["pnl"], abs=1 + 0.08 * sum(map(abs, profits)))
