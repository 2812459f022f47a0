"""The demo starts afresh each time, in a home that holds nothing but demos."""

import os
import shutil
from pathlib import Path

from babylon_rl.cli.app import Invocation
from babylon_rl.errors import SettingsError
from babylon_rl.settings import DEMO_MARKER, ENV_PREFIX, load_settings
from babylon_rl.store.database import open_store
from babylon_rl.store.inputs import has_inputs_outside

DEFAULT = Path(".babylon-rl-demo")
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


async def claim_demo_home(call: Invocation) -> Path:
    """Empty a home for the demo and return it: `--home`, BABYLON_RL_HOME or the default."""
    asked = call.overrides.get("home")
    choices = [asked] if asked else filter(None, [os.getenv(f"{ENV_PREFIX}HOME"), DEFAULT])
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
    if not all(_is_simulated(path, home) for path in logs):
        return False
    async with (
        open_store(load_settings({"home": home}, ambient=False)) as store,
        store.read() as db,
    ):
        return not await has_inputs_outside(db, f"{home}/logs")


def _is_simulated(log: Path, home: Path) -> bool:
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
