import json


def contents(folder):
    return {path.relative_to(folder): path.read_text() for path in folder.rglob("*.json")}


def test_one_seed_gives_the_same_files(cli, tmp_path):
    for name, seed in [("a", 1), ("b", 1), ("c", 2)]:
        cli("generate", name, "--hours", 2, "--agents", 3, "--workers", 2, "--seed", seed)
    assert contents(tmp_path / "a") == contents(tmp_path / "b") != contents(tmp_path / "c")


def test_logs_are_the_recorders_and_are_marked_as_scripted(cli, tmp_path):
    written = cli("generate", "out", "--hours", 2, "--agents", 6, "--workers", 2)
    files = list(tmp_path.glob("out/batch_[12]/trajectories/*.json"))
    assert written["trajectories"] == len(files) == cli("ingest", "out")["accepted"] == 24
    record = json.loads(files[0].read_text())
    assert json.loads(record["trajectory"]["metadataJson"])["scripted"] is True
    assert {call["model"] for call in record["llmCalls"]} == {"scripted"}
    assert len({row["archetype"] for row in cli("trajectories")}) == 6
