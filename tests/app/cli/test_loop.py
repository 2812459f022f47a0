"""`run` and `demo` as a user runs them: in a process of their own, with their own server."""

import asyncio
import json
import os
import sqlite3
import subprocess
import sys
import time
from contextlib import closing
from pathlib import Path
from statistics import fmean

import psutil
import pytest

from babylon_rl.app.cli.command import Invocation, Output
from babylon_rl.app.cli.demo import claim_demo_home
from babylon_rl.processes import free_port
from babylon_rl.rewards.forecasts import load_forecaster
from babylon_rl.sim.live.options import LiveOptions
from babylon_rl.sim.live.play import play, write_database
from babylon_rl.store.postgres import Postgres
from tests import game_database
from tests.records import put, row
from tests.services import command_of, until

pytestmark = pytest.mark.processes

PROGRAM = [sys.executable, "-m", "babylon_rl"]


def command(*words, code=0, **env):
    done = subprocess.run(
        [*PROGRAM, *map(str, words), "--json"], capture_output=True, text=True, env=os.environ | env
    )
    assert done.returncode == code, done.stderr
    assert "Traceback" not in done.stderr
    return json.loads(done.stdout)


def test_the_demo_runs_from_a_wheel_and_keeps_to_itself(cli, tiny_model, wheel, tmp_path, logs):
    cli("ingest", put(logs / "t.json", row()), "--home", "real")
    nowhere = f"postgres://game@127.0.0.1:{free_port()}/game"
    small = [
        f"training.base_model={tiny_model}",
        "readiness.max_trajectories=30",
        "benchmark.max_reply_tokens=4",
        "benchmark.replay_decisions=40",
        "training.max_steps=2",
    ]
    result = command(
        "demo",
        *(f"--set={setting}" for setting in small),
        PYTHONPATH=str(wheel),
        BABYLON_RL_HOME="real",
        BABYLON_RL_STORE_URL=nowhere,
        DATABASE_URL=nowhere,
    )
    assert result["outcome"] == "inconclusive"
    assert Path(result["adapter_path"]).is_relative_to(tmp_path / ".babylon-rl-demo")
    assert len(cli("trajectories", "--home", "real")) == 1

    home = ["--home", ".babylon-rl-demo"]
    with closing(sqlite3.connect(".babylon-rl-demo/prefect/prefect.db")) as prefect:
        states = prefect.execute(
            "SELECT state_name FROM flow_run UNION ALL SELECT state_name FROM task_run"
        )
        assert states.fetchall() == [("Inconclusive",)] + [("Completed",)] * 14
    cli("deploy", "v1.0.0", "--force", "--reason", "To see.", *home)
    assert [(one["version"], one["live"]) for one in cli("models", *home)] == [("v1.0.0", True)]
    assert "To see." in cli("models", *home, as_json=False).stdout
    assert cli("rollback", *home)["version"] is None


def test_a_failed_run_is_one_sentence_and_stores_no_password(postgres, tmp_path):
    asyncio.run(game_database.create(url := asyncio.run(postgres.new_database())))
    asyncio.run(game_database.insert(url, [row(1, finalPnL=1), row(2, finalPnL=2)]))
    (tmp_path / "empty").mkdir()
    flags = ["--set", "readiness.min_groups=1", "--set", "training.base_model=empty"]
    assert "Cannot load the model" in command("run", url, "--home", "h", *flags, code=2)["error"]
    stored = [path.read_bytes() for path in (tmp_path / "h").rglob("*") if path.is_file()]
    assert any(b"Cannot load the model" in data for data in stored)
    assert not any(b"s3cret" in data for data in stored)


def test_the_server_does_not_outlive_a_killed_run(logs):
    process = psutil.Popen(
        [*PROGRAM, "run", logs], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    )
    while not (children := process.children()):
        assert process.poll() is None
        time.sleep(0.05)
    process.kill()
    process.wait()
    assert until(lambda: not any(map(command_of, children)))


def test_a_terminated_run_reports_its_state_before_its_server_ends(cli, tiny_model, logs):
    cli("generate", logs, "--shape", "live", "--world", "headlines", "--decisions", 200)
    settings = [f"training.base_model={tiny_model}", "benchmark.holdout_hours=0"]
    words = ["run", logs, "--home", "h", "--force", *(f"--set={one}" for one in settings)]
    with subprocess.Popen([*PROGRAM, *words], stderr=subprocess.PIPE, text=True) as process:
        try:
            assert any("Training" in line for line in process.stderr)
            process.terminate()
            _, said = process.communicate(timeout=90)
        finally:
            process.kill()
    assert process.returncode == 143
    assert said.endswith("Stopped. The next run goes on from here.\n")
    with closing(sqlite3.connect("h/prefect/prefect.db")) as prefect:
        assert prefect.execute("SELECT state_name FROM flow_run").fetchall() == [("Crashed",)]


def test_the_demo_empties_its_own_home_but_not_once_it_has_real_data(cli, logs, monkeypatch):
    def claim():
        return asyncio.run(claim_demo_home(Invocation({"home": "h"}, None, Output(False))))

    cli("generate", claim() / "logs", "--hours", 1)
    cli("ingest", "h/logs", "--home", "h")
    claim()
    monkeypatch.setenv("BABYLON_RL_STORE_URL", f"postgres://game@127.0.0.1:{free_port()}/ours")
    assert cli("trajectories", "--home", "h") == []
    cli("ingest", put(logs / "t.json", row()), "--home", "h")
    assert "left alone" in cli("demo", "--home", "h", code=2)["error"]
    assert len(cli("trajectories", "--home", "h")) == 1


@pytest.mark.learning
def test_with_only_the_games_database_the_real_model_is_promoted_by_replay(postgres):
    """To keep it short, a prompt has one market, and the gate gets most of the hours."""
    world = LiveOptions.headlines(seed=21, hours=50, decisions=500, markets=1, prices=(0.4, 0.6))
    url = asyncio.run(postgres.new_database())
    asyncio.run(write_database(play(world), Postgres(url, "DATABASE_URL")))

    settings = ["serve.scope=trades", "benchmark.holdout_share=0.6", "training.max_passes=1"]
    flags = ["--profile", "cpu", *(f"--set={setting}" for setting in settings)]
    result = command("run", *flags, DATABASE_URL=url)

    forecaster = load_forecaster(Path(result["adapter_path"]))
    right = [(said.logit > 0) == said.up for said in forecaster.evidence]
    print(result["reason"], result["pnl"], forecaster.bets, len(right), fmean(right[-60:]))
    assert fmean(right[-60:]) > 0.7
    assert (result["outcome"], result["evidence"]) == ("promoted", "replay")
    assert result["live_version"] == "v1.0.0"
    assert result["pnl"]["candidate"] > result["pnl"]["scripted"]
