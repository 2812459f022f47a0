"""A prompt view as a file in its adapter's folder, so that it goes wherever the adapter does."""

import json
from dataclasses import asdict
from pathlib import Path

from pydantic import TypeAdapter

from babylon_rl.errors import ModelError
from babylon_rl.game.views import PromptView

VIEW_FILE = "prompt_view.json"


def save_view(view: PromptView, adapter: Path) -> None:
    """Write a view into an adapter's folder, unless it leaves every prompt untouched."""
    if view.layout:
        fields = {"note": view.describe()} | asdict(view)
        (adapter / VIEW_FILE).write_text(json.dumps(fields, indent=2))


def load_view(adapter: Path | None) -> PromptView:
    """Return an adapter's view. No adapter, or one without a view, gets prompts untouched."""
    if adapter is None or not (path := adapter / VIEW_FILE).exists():
        return PromptView()
    try:
        return TypeAdapter(PromptView).validate_python(json.loads(path.read_bytes()))
    except (OSError, ValueError) as error:
        raise ModelError(f"{path} is not a prompt view. Restore the file.") from error
