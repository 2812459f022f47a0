"""An exported version answers as it did at home, by the code in its own model card."""

import asyncio
import re
from pathlib import Path

import pytest
from huggingface_hub import ModelCard

from babylon_rl import ingest, score
from babylon_rl.game.chat import Prompt
from babylon_rl.game.views import PromptView
from babylon_rl.models.chat import Sampling
from babylon_rl.models.local import LocalModel
from babylon_rl.models.view_file import load_view, save_view
from babylon_rl.release.export import export_model, model_card
from babylon_rl.store.batches import create_batch
from babylon_rl.store.training_pool import Signal
from babylon_rl.store.trajectories import all_keys
from babylon_rl.store.versions import get_version
from tests.records import lines, put, row
from tests.versions import add_placeholder, add_version, judge

PROMPT = Prompt("You trade.", "Will the bridge open?")


@pytest.fixture
def store_server():
    return None


@pytest.fixture
def settings(configure, tiny_model):
    return configure({"training.base_model": tiny_model})


def reply_by_the_card(folder):
    code = re.search(r"```python\n(.*?)```", (folder / "README.md").read_text(), re.DOTALL)[1]
    names = {"folder": folder, "system": PROMPT.system, "user": PROMPT.user, "max_new_tokens": 24}
    exec(code, names)
    return names["reply"], code


@pytest.mark.parametrize("flags", [[], ["--merged"]])
async def test_the_cards_code_gives_the_adapters_reply(store, cli, tiny_model, tmp_path, flags):
    model = await add_version(store)
    save_view(view := PromptView(("rules",), {"rules": ("Be kind.",)}), model.adapter_path)
    (local := LocalModel(tiny_model)).load("new", model.adapter_path)
    adapted, base = (local.answer(name, [PROMPT], Sampling(24))[0].text for name in ("new", None))
    assert adapted != base
    (tmp_path / Path(tiny_model).name).symlink_to(tiny_model)  # The card leaves out our paths.

    words = ("models", "export", model.version, tmp_path / "out", "--home", store.home, *flags)
    exported = await asyncio.to_thread(cli, *words)
    reply, code = reply_by_the_card(tmp_path / "out")
    assert reply == adapted
    assert ("peft" in code) == ("adapter_config.json" in exported["files"]) == (not flags)
    assert load_view(tmp_path / "out") == view
    assert view.describe() in (tmp_path / "out/README.md").read_text()


async def test_rounding_the_merged_weights_is_measured(store, settings, tmp_path):
    version = (await add_version(store)).version
    exact, rounded = [
        (await export_model(store, settings, version, tmp_path / dtype, dtype)).rounding
        for dtype in ("float32", "bfloat16")
    ]
    assert exact < 1e-5 < rounded


async def test_the_card_gives_the_lineage_the_data_and_the_verdict(store, settings, logs):
    await ingest(store, settings, [put(logs / "a.jsonl", lines(row(1), row(2)))])
    await score(store, settings)
    async with store.read() as db:
        keys = await all_keys(db)
    batch_id = await create_batch(store, await add_placeholder(store), keys, Signal.REPLY)
    version = await add_placeholder(store, batch_id=batch_id, objective="exact", steps=7)
    model = await get_version(store, await judge(store, version, "rejected"))
    model = model.model_copy(update={"base_model": "org/base"})

    card = ModelCard(await model_card(store, model, is_merged=False))
    assert (card.data.base_model, card.data.library_name) == ("org/base", "peft")
    assert "| exact | 7 | 2 | 2 | 2025-03-14 09:00 | 2025-03-14 09:00 | rejected |" in card.text
    assert "\n| v1.0.0 |" in card.text
    assert "**rejected**. A test says so." in card.text
    assert "| Trained model v1.0.1 | 1 | 0.00 |" in card.text
