"""What 422554d was the first to store: a view, an open trial, a forgotten agent and a backup.

Its compacted records are read in `test_stored_home.py`.
"""

import asyncio
import json
from dataclasses import replace
from pathlib import Path

import pytest

from tests.released import homes
from tests.released.internals import models_playing


@pytest.fixture(scope="module")
def release():
    return "422554d"


def test_the_live_version_is_served_through_its_view(home):
    (reply,) = home.ask("eve", prompt=homes.LONG_PROMPT)
    released = home.recorded()["replies"]["through the view"]
    assert reply == released | {"logprobs": pytest.approx(released["logprobs"], abs=1e-3)}


def test_the_forgotten_agent_is_kept_out(home):
    forgotten = home.recorded()["forgotten"]
    assert home.cli("ingest", home.root / "later")["reasons"]["forgotten"] > 0
    home.ask(forgotten, "fay")
    callers = {call["agent"] for call in home.rows("calls")}
    assert ("fay" in callers, forgotten in callers) == (True, False)
    assert forgotten not in str(home.cli("export"))


def test_the_open_trial_goes_on_with_its_old_markets_and_the_new_ones(home):
    """That release paid each trade as if it were alone, so its markets are counted again."""
    released = home.recorded()["commands"]
    home.cli("ingest", home.root / "later")
    home.cli("score")
    with models_playing(lambda _, prompt: homes.backs_the_first_market(prompt)):
        home.cli("gate", "v1.0.1", "--no-deploy")
    *kept, latest = home.cli("evaluations")
    assert homes.differences(released["evaluations"], kept) == []
    assert latest["models"] == kept[-1]["models"]
    version = home.cli("models")[1]
    then, now = released["models"][1]["benchmark"], version["benchmark"]
    assert (version["state"], now["evaluation"]) == ("collecting", latest["id"])
    assert now["lacking"] < then["lacking"]  # It is the number of markets still needed.


def test_its_backup_is_restored_whole(home, request, tmp_path):
    url = home.store_url and asyncio.run(request.getfixturevalue("postgres").new_database())
    new = replace(home, root=tmp_path, store_url=url)
    new.cli("restore", home.backup)
    released = home.recorded()["commands"]
    for command in ("trajectories", "rejects", "windows", "evaluations", "archive list"):
        shown = json.loads(home.relocated(json.dumps(new.cli(*command.split()))))
        assert homes.differences(released[command], shown) == []
    for then, now in zip(released["models"], new.cli("models"), strict=True):
        assert (now["state"], now["live"]) == (then["state"], then["live"])
        for name in ("adapter_model.safetensors", "prompt_view.json"):
            files = [Path(model["adapter_path"], name) for model in (then, now)]
            assert files[0].read_bytes() == files[1].read_bytes()
    assert new.cli("ingest", home.root / "later")["reasons"]["forgotten"] > 0
