"""Playing an exported version by its forecasts, in a user's own program."""

from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

from babylon_rl.errors import ModelError
from babylon_rl.game.chat import Prompt
from babylon_rl.ingestion.formats import read_stated
from babylon_rl.models.backend import InferenceBackend
from babylon_rl.models.view_file import load_view
from babylon_rl.rewards.forecasts import choose_reply, load_forecaster
from babylon_rl.settings import GameRules

RULES_FILE = "rules.json"


def load_trader(folder: str | Path) -> Callable[..., str | None]:
    """Load an exported version that plays by its forecasts.

    The result takes a system text, a user's text, and any `markets`, `cash` and so on as a live
    call gives them. It returns the reply that the gateway would, or None if it is shown no markets
    or no balance.
    """
    path = Path(folder).expanduser().resolve()
    if not (path / RULES_FILE).exists() or not (forecaster := load_forecaster(path)):
        raise ModelError(
            f"{path} is no export of a version that plays by forecasts. Give the folder that "
            "`babylon-rl models export` wrote, or use the code in its README.md."
        )
    rules = GameRules.model_validate_json((path / RULES_FILE).read_bytes())
    view = load_view(path)
    load = cache(lambda: _load(path))  # Where the prices are enough, no model is loaded.

    def trade(system: str, user: str, **stated: Any) -> str | None:
        prompt, logits = read_stated(stated).place(Prompt(system, user), rules), {}
        if questions := forecaster.questions(prompt):
            host, name = load()
            logits = host.logits(name, view.apply(prompt), questions, forecaster.answers)
        return choose_reply(forecaster, prompt, logits, rules)

    return trade


def _load(folder: Path) -> tuple[InferenceBackend, str | None]:
    """Return the model, and the name of its adapter unless that is merged into it."""
    from babylon_rl.evaluation.players import Model  # These are slow to import.
    from babylon_rl.models.hub import recorded_revision
    from babylon_rl.models.local import LocalModel

    model = Model.named(str(folder), [])
    if model.adapter is None:
        return LocalModel(model.base), None
    host = LocalModel(model.base, revision=recorded_revision(model.adapter))
    host.load("exported", model.adapter)
    return host, "exported"
