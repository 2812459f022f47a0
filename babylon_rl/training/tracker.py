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
from babylon_rl.settings import JobSettings, WandbSettings
from babylon_rl.training.job import MetricsFile

logger = logging.getLogger(__name__)


def tracking_mode(wandb: WandbSettings) -> str:
    """Return `online`, `offline` or `off`."""
    return wandb.mode or ("online" if os.getenv("WANDB_API_KEY") else "off")


@contextmanager
def tracked(folder: Path, settings: JobSettings) -> Iterator[str | None]:
    """Track the job, and yield its W&B run's id, or None. A resumed job keeps its id."""
    wandb, mode = settings.wandb, tracking_mode(settings.wandb)
    if mode != "off" and not find_spec("wandb"):
        logger.warning("Weights & Biases is not installed. It comes with the `wandb` extra.")
        mode = "off"
    if mode == "off":
        yield None
        return
    id_file = folder / "wandb-id"
    if not id_file.exists():
        id_file.write_text(uuid4().hex[:12])
    run = {
        "id": id_file.read_text(),
        "mode": mode,
        "project": wandb.project,
        "entity": wandb.entity,
        "name": wandb.run_name,
        "dir": str(settings.home),
        "config": settings.model_dump(mode="json"),
    }
    (folder / "wandb.json").write_text(json.dumps([run, MetricsFile(folder).offset]))
    command = [sys.executable, "-P", "-m", __name__, str(folder)]
    log = folder / "wandb.log"
    with supervised_process(command, log, {"WANDB_ERROR_REPORTING": "false"}, grace=0) as process:
        try:
            yield id_file.read_text()
        finally:
            done = folder / "wandb.done"
            done.touch()
            with suppress(TimeoutExpired):
                process.wait(wandb.finish_seconds)
            done.unlink()
            if process.returncode != 0:
                logger.warning("Weights & Biases did not get everything: %s.", last_line(log))


def main(folder: Path) -> None:
    """Send each step's metrics to W&B until the job is done."""
    import wandb

    options, offset = json.loads((folder / "wandb.json").read_text())
    metrics = MetricsFile(folder, offset)
    run = wandb.init(resume="allow", **options)
    # W&B drops a `step=` below its last, as a resumed job's may be. So the step is a field.
    run.define_metric("*", step_metric="step")
    while True:
        done = (folder / "wandb.done").exists()
        for step in metrics.read_new():
            run.log({name: value for name, value in step.items() if value is not None})
        if done:
            return run.finish()
        time.sleep(0.5)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
