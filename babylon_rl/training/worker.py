"""One rank of a job, as a program: `python -m babylon_rl.training.worker FOLDER`."""

import json
import os
import signal
import sys
from collections.abc import Callable
from pathlib import Path
from threading import Event

from babylon_rl.errors import BabylonError
from babylon_rl.settings import ENV_PREFIX, SECRETS, load_settings
from babylon_rl.training.job import Job, Metrics


def work(folder: Path, should_stop: Callable[[], bool] = lambda: False) -> None:
    from babylon_rl.training.rollouts import Rollouts
    from babylon_rl.training.trainer import Work, fit

    job = Job.read(folder)
    secrets = {name: os.getenv(ENV_PREFIX + name.upper()) or None for name in SECRETS}
    settings = load_settings(job.settings | secrets | {"profile": "cpu"}, ambient=False)
    work = Work(
        job.groups,
        folder,
        job.parent,
        Rollouts(settings, folder, job.vllm_url),
        on_step=Metrics(folder).append,
        should_stop=should_stop,
        check_packing=job.check_packing,
        action_lists=job.action_lists,
        validation=job.validation,
    )
    metrics = fit(work, settings) | {"objective": job.objective, "skipped": job.skipped}
    if os.getenv("RANK", "0") == "0":
        (folder / "result.json").write_text(json.dumps(metrics))


def main(folder: Path) -> None:
    told_to_stop = Event()
    signal.signal(signal.SIGTERM, lambda *_: told_to_stop.set())
    import torch

    torch.set_flush_denormal(True)  # The taper makes tiny gradients, which a CPU is slow on.
    try:
        work(folder, told_to_stop.is_set)
    except BabylonError as error:
        report = json.dumps({"kind": type(error).__name__, "message": str(error)})
        (folder / f"rank-{os.getenv('RANK', '0')}.error").write_text(report)
        print(error, flush=True)
        os._exit(2)
    os._exit(0)  # Tearing down a process group can hang on a peer that has gone.


if __name__ == "__main__":
    main(Path(sys.argv[1]))
