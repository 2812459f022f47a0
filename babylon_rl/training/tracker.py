"""Weights & Biases, fed from the metrics file by a process of its own, so it cannot stall a run."""

import json
import logging
import os
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib.util import find_spec
from pathlib import Path
from subprocess import TimeoutExpired
from uuid import uuid4

from babylon_rl.processes import last_line, supervised_process
from babylon_rl.settings import Settings
from babylon_rl.training.job import Metrics

logger = logging.getLogger(__name__)


def tracking_mode(settings: Settings) -> str:
    return settings.wandb.mode or ("online" if os.getenv("WANDB_API_KEY") else "off")


@contextmanager
def tracked(folder: Path, settings: Settings) -> Iterator[str | None]:
    """Yields the W&B run's id, which a resumed job keeps, or None if nothing is tracked."""
    wandb, mode = settings.wandb, tracking_mode(settings)
    if mode != "off" and not find_spec("wandb"):
        logger.warning("Weights & Biases is not installed. It comes with the `wandb` extra.")
        mode = "off"
    if mode == "off":
        yield None
        return
    if not (note := folder / "wandb-id").exists():
        note.write_text(uuid4().hex[:12])
    run = {
        "id": note.read_text(),
        "mode": mode,
        "project": wandb.project,
        "entity": wandb.entity,
        "name": wandb.run_name,
        "dir": str(settings.home),
        "config": settings.public(),
    }
    (order := folder / "wandb.json").write_text(json.dumps([run, Metrics(folder).offset]))
    command = [sys.executable, "-P", "-m", __name__, str(folder)]
    log = folder / "wandb.log"
    with supervised_process(command, log, {"WANDB_ERROR_REPORTING": "false"}, grace=0) as process:
        try:
            yield note.read_text()
        finally:
            (done := order.with_suffix(".done")).touch()
            with suppress(TimeoutExpired):
                process.wait(wandb.finish_seconds)
            done.unlink()
            if process.returncode != 0:
                logger.warning("Weights & Biases did not get everything: %s.", last_line(log))


def main(folder: Path) -> None:
    import wandb

    options, offset = json.loads((folder / "wandb.json").read_text())
    metrics = Metrics(folder, offset)
    run = wandb.init(resume="allow", **options)
    # W&B drops a `step=` below its last, as a resumed job's may be. So the step is a field.
    run.define_metric("*", step_metric="step")
    while True:
        done = (folder / "wandb.done").exists()
        for figures in metrics.news():
            run.log({name: value for name, value in figures.items() if value is not None})
        if done:
            return run.finish()
        time.sleep(0.5)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
