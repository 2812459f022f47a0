"""What a training's processes share: one folder.

job.json       what to do
data.json      what to learn from, kept so that a resumed job sees the same
metrics.jsonl  a line for each step
step-N/        checkpoints
adapter/       the result, with result.json
rank-N.log     each process's output, and rank-N.error if it can say why it failed
"""

import json
from pathlib import Path
from typing import Any
from zlib import crc32

from babylon_rl.settings import Settings
from babylon_rl.training.dataset import TrainingData


class Job(TrainingData):
    settings: dict[str, Any]
    """Dotted, and without the secrets, which travel in the environment."""
    parent: Path | None = None
    check_packing: bool = False
    vllm_url: str | None = None
    port: int = 0
    attempt: str = ""

    def write(self, folder: Path) -> None:
        (scratch := folder / ".job").write_text(self.model_dump_json(), encoding="utf-8")
        scratch.replace(folder / "job.json")

    @classmethod
    def read(cls, folder: Path) -> "Job":
        return cls.model_validate_json((folder / "job.json").read_bytes())


def jobs_folder(settings: Settings) -> Path:
    return settings.checkpoints.folder or settings.home / "checkpoints"


def job_folder(settings: Settings, batch_id: int) -> Path:
    """Under other settings, or in another home, a batch has another folder, and starts afresh."""
    name = f"batch-{batch_id}-{settings.learning_digest()}{_of_this_home(settings)}"
    return jobs_folder(settings) / name


def job_folders(settings: Settings) -> list[Path]:
    return list(jobs_folder(settings).glob(f"batch-*{_of_this_home(settings)}/"))


def _of_this_home(settings: Settings) -> str:
    return f"-{crc32(bytes(settings.home)):08x}" if settings.checkpoints.folder else ""


class Metrics:
    """Follows metrics.jsonl as it is written."""

    def __init__(self, folder: Path, offset: int | None = None) -> None:
        (path := folder / "metrics.jsonl").touch()
        self.path = path
        self.offset = path.stat().st_size if offset is None else offset

    def append(self, figures: dict[str, Any]) -> None:
        with self.path.open("a") as file:
            file.write(json.dumps(figures) + "\n")

    def news(self) -> list[dict[str, Any]]:
        with self.path.open("rb") as file:
            file.seek(self.offset)
            lines = [line for line in file if line.endswith(b"\n")]
        self.offset += sum(map(len, lines))
        return [json.loads(line) for line in lines]
