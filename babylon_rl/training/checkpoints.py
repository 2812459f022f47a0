"""Checkpoints: tensors in safetensors and the rest in JSON, in a folder that appears whole."""

import json
import logging
import os
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from babylon_rl.errors import TrainingError

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Checkpoints:
    """Saves and loads one job's checkpoints, and keeps only the newest few."""

    folder: Path
    keep: int
    digest: str
    """Of the data and the settings. A checkpoint made under another is refused."""

    def save(self, step: int, tensors: dict[str, Tensor], state: dict[str, Any]) -> None:
        """Write a checkpoint to disk, and delete the oldest."""
        scratch, final = self.folder / ".partial", self.folder / f"step-{step:08}"
        scratch.mkdir(parents=True, exist_ok=True)
        save_file(tensors, scratch / "state.safetensors")
        (scratch / "state.json").write_text(json.dumps(state | {"digest": self.digest}))
        for path in scratch.iterdir():
            with path.open("rb") as file:
                os.fsync(file.fileno())
        shutil.rmtree(final, ignore_errors=True)
        scratch.rename(final)
        for old in self._saved()[self.keep :]:
            shutil.rmtree(old)

    def load(self, named: Path | None = None) -> tuple[dict[str, Tensor], dict[str, Any]] | None:
        """Return the newest checkpoint that can be read, else the one named, else None."""
        for path in [*self._saved(), *filter(None, [named])]:
            try:
                state = json.loads((path / "state.json").read_text())
                digest = state["digest"]
                tensors = load_file(path / "state.safetensors")
            except (OSError, ValueError, KeyError, SafetensorError) as error:
                if path == named:
                    raise TrainingError(
                        f"Cannot resume from {path}: {error}. Give --resume a step-N folder."
                    ) from error
                logger.warning("Passing over the checkpoint %s: %s", path, error)
                continue
            if digest != self.digest:
                raise TrainingError(
                    f"The checkpoint {path} was made from other data or settings, so it cannot be "
                    "resumed. Run again, without --resume, to start afresh."
                )
            return tensors, state
        return None

    def _saved(self) -> list[Path]:
        return sorted(self.folder.glob("step-*"), reverse=True)
