"""What the command `demo` adds to a run: its simulated world, its home, and its last table."""

import os
import shutil
from dataclasses import replace
from pathlib import Path

from babylon_rl.app.cli.command import Invocation, Output
from babylon_rl.errors import SettingsError
from babylon_rl.game.replies import write_reply
from babylon_rl.models.chat import Sampling, load_view
from babylon_rl.rewards.forecasts import choose_reply, load_forecaster
from babylon_rl.settings import DEMO_MARKER, ENV_PREFIX, Settings, load_settings
from babylon_rl.sim.live.options import LiveOptions
from babylon_rl.sim.live.play import play, write_folder
from babylon_rl.sim.live.truth import share_of_oracle
from babylon_rl.store.database import open_store
from babylon_rl.store.logs.sources import has_inputs_outside

DEMO_WORLD = LiveOptions(
    hours=46,
    decisions=460,
    long_ids=True,
    markets=2,
    market_minutes=(15, 135),
    crowd_rounds=4,  # The agents together can win only what other people lose.
    idle_share=0.3,
    stakes=(10, 20, 50),
)
DEMO_SETTINGS = {
    "benchmark.holdout_share": 0.48,
    # On prompts this short, threads wait for each other in every product. Ranks meet once a step.
    "hardware.cpu_ranks": 2,
    "benchmark.oracle": "babylon_rl.sim.live.truth:reply",
    "benchmark.max_reply_tokens": 64,
    "serve.scope": "trades",  # The gate then asks only where the scripted agents traded.
    "gate.stop_early": False,
}
_NEW_PROMPTS = 48

_DEMO_HOME = Path(".babylon-rl-demo")
DEMO_LOGS = Path("logs", "simulated-game")
_MADE_BY_THE_DEMO = {
    DEMO_MARKER,
    "checkpoints",
    "logs",
    "models",
    "prefect",
    "reports",
    "storage",
    "store.db",
    "store.db-shm",
    "store.db-wal",
}


def write_demo_logs(home: Path, seed: int, out: Output) -> None:
    """Write the demo's simulated logs into the home, and say how they differ from the game's."""
    played = play(replace(DEMO_WORLD, seed=seed))
    write_folder(played, home / DEMO_LOGS)
    out.say(
        f"Scripted agents made {len(played.truths):,} decisions in a simulation of the game's "
        f"economy, with short prompts. {1 - DEMO_WORLD.idle_share:.0%} of its headlines tell of a "
        "market's result. The real game has no such news: its edge is in pools and prices alone."
    )


def show_both_ways(adapter: Path, settings: Settings, seed: int, out: Output) -> None:
    """Print a version's expected profit on new prompts, choosing from forecasts and writing."""
    from babylon_rl.models.local import LocalModel

    hours = DEMO_WORLD.hours * _NEW_PROMPTS / DEMO_WORLD.decisions
    truths = play(
        replace(DEMO_WORLD, seed=f"{seed}/new", hours=hours, decisions=_NEW_PROMPTS)
    ).truths
    model, view = LocalModel(settings.training.base_model, settings.hardware), load_view(adapter)
    model.load("version", adapter)
    shown = [view.apply(truth.prompt) for truth in truths]
    players = {"Scripted agents": [truth.reply for truth in truths]}
    if forecaster := load_forecaster(adapter):
        chosen = players["The version, choosing from its forecasts"] = []
        for truth, prompt in zip(truths, shown, strict=True):
            questions = forecaster.questions(truth.prompt)
            logits = model.logits("version", prompt, questions, forecaster.answers)
            chosen.append(choose_reply(forecaster, truth.prompt, logits, settings.rules) or "")
    written = model.answer("version", shown, Sampling(settings.benchmark.reply_tokens))
    players["The version, writing its reply"] = [reply.text for reply in written]
    players["Oracle"] = [write_reply(truth.best_trade()) for truth in truths]
    rows = []
    for name, replies in players.items():
        trades = [truth.trade_in(reply) for truth, reply in zip(truths, replies, strict=True)]
        made, share = len(list(filter(None, trades))), share_of_oracle(truths, trades) or 0
        rows.append({"Player": name, "Trades": made, "Share of the oracle": f"{share:.0%}"})
    out.say(f"\nExpected profit at {len(truths)} new prompts, each bet alone and at one stake:")
    out.table(rows)


async def claim_demo_home(call: Invocation) -> Path:
    """Empty and return the demo's home: `--home`, or BABYLON_RL_HOME, or the default.

    A folder that holds anything but an earlier demo's files is never emptied.
    """
    asked = call.overrides.get("home")
    choices = [asked] if asked else filter(None, [os.getenv(f"{ENV_PREFIX}HOME"), _DEMO_HOME])
    for choice in choices:
        home = Path(choice).expanduser().resolve()
        try:
            if await _is_disposable(home):
                _reset(home)
                return home
        except OSError as error:
            raise SettingsError(
                f"Cannot use {home} as the demo's home: {error.strerror}. Choose another --home."
            ) from error
    raise SettingsError(
        f"{home} holds data that is not the demo's, so it was left alone. "
        "Give --home a new or empty folder."
    )


async def _is_disposable(home: Path) -> bool:
    names = set(os.listdir(home)) if home.exists() else set()
    if not names:
        return True
    if DEMO_MARKER not in names or not names <= _MADE_BY_THE_DEMO:
        return False
    logs = (path for path in home.glob("logs/**/*") if path.is_file())
    if not all(_was_generated(path, home) for path in logs):
        return False
    async with (
        open_store(load_settings({"home": home}, ambient=False)) as store,
        store.read() as db,
    ):
        return not await has_inputs_outside(db, f"{home}/logs")


def _was_generated(log: Path, home: Path) -> bool:
    """Tell whether the demo or `generate` wrote this file."""
    return log.parent == home / DEMO_LOGS or log.name.startswith(("sim-", "market_outcomes"))


def _reset(home: Path) -> None:
    home.mkdir(parents=True, exist_ok=True)
    (home / DEMO_MARKER).write_text(
        "`babylon-rl demo` made this home, and empties it when it runs again.\n"
    )
    for folder in ("checkpoints", "logs", "models", "reports", "storage"):
        shutil.rmtree(home / folder, ignore_errors=True)
    for file in home.glob("store.db*"):
        file.unlink()
